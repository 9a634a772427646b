"""A comparison as headings and cells of text, which the terminal and the page both lay out."""

from dataclasses import dataclass

from pentagym.analysis.comparing.figures import UNKNOWN, Figures, counted, money
from pentagym.analysis.comparing.results import AGREEMENT, Attempt, Comparison, Result

_TOOLS = 20
_NAME = 40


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

    def question(self) -> str:
        return f"Can I switch from {self.comparison.baseline} to {self.comparison.candidate}?"

    def answer(self) -> str:
        basis = f", going by {AGREEMENT}" if self.on_turns else ""
        return f"{self.comparison.verdict.decision.capitalize()}{basis}."

    def results(self) -> Table:
        found, show = self.comparison, self.show
        caption = f"On {counted(found.tasks, show.unit)}"
        caption += f" from {counted(found.groups, 'logged task')}." if self.on_turns else "."
        rows = [
            {
                "Run": result.name,
                "Agreement" if self.on_turns else "Mean": show.value(result.mean),
                "95% interval": self._interval(result),
                "Scored": f"{result.scored:,}",
                "Failed": f"{result.failed:,}",
                "Unscored": f"{result.unscored:,}",
                "Out of context": f"{result.out_of_context:,}",
            }
            for result in found.results
        ]
        rare = [key for key in ("Unscored", "Out of context") if {r[key] for r in rows} == {"0"}]
        head = [key for key in rows[0] if key not in rare]
        caption += " Failed rollouts are in no mean."
        return Table(
            found.measure.capitalize(), caption, head, [[r[k] for k in head] for r in rows]
        )

    def differences(self) -> Table:
        found, show = self.comparison, self.show
        rows = [
            [d.name, show.gap(d.mean), show.gaps(d.interval)]
            + [f"{count:,}" for count in (d.tasks, d.better, d.worse)]
            for d in found.differences
        ]
        head = ["Run", "Points" if show.shares else "Difference", "95% interval"]
        return Table(
            f"Difference from {found.baseline}",
            f"In {found.measure}, paired on the {show.unit}s that both have a score for.",
            [*head, f"{show.unit.capitalize()}s", "Better", "Worse"],
            rows,
        )

    def parts(self) -> Table:
        results = self.comparison.results
        show = Figures(AGREEMENT if self.on_turns else "mean reward")
        parts = dict.fromkeys(part for result in results for part in result.parts)
        rows = [[_short(part), *(show.value(r.parts.get(part)) for r in results)] for part in parts]
        head = ["Part", *(result.name for result in results)]
        if self.on_turns:
            caption = "The arguments agree only where the tool's name does too."
            return Table("Agreement by part", caption, head, rows)
        return Table("Parts of the reward", "Over the rollouts that have each part.", head, rows)

    def costs(self) -> Table:
        results = self.comparison.results
        each, success = ("turn", "agreeing turn") if self.on_turns else ("rollout", "success")
        rows = [
            [r.name, money(r.cost), money(r.cost and r.cost / r.scored), _per_success(r)]
            for r in results
        ]
        return Table(
            "Cost",
            "Of the scored rollouts, at the given prices, or else as logged.",
            ["Run", "In all", f"Per {each}", f"Per {success}"],
            rows if any(result.cost is not None for result in results) else [],
        )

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
        return Table(f"{found.measure.capitalize()}, by tool", caption, head, rows)

    def regressions(self) -> tuple[str, str]:
        """A title and a caption."""
        found = self.comparison
        worse = next(d.worse for d in found.differences if d.name == found.candidate)
        caption = f"{found.candidate} did worse on {counted(worse, self.show.unit)}."
        return "Worst disagreements" if self.on_turns else "Worst regressions", caption

    def attempt(self, name: str, attempt: Attempt) -> str:
        ending = "" if attempt.status == "finished" else f", {attempt.status.replace('_', ' ')}"
        return f"{name}: {self.show.value(attempt.reward)}{ending}"

    def _interval(self, result: Result) -> str:
        return "by definition" if result.by_definition else self.show.values(result.interval)


def _per_success(result: Result) -> str:
    if result.cost is None:
        return UNKNOWN
    return "none to count" if result.cost_per_success is None else money(result.cost_per_success)


def _short(name: str) -> str:
    return name if len(name) <= _NAME else f"{name[: _NAME - 3]}..."
