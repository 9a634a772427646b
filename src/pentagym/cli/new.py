"""`pentagym new`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pentagym.cli import onward, options
from pentagym.cli.console import show, working


def new_command(
    name: Annotated[str, Argument(metavar="NAME", help="Such as stock-count.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new or empty folder. [default: ./NAME]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a new environment, with a test, ready to install.

    \b
    Example:
      pentagym new stock-count
    """
    with working(as_json):
        from pentagym.hub.scaffold import scaffold

        made = scaffold(name, out)
    text = (
        f"Wrote {made.folder}: {', '.join(made.files)}\n"
        f"`pytest {shlex.quote(made.folder)}` runs its test, and "
        f"`{onward.command('add', Path(made.folder))}` installs it."
    )
    show(made, text, as_json, then=onward.command("check", Path(made.module)))
