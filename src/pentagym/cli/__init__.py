"""The command line. Each file in `commands/` parses its flags, calls the library and prints.

`options` makes flags from the settings records. Commands import the library only when they run.
"""

import json
import re
import signal
import sys
from types import FrameType
from typing import Annotated, Any

import typer

from pentagym.cli.commands.check import check_command
from pentagym.cli.commands.compare import compare_command
from pentagym.cli.commands.compat import compat_command
from pentagym.cli.commands.distill import distill_command
from pentagym.cli.commands.evaluate import eval_command
from pentagym.cli.commands.export import export_command
from pentagym.cli.commands.gateway import gateway_command
from pentagym.cli.commands.hub import add_command, list_command, new_command
from pentagym.cli.commands.import_logs import import_command
from pentagym.cli.commands.rescore import rescore_command
from pentagym.cli.commands.serve import serve_command
from pentagym.cli.commands.sft import sft_command
from pentagym.cli.commands.survey import survey_command
from pentagym.cli.commands.train import train_command
from pentagym.cli.commands.view import view_command
from pentagym.cli.config import WithConfig
from pentagym.core.version import __version__

_ADDRESS = re.compile(r"auto|local|ray://\S+|[^\s/-][^\s/]*:\d+")


class _Commands(WithConfig):
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = super().get_command(ctx, cmd_name)
        for param in command.params if command else ():
            if param.param_type_name == "argument":
                param.display_type_rich = lambda ctx: None  # or help shows `FILE <list[Path]>`
        return command


# Rich help takes longer to import than `--help` may take in all.
app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("check")(check_command)
app.command("eval")(eval_command)
app.command("train")(train_command)
app.command("distill")(distill_command)
app.command("import")(import_command)
app.command("sft")(sft_command)
app.command("compare")(compare_command)
app.command("rescore")(rescore_command)
app.command("export")(export_command)
app.command("view")(view_command)
app.command("new")(new_command)
app.command("list")(list_command)
app.command("add")(add_command)
app.command("gateway")(gateway_command)
app.command("serve")(serve_command)
app.command("compat")(compat_command)
app.command("survey")(survey_command)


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
    """Reinforcement learning for LLM agents: tasks, harness, rollout, reward, trainer.

    \b
    Examples:
      pentagym check calculator
      pentagym distill logs.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct
    """


def _with_ray_address(args: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --ray is given one here."""
    result = []
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        result.append(
            "--ray=local" if arg == "--ray" and not _ADDRESS.fullmatch(following) else arg
        )
    return result


def _as_ctrl_c(_: int, frame: FrameType | None) -> None:
    """Treat SIGTERM as Ctrl-C, whose current handler stops agents and removes their folders."""
    handler = signal.getsignal(signal.SIGINT)
    if callable(handler):
        handler(signal.SIGINT, frame)
        return
    # A shell script's background job ignores Ctrl-C, so asyncio has set no handler. Raised in the
    # middle of a task, the interrupt would be logged with its traceback, so it waits its turn.
    asyncio = sys.modules.get("asyncio")
    try:
        loop = asyncio.get_running_loop() if asyncio else None
    except (RuntimeError, AttributeError):  # none is running, or asyncio is still being imported
        loop = None
    if loop is None:
        raise KeyboardInterrupt
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # for a loop that is stuck
    loop.call_soon_threadsafe(signal.default_int_handler, signal.SIGINT, None)


def main() -> None:
    signal.signal(signal.SIGTERM, _as_ctrl_c)
    args = _with_ray_address(sys.argv[1:])
    if args in ([], ["-h"], ["--help"]):  # this lists no command's flags, so none are built
        for each in app.registered_commands:
            each.help, each.callback = each.callback.__doc__, lambda: None
    if "--json" not in args:
        app(args, prog_name="pentagym")
    try:
        sys.exit(app(args, prog_name="pentagym", standalone_mode=False))
    except typer.TyperException as error:  # a mistake in the flags, which scripts must see too
        message = error.format_message()
        print(f"Error: {message}", file=sys.stderr)
        print(json.dumps({"error": message}))
        sys.exit(2)
