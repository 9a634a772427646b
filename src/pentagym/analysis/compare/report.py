"""Present a comparison as terminal text, or as one self-contained HTML file without scripts.

`Wording` makes the headings and table cells, which both forms lay out.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from importlib.resources import files
from itertools import zip_longest
from typing import NamedTuple

from pentagym.analysis.compare.formatting import UNKNOWN, Figures, counted, money, printable
from pentagym.analysis.compare.notes import cost_per_rollout, money_range
from pentagym.analysis.compare.pictures import thumbnails
from pentagym.analysis.compare.results import (
    AGREEMENT,
    Attempt,
    Comparison,
    Regression,
    Result,
)
from pentagym.core import secrets
from pentagym.runs.logs.turns import UNVERIFIED
from pentagym.runs.statistics import Interval

_TOOLS = 20
_NAME = 40


_WIDTH = 100
_COLUMN = 45
_REGRESSIONS = 3
_LINES = 8


_MAX_TICKS = 6


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    head: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Wording:
    comparison: Comparison

    @property
    def show(self) -> Figures:
        return Figures(self.comparison.measure)

    @property
    def on_turns(self) -> bool:
        return self.comparison.measure == AGREEMENT

    @property
    def _on_prose(self) -> str:
        unverified = any(result.unverified for result in self.comparison.results)
        right = "agreeing" if self.on_turns else "right"
        return f" Unverified prose counts as {right} here." if unverified else ""

    def question(self) -> str:
        found = self.comparison
        old, new = found.asked or (found.baseline, found.candidate)
        return f"Can I switch from {old} to {new}?"

    def answer(self) -> str:
        basis = f", going by {AGREEMENT}" if self.on_turns else ""
        return f"{self.comparison.verdict.decision.capitalize()}{basis}."

    def models(self) -> list[str]:
        """A line for each run."""
        found = self.comparison
        roles = {found.baseline: " (baseline)", found.candidate: " (candidate)"}
        return [
            f"{r.name}{roles.get(r.name, '')}: {r.model or 'model not named'}"
            f"{f', in {r.folder}' if r.folder else ''}. Prices: {r.prices or 'unknown'}."
            for r in found.results
        ]

    def results(self) -> Table:
        found, show = self.comparison, self.show
        caption = f"On {counted(found.tasks, show.unit)}"
        caption += f" from {counted(found.groups, 'logged task')}." if self.on_turns else "."
        rows = [
            {
                "Run": result.name,
                "Per turn" if self.on_turns else "Mean": show.value(result.mean),
                "95% interval": self._interval(result),
                "Scored": f"{result.scored:,}",
                "Crashed": f"{result.crashed:,}",
                "Outages": f"{result.failed - result.crashed:,}",
                "Unscored": f"{result.unscored:,}",
                "Out of context": f"{result.out_of_context:,}",
            }
            for result in found.results
        ]
        rare = [key for key in ("Unscored", "Out of context") if {r[key] for r in rows} == {"0"}]
        head = [key for key in rows[0] if key not in rare]
        caption += " Crashes count at the reward's floor. Outages are in no mean."
        caption += self._on_prose
        return Table(
            found.measure.capitalize(), caption, head, [[r[k] for k in head] for r in rows]
        )

    def conversations(self) -> Table:
        found, show = self.comparison, self.show
        rows = [
            [
                r.name,
                *map(show.value, (r.conversations, r.conversations_verified)),
                f"{r.unverified:,}",
            ]
            for r in found.results
            if found.unit == "conversation" and not r.by_definition
        ]
        caption = "A conversation agrees if all its turns do."
        if own := found.self_agreement:
            caption += (
                f" Where the logs repeat a task, the logged agent agrees with itself on "
                f"{own.per_turn:.1%} of {counted(own.turns, 'turn')}, and on all such turns in "
                f"{own.per_conversation:.1%} of {counted(own.conversations, 'conversation')}."
            )
            caption += " No judge read the repeats, so reworded prose disagrees there." * own.exact
        head = ["Run", "As far as checked", "Fully verified", "Turns with unverified prose"]
        return Table("Agreement by conversation", caption, head, rows)

    def replay(self) -> Table:
        rows = [
            [r.name, *map(Figures("task success").value, astuple(r.replay)), f"{r.unverified:,}"]
            for r in self.comparison.results
            if r.replay
        ]
        caption = (
            "A miss is a tool call that the logs cannot answer. A rollout that they cannot settle "
            "fails in the lower bound, and succeeds in the upper bound. Unverified "
            "rollouts succeed in both, but nothing checked what they told the user."
        )
        head = ["Run", "Lower bound", "Upper bound", "Miss rate", "Off the log", "Unverified"]
        return Table("Bounds in the replay", caption, head, rows)

    def differences(self) -> Table:
        found, show = self.comparison, self.show
        in_doubt = any(d.bounds != d.interval for d in found.differences)
        rows = [
            [
                d.name,
                show.difference(d.mean),
                show.difference_range(d.interval),
                *[show.difference_range(d.bounds)] * in_doubt,
            ]
            + [f"{count:,}" for count in (d.tasks, d.better, d.worse)]
            for d in found.differences
        ]
        head = ["Run", "Points" if show.shares else "Difference", "95% interval"]
        head += ["Worst to best"] * in_doubt
        caption = f"In {found.measure}, paired on the {found.unit}s that both have a score for."
        if in_doubt:
            caption += " Worst to best also allows for all that is in doubt, and decides."
        return Table(
            f"Difference from {found.baseline}",
            caption,
            [*head, f"{found.unit.capitalize()}s", "Better", "Worse"],
            rows,
        )

    def call_types(self) -> Table:
        found, show = self.comparison, self.show
        rows = [
            [
                _short(row.call_type),
                f"{row.turns:,}",
                show.value(row.means[found.candidate]),
                f"{row.conversations:,}",
                show.difference_range(row.difference.bounds),
                row.verdict.decision,
            ]
            for row in found.call_types
        ]
        caption = (
            f"For {found.candidate}. Worst to best is its difference from {found.baseline}, in "
            "conversations whose turns of that type all agree."
        )
        if len(rows) > 1:
            caption += f" The intervals are widened to hold for all {len(rows)} types at once."
        head = ["Call type", "Turns", "Per turn", "Conversations", "Worst to best", "Verdict"]
        return Table("By call type", caption, head, rows)

    def parts(self) -> Table:
        results = [result for result in self.comparison.results if not result.by_definition]
        show = Figures(AGREEMENT if self.on_turns else "mean reward")
        parts = dict.fromkeys(part for result in results for part in result.parts)
        if self.on_turns:
            parts.pop(UNVERIFIED, None)
        if all(result.replay or not result.parts for result in results):
            parts = {}  # a replay's are in its own table
        rows = [[_short(part), *(show.value(r.parts.get(part)) for r in results)] for part in parts]
        head = ["Part", *(result.name for result in results)]
        if self.on_turns:
            caption = (
                "Over the turns that have each part. Arguments agree only with the right tool."
            )
            return Table("Agreement by part", caption + self._on_prose, head, rows)
        return Table("Parts of the reward", "Over the rollouts that have each part.", head, rows)

    def costs(self) -> Table:
        found = self.comparison
        each, success = ("turn", "agreeing turn") if self.on_turns else ("rollout", "success")
        rows = [
            [
                r.name,
                money_range(r.cost_range) if r.cost is None else money(r.cost),
                money_range(cost_per_rollout(r)),
                _per_success(r),
            ]
            for r in found.results
        ]
        caption = f"In {found.currency}, with the spend of failed attempts."
        if found.cost_ratio is not None:
            ratio = f"{found.cost_ratio:.3g} times what {found.baseline} does"
            caption += f" Per {each}, {found.candidate} costs {ratio}."
        head = ["Run", "In all", f"Per {each}", f"Per {success}"]
        return Table("Cost", caption, head, rows if found.currency else [])

    def by_tool(self) -> Table:
        found, show = self.comparison, self.show
        names = [result.name for result in found.results if not result.by_definition]
        rows = [
            [_short(row.tool), f"{row.tasks:,}", *(show.value(row.means[name]) for name in names)]
            for row in found.by_tool[:_TOOLS]
        ]
        caller = "the logged turn" if self.on_turns else "the best attempt at it"
        caption = f"A {show.unit} counts under each tool that {caller} called."
        if more := len(found.by_tool[_TOOLS:]):
            caption += f" Not shown: {counted(more, 'rarer tool')}."
        head = ["Tool", f"{show.unit.capitalize()}s", *names]
        return Table(f"{found.measure.capitalize()}, by tool", caption + self._on_prose, head, rows)

    def regressions(self) -> tuple[str, str]:
        """A title and a caption."""
        found = self.comparison
        worse = next(d.worse for d in found.differences if d.name == found.candidate)
        caption = f"{found.candidate} did worse on {counted(worse, found.unit)}."
        return "Worst disagreements" if self.on_turns else "Worst regressions", caption

    def attempt(self, name: str, attempt: Attempt) -> str:
        ending = "" if attempt.status == "finished" else f", {attempt.status.replace('_', ' ')}"
        return f"{name}: {self.show.value(attempt.reward)}{ending}"

    def _interval(self, result: Result) -> str:
        return "by definition" if result.by_definition else self.show.values(result.interval)


def as_text(comparison: Comparison, first: Sequence[Table] = ()) -> str:
    """The verdict comes last, where a reader of the terminal sees it first."""
    wording = Wording(comparison)
    tables = [
        *first,
        wording.results(),
        wording.replay(),
        wording.conversations(),
        wording.differences(),
        wording.call_types(),
    ]
    tables += [wording.parts(), wording.costs(), wording.by_tool()]
    sections = [["Models", *(line for model in wording.models() for line in wrap(model, "  - "))]]
    sections += [_table(table) for table in tables if table.rows]
    if shown := comparison.regressions[:_REGRESSIONS]:
        sections += [_heading(*wording.regressions()), *(_regression(r, wording) for r in shown)]
    if comparison.notes:
        sections.append(["Notes", *(line for n in comparison.notes for line in wrap(n, "  - "))])
    verdict = wrap(f"{wording.question()} {wording.answer()}") + wrap(comparison.verdict.text, "  ")
    return "\n\n".join("\n".join(map(str.rstrip, lines)) for lines in [*sections, verdict])


class _Mark(NamedTuple):
    name: str
    value: float | None
    interval: Interval | None
    bounds: Interval | None = None


@dataclass(frozen=True)
class _Chart:
    """A row for each mark, on one horizontal axis."""

    marks: list[_Mark]
    ticks: dict[float, str]

    def x(self, value: float) -> str:
        low, high = min(self.ticks), max(self.ticks)
        return f"{(value - low) / (high - low):.2%}"


def as_html(comparison: Comparison, lead: str = "", first: Sequence[Table] = ()) -> str:
    """`lead` is HTML of our own, which goes above the comparison. `first` go above its tables."""
    wording = Wording(comparison)
    scale, percent = (100, "%") if wording.show.shares else (1, "")
    means = [_Mark(r.name, r.mean, r.interval) for r in comparison.results]
    differences = [_Mark(d.name, d.mean, d.interval, d.bounds) for d in comparison.differences]
    return render_html(
        files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"),
        lead=lead,
        first=first,
        thumbnails=thumbnails,
        found=comparison,
        wording=wording,
        means=_chart(means, (0, 1), lambda tick: f"{tick * scale:g}{percent}"),
        differences=_chart(
            differences, (-comparison.margin, 0.01), lambda t: f"{t * scale:+g}" if t else "0"
        ),
    )


def render_html(template: str, **values: object) -> str:
    import jinja2

    engine = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_cleaned,
    )
    return engine.from_string(template).render(values)


def _chart(marks: list[_Mark], shown: Interval, label: Callable[[float], str]) -> _Chart:
    values = [*shown]
    for mark in marks:
        values += [mark.value or 0.0, *(mark.interval or ()), *(mark.bounds or ())]
    ticks = round_ticks(min(values), max(values), _MAX_TICKS)
    return _Chart(marks, {tick: label(tick) for tick in ticks})


def round_ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers that span the range, in about `most` equal steps or fewer."""
    rough = (high - low) / most
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    steps = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    return [n * step for n in steps]


