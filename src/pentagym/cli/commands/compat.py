"""`pentagym compat`."""

from typing import TYPE_CHECKING

import typer

from pentagym.cli import console, options
from pentagym.cli.console import grid, show, working

if TYPE_CHECKING:
    from pentagym.bridges.compatibility import Installed, Report

_STATUSES = {
    "pinned": "the table's version",
    "untested": "not tested: the table has {pinned}",
    "unsupported": "UNSUPPORTED: the bridge takes {supported}",
    "unused": "not used: Pentagym installs {pinned} for itself",
}


def compat_command(as_json: options.Json = False) -> None:
    """Show what has been tested with what.

    It also checks the packages installed here, and imports none of them. The status is 1 if one is
    a release that its bridge refuses.

    \b
    Example:
      pentagym compat --json
    """
    with working(as_json):
        from pentagym.bridges.compatibility import UNSUPPORTED, report

        result = report()
    then = console.command("serve", "calculator", "--protocol", "nemo-gym")
    show(result, _text(result), as_json, then=then)
    if any(each.status == UNSUPPORTED for each in result.installed):
        raise typer.Exit(1)


def _text(report: "Report") -> str:
    lines = []
    for level in dict.fromkeys(sorted((row.level for row in report.rows), key=_rank)):
        lines += [level.capitalize(), *_rows(report, level), ""]
    pairings = [
        [f"NeMo Gym {each.gym or ''}", each.pairs_with + (f": {each.recipe}" * bool(each.recipe))]
        for each in report.upstream_claims
    ]
    lines += ["Upstream's claims, not run here", *grid(pairings), ""]
    installed = grid([_installed(each) for each in report.installed]) or ["  None of them."]
    return "\n".join([*lines, "Installed in this Python", *installed]).replace("`", "")


def _rank(level: str) -> int:
    from pentagym.system.peers import LEVELS, NOT_RUN

    return [*LEVELS.values(), NOT_RUN].index(level)


def _rows(report: "Report", level: str) -> list[str]:
    from textwrap import fill

    lines = []
    for row in (row for row in report.rows if row.level == level):
        lines.append(
            f"  {row.system} {row.peer_version}: {', '.join(row.stages)} ({row.direction})"
        )
        text = row.reason or f"{row.note} Pentagym {row.pentagym_version}, {', '.join(row.files)}"
        indent = " " * 6
        lines.append(
            fill(text.replace("`", ""), 100, initial_indent=indent, subsequent_indent=indent)
        )
    return lines


def _installed(found: "Installed") -> list[str]:
    status = _STATUSES[found.status].format(
        pinned=", ".join(found.pinned), supported=found.supported
    )
    return [found.package, found.version, status]
