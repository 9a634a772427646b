"""`pentagym list`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from pentagym.cli import options
from pentagym.cli.console import show, working
from pentagym.cli.summary_text import table

if TYPE_CHECKING:
    from pentagym.hub.catalog import Entry


def list_command(
    words: Annotated[
        list[str] | None, Argument(metavar="[WORDS]", help="Show those that match every word.")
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
    nothing = "No environment matches. `pentagym list` alone shows them all."
    show(found, entries_text(found.environments) if found.environments else nothing, as_json)


def entries_text(entries: "list[Entry]") -> str:
    return table({entry.name: _about(entry) for entry in entries})


def _about(entry: "Entry") -> str:
    lines = [entry.description or "(no description)"]
    if not entry.bundled:
        source = f" from {entry.source}" if entry.source else ""
        revision = f" at {entry.revision}" if entry.revision else ""
        lines.append(f"{entry.package} {entry.version}{source}{revision}")
    return "\n".join(lines)