def _cleaned(value: object) -> object:
    """Markup is a subclass of str, and is what our own macros return."""
    return printable(secrets.redact_text(value)) if type(value) is str else value


def _per_success(result: Result) -> str:
    if result.cost is None:
        return UNKNOWN
    return "none to count" if result.cost_per_success is None else money(result.cost_per_success)


def _short(name: str) -> str:
    return name if len(name) <= _NAME else f"{name[: _NAME - 3]}..."


def _heading(title: str, caption: str) -> list[str]:
    return wrap(f"{title}. {caption}")


def _table(table: Table) -> list[str]:
    rows = [list(map(_one_line, row)) for row in (table.head, *table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  " + "   ".join([a.ljust(first), *map(str.rjust, rest, widths)]) for a, *rest in rows
    ]
    return _heading(table.title, table.caption) + lines


def _regression(regression: Regression, wording: Wording) -> list[str]:
    found = wording.comparison
    lines = wrap(f"{wording.show.unit.capitalize()} {regression.task_id}", "  ")
    for who, text in [regression.prompt, *((f"logged {w}", t) for w, t in regression.logged)]:
        lines += wrap(f"{who}: {text}", "    ", most=2)
    left, right = (
        wrap(wording.attempt(name, attempt), width=_COLUMN) + _column(attempt.steps)
        for name, attempt in (
            (found.baseline, regression.baseline),
            (found.candidate, regression.candidate),
        )
    )
    return lines + [f"    {a:{_COLUMN}}  |  {b}" for a, b in zip_longest(left, right, fillvalue="")]


def _column(steps: list[tuple[str, str]]) -> list[str]:
    most = max(2, _LINES // max(1, len(steps)))
    return [line for who, text in steps for line in wrap(f"{who}: {text}", "  ", _COLUMN, most)]


def wrap(text: str, lead: str = "", width: int = _WIDTH, most: int | None = None) -> list[str]:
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
