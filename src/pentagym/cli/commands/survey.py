"""`pentagym survey`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from pentagym.cli import console, options
from pentagym.cli.console import grid, show, working

if TYPE_CHECKING:
    from pentagym.analysis.survey import Stage, Survey, Surveyed


def survey_command(
    repositories: Annotated[list[Path], Argument(metavar="REPO", help="Git checkouts.")],
    as_json: options.Json = False,
) -> None:
    """Estimate which stages a framework's code really covers.

    A heuristic. It reads the last commit and a year of history, and runs nothing in them.

    \b
    Example:
      pentagym survey ../trl ../harbor .
    """
    with working(as_json):
        from pentagym.analysis.survey import survey

        result = survey(repositories)
    show(result, _text(result), as_json, then=console.command("compat"))


def _text(survey: "Survey") -> str:
    lines = [line for each in survey.repositories for line in (*_section(each, survey.since), "")]
    if len(survey.repositories) > 1:
        lines += [*_side_by_side(survey.repositories), ""]
    # A repository's text must not start a line of its own, or reverse one.
    escaped = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    return "\n".join([*escaped, survey.caveat])


def _section(found: "Surveyed", since: str) -> list[str]:
    rows = [["Stage", "README", "Lines", "Share", "Commits", "Finding"]]
    for name, stage in found.stages.items():
        figures = [f"{stage.lines:,}", f"{stage.share:.0%}", f"{stage.commits:,}"]
        finding = _finding(stage, name in found.placed)
        rows.append([name, "claims" if stage.claim else "-", *figures, finding])
    rows.append(["other", "", f"{found.other_lines:,}", "", "", ""])
    by = ", ".join(f"{name} {n / found.commits:.0%}" for name, n in found.organisations.items())
    evidence = [
        [name if index == 0 else "", line]
        for name, stage in found.stages.items()
        for index, line in enumerate([f'"{stage.claim}"'] * bool(stage.claim) + stage.evidence)
    ]
    return [
        f"{found.path} at {found.commit[:8]} ({found.last_commit})",
        "",
        *grid(rows, numbers=range(2, 5)),
        "",
        f"  Commits since {since}: {found.commits:,}" + (f", from {by}" if by else ""),
        *(f"  {note}" for note in found.notes),
        *([""] if evidence else []),
        *grid(evidence),
    ]


def _finding(stage: "Stage", placed: bool) -> str:
    if stage.flags:
        return f"CLAIMED, BUT {' AND '.join(stage.flags).upper()}"
    return "covered" if placed else "thin" if stage.lines else "absent"


def _side_by_side(surveyed: "list[Surveyed]") -> list[str]:
    rows = [["", *surveyed[0].stages]]
    for found in surveyed:
        cells = (
            (f"{stage.share:.0%}" if name in found.placed else "-") + ("!" if stage.flags else " ")
            for name, stage in found.stages.items()
        )
        rows.append([found.path, *cells])
    title = "Share of the code in each covered stage (! is claimed, but thin or untended)"
    return [title, "", *grid(rows, numbers=range(1, 6))]
