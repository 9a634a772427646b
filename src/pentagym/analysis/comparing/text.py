"""A comparison for the terminal. The verdict comes last, where the eye lands."""

import textwrap
from itertools import zip_longest

from pentagym.analysis.comparing.figures import printable
from pentagym.analysis.comparing.results import Comparison, Regression
from pentagym.analysis.comparing.tables import Table, Wording

_WIDTH = 100
_COLUMN = 45
_REGRESSIONS = 3
_LINES = 8


def as_text(comparison: Comparison) -> str:
    words = Wording(comparison)
    tables = [words.results(), words.conversations(), words.differences(), words.call_types()]
    tables += [words.parts(), words.costs(), words.by_tool()]
    sections = [["Models", *(line for model in words.models() for line in _wrap(model, "  - "))]]
    sections += [_table(table) for table in tables if table.rows]
    if shown := comparison.regressions[:_REGRESSIONS]:
        sections += [_heading(*words.regressions()), *(_regression(r, words) for r in shown)]
    if comparison.notes:
        sections.append(["Notes", *(line for n in comparison.notes for line in _wrap(n, "  - "))])
    verdict = _wrap(f"{words.question()} {words.answer()}") + _wrap(comparison.verdict.text, "  ")
    return "\n\n".join("\n".join(map(str.rstrip, lines)) for lines in [*sections, verdict])


def _heading(title: str, caption: str) -> list[str]:
    return _wrap(f"{title}. {caption}")


def _table(table: Table) -> list[str]:
    rows = [list(map(_one_line, row)) for row in (table.head, *table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  " + "   ".join([a.ljust(first), *map(str.rjust, rest, widths)]) for a, *rest in rows
    ]
    return _heading(table.title, table.caption) + lines


def _regression(regression: Regression, words: Wording) -> list[str]:
    found = words.comparison
    lines = _wrap(f"{words.show.unit.capitalize()} {regression.task_id}", "  ")
    for who, text in [regression.prompt, *((f"logged {w}", t) for w, t in regression.logged)]:
        lines += _wrap(f"{who}: {text}", "    ", most=2)
    left, right = (
        _wrap(words.attempt(name, attempt), width=_COLUMN) + _column(attempt.steps)
        for name, attempt in (
            (found.baseline, regression.baseline),
            (found.candidate, regression.candidate),
        )
    )
    return lines + [f"    {a:{_COLUMN}}  |  {b}" for a, b in zip_longest(left, right, fillvalue="")]


def _column(steps: list[tuple[str, str]]) -> list[str]:
    most = max(2, _LINES // max(1, len(steps)))
    return [line for who, text in steps for line in _wrap(f"{who}: {text}", "  ", _COLUMN, most)]


def _wrap(text: str, lead: str = "", width: int = _WIDTH, most: int | None = None) -> list[str]:
    """Cut by characters where `most` lines are too few, since JSON has no spaces to break at."""
    line, indent = _one_line(text), " " * len(lead)
    if most is not None and len(line) > (room := most * (width - len(lead)) - 12):
        line = f"{line[:room]} ..."
    return textwrap.wrap(
        line, width, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )


def _one_line(text: str) -> str:
    """Line breaks go too, or a model's text could pass for a line of ours."""
    return " ".join(printable(text).split())
