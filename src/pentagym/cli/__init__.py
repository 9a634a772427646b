"""The command line: parse, call the library, show. Commands import the library only when run."""

from typing import Annotated

import typer

from pentagym import __version__
from pentagym.cli.evaluate import eval_command
from pentagym.cli.train import train_command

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


def main() -> None:
    app(prog_name="pentagym")
