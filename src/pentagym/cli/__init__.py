"""The command line: parse, call the library, show. Commands import the library only when run."""

import re
import sys
from typing import Annotated

import typer

from pentagym.cli.evaluate import eval_command
from pentagym.cli.export import export_command
from pentagym.cli.rescore import rescore_command
from pentagym.cli.train import train_command
from pentagym.core.version import __version__

_ADDRESS = re.compile(r"auto|local|ray://\S+|[^\s/-][^\s/]*:\d+")

# Rich help takes longer to import than `--help` may take in all.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("eval")(eval_command)
app.command("train")(train_command)
app.command("rescore")(rescore_command)
app.command("export")(export_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pentagym {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Reinforcement learning for LLM agents: tasks, harness, rollout, reward, trainer."""


def _with_ray_address(words: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --ray is given one here."""
    result = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        result.append(
            "--ray=local" if word == "--ray" and not _ADDRESS.fullmatch(following) else word
        )
    return result


def main() -> None:
    app(_with_ray_address(sys.argv[1:]), prog_name="pentagym")
