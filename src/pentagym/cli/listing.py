"""`pentagym list`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from pentagym.cli import onward, options
from pentagym.cli.console import show, working
from pentagym.cli.layout import table
from pentagym.core.suggest import did_you_mean

if TYPE_CHECKING:
    from pentagym.hub.catalog import Entry


def list_command(
    words: Annotated[
        list[str] | None, Argument(metavar="WORD", help="Show those that match every word.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Search the bundled and installed environments.

    \b
    Example:
      pentagym list order number
    """
    with working(as_json):
        from pentagym.hub.catalog import search

        found = search(words or [])
        names = [] if found.environments else [entry.name for entry in search().environments]
    if found.environments:
        text = entries_text(found.environments)
        then = onward.command("check", found.environments[0].name)
    else:
        text = f"No environment matches. {did_you_mean('-'.join(words or ()), names)}".rstrip()
        then = onward.command("list")
    show(found, text, as_json, then=then)


def entries_text(entries: "list[Entry]") -> str:
    return table({entry.name: _about(entry) for entry in entries})


def _about(entry: "Entry") -> str:
    lines = [entry.description or "(no description)"]
    if not entry.bundled:
        source = f" from {entry.source}" if entry.source else ""
        revision = f" at {entry.revision}" if entry.revision else ""
        lines.append(f"{entry.package} {entry.version}{source}{revision}")
    return "\n".join(lines)
