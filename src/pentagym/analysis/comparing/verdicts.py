"""Can I switch from the baseline to the candidate? A test of non-inferiority, in plain words.

"Switch" must hold in the reading least kind to the candidate, and "do not switch" in the kindest.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pentagym.analysis.comparing.figures import Figures, counted
from pentagym.analysis.comparing.gaps import Gap
from pentagym.analysis.comparing.obstacles import (
    baseline_fault,
    doubts,
    has_logged_scores,
    obstacles,
    wrong_tasks,
)
from pentagym.analysis.comparing.repeats import is_below_repeats, misses_bar, self_agreement
from pentagym.analysis.comparing.results import (
    AGREEMENT,
    CallTypeResult,
    Decision,
    Measure,
    Verdict,
)
from pentagym.rollout.logged_turns import Untested

_UNSURE: Decision = "not enough data"
_NOT_SUCCESS = {
    "switch": "This is not task success, which only a live environment can measure: try one.",
    "do not switch": (
        "This is not task success: another action is not always a wrong one, and only a live "
        "environment can show that."
    ),
    _UNSURE: "This is not task success, which only a live environment can measure.",
}
_NO_TEXT_TURNS = (
    "These runs are from a version that left out the turns with a text reply, so nothing shows "
    "that a model speaks when it should. Evaluate again, into a new folder."
)


@dataclass(frozen=True)
class Question:
    measure: Measure
    margin: float
    gap: Gap

    def answer(self, costs: str = "", call_types: Sequence[CallTypeResult] = ()) -> Verdict:
        if found := obstacles(self.gap):
            return Verdict(_UNSURE, " ".join(["There is no verdict.", *found]))
        if fault := baseline_fault(self.gap, self.margin):
            return Verdict(_UNSURE, f"There is no verdict. {fault} {self._finding()}")
        verdict = _with_call_types(self._decide(), call_types)
        if why := next(wrong_tasks(self.gap), None):
            rejected = verdict.decision == "do not switch"
            verdict = (
                Verdict(verdict.decision, f"{verdict.text} {why}")
                if rejected
                else Verdict(_UNSURE, why)
            )
        sentences = [self._finding(), verdict.text, self._doubts(), self._verified()]
        sentences += [*self._not_measured(), self._logged_scores(), costs]
        sentences += [_NOT_SUCCESS[verdict.decision]] if self.measure == AGREEMENT else []
        return Verdict(verdict.decision, " ".join(filter(None, sentences)), verdict.more_tasks)

    @property
    def _show(self) -> Figures:
        return Figures(self.measure)

    @property
    def _the_margin(self) -> str:
        return f"the margin of {self._show.margin(self.margin)}"

    @property
    def _untested(self) -> Untested:
        found = (task.turn.untested for task in self.gap.tasks.values() if task.turn)
        return Untested(*next(filter(None, found), (0, {}, 0)))

    def _decide(self) -> Verdict:
        gap, bounds = self.gap, self.gap.bounds
        if bounds and bounds[1] < -self.margin:
            return self._rejection()
        if any(task.turn and not task.turn.has_text_turns for task in gap.tasks.values()):
            return Verdict(_UNSURE, _NO_TEXT_TURNS)
        if bounds and bounds[0] > 0:
            return Verdict("switch", "It is the better of the two.")
        if (mean := gap.baseline_mean) is not None and mean - gap.limits[0] <= self.margin:
            return Verdict(
                _UNSURE,
                f"{gap.baseline.name} succeeds so seldom that any model is within "
                f"{self._the_margin}. Choose a smaller margin, or another baseline.",
            )
        if bounds and bounds[0] >= -self.margin:
            return Verdict("switch", f"Any loss is within {self._the_margin}.")
        outlook = self._outlook()
        return Verdict(_UNSURE, f"{outlook.text}{self._uneven()}", outlook.more_tasks)

    def _uneven(self) -> str:
        mean, units = self.gap.worst, self.gap.units
        if mean is None or self.measure != AGREEMENT or mean.least_size > mean.groups / 2:
            return ""
        largest = max(Counter(unit.group for unit in units).values()) / len(units)
        return (
            f" A few logged tasks carry much of the weight: the largest has {largest:.0%} of the "
            f"conversations, and the {mean.groups:,} tasks rule out no more than "
            f"{mean.least_size:,.0f} of equal weight would."
        )

    def _rejection(self) -> Verdict:
        short = f"It falls short by more than {self._the_margin}"
        if not misses_bar(self.gap, self.margin):
            return Verdict("do not switch", f"{short}.")
        if is_below_repeats(self.gap, self.margin):
            return Verdict("do not switch", f"{short}, also of the logged agent's own repeats.")
        return Verdict(_UNSURE, f"{short}, but so would the logged agent. {self._no_bar()}")

    def _no_bar(self) -> str:
        own = self_agreement(self.gap)
        assert own is not None
        return (
            f"In repeats of a task the logged agent agrees with itself on {own.per_turn:.1%} of "
            f"turns{', if reworded prose disagrees' * own.exact}, so these logs cannot settle it."
        )

    def _outlook(self) -> Verdict:
        unsure = f"A loss of more than {self._the_margin} is neither shown nor ruled out."
        worst, best = self.gap.worst, self.gap.best
        if worst is None or best is None:
            return Verdict(_UNSURE, unsure)
        within = worst.value >= -self.margin
        if not within and misses_bar(self.gap, self.margin):
            return Verdict(_UNSURE, f"{unsure} {self._no_bar()}")
        if not within and best.value >= -self.margin:
            return Verdict(_UNSURE, f"{unsure} More tasks like these would not settle it.")
        mean = worst if within else best
        if (needed := mean.groups_to_clear(-self.margin)) is None:
            return Verdict(_UNSURE, f"{unsure} It is too close for more tasks to settle.")
        more = int(float(f"{needed - mean.groups:.2g}"))
        noun = "more logged task" if self.measure == AGREEMENT else "more task"
        way = "rule it out" if within else "show it"
        outlook = f"If they go like these, about {counted(more, noun)} would {way}."
        return Verdict(_UNSURE, f"{unsure} {outlook}", more)

    def _finding(self) -> str:
        show, mean = self._show, self.gap.measured
        new, old = self.gap.candidate.name, self.gap.baseline.name
        if mean is None:
            return f"No {show.compared} has a score from both {old} and {new}."
        interval, level = mean.interval(), f"{100 * (1 - 2 * mean.tail):.3g}% interval"
        turn = "measured turn" if self._untested.left_out else "turn"
        if self.gap.baseline.by_definition:
            ends = interval and (1 + interval[0], 1 + interval[1])
            return (
                f"{new} agrees with the logs on every {turn} in {show.value(1 + mean.value)} of "
                f"conversations{f' ({level}: {show.values(ends)})' if ends else ''}, where the "
                "logged agent has 100% by definition."
            )
        ends_text = f" ({level}: {show.gaps(interval)})" if interval else ""
        side = "above" if mean.value > 0 else "below"
        size = f"{show.gap(abs(mean.value))[1:]}{show.points} {side}"
        what = (
            f"conversations that agree on every {turn}"
            if self.measure == AGREEMENT
            else self.measure
        )
        return f"In {what}, {new} is {size if mean.value else 'level with'} {old}{ends_text}."

    def _doubts(self) -> str:
        if not (found := list(doubts(self.gap, self._show.unit))):
            return ""
        rule = 'Those count against the candidate for "switch", and for it for "do not switch".'
        return " ".join([*found, rule])

    def _verified(self) -> str:
        gap = self.gap
        if not any(task.turn for task in gap.tasks.values()):
            return ""
        total = gap.count(gap.new, lambda task: task.counted)
        if not (prose := gap.count(gap.new, lambda t: sum(s.unverified for s in t.scored))):
            return "No turn that counts as agreeing has unchecked prose."
        return (
            "Verified: whether it spoke or which tool it called, structured arguments, labels and "
            f"JSON. Unverified: the prose in {prose:,} of {counted(total, 'turn')}, which counts "
            'as wrong for "switch" and as right for "do not switch". A judge would settle those.'
        )

    def _not_measured(self) -> Iterator[str]:
        turns, left_out, failures = self._untested
        if count := sum(left_out.values()):
            reasons = "; ".join(f"{n:,} {why}" for why, n in left_out.items())
            yield (
                f"Not measured, so outside this verdict: {count:,} of the {count + turns:,} "
                f"held-out turns ({count / (count + turns):.1%}): {reasons}."
            )
        if failures:
            yield (
                f"Not tested: {counted(failures, 'held-out conversation')} in which the logged "
                "agent is known to have failed."
            )

    def _logged_scores(self) -> str:
        old, new = self.gap.baseline, self.gap.candidate
        if has_logged_scores(old) == has_logged_scores(new):
            return ""
        logs, other = (old, new) if has_logged_scores(old) else (new, old)
        return (
            f"The scores of {logs.name} come from its logs, so this holds only if they follow the "
            f"same rule as the reward of {other.name}."
        )


def _with_call_types(overall: Verdict, rows: Sequence[CallTypeResult]) -> Verdict:
    """A rare call type may be wholly broken within the margin."""

    def named(decision: Decision) -> str:
        return ", ".join(row.call_type for row in rows if row.verdict.decision == decision)

    if len(rows) < 2 or not (short := named("do not switch")):
        return overall
    sentences = [overall.text] if overall.decision == "do not switch" else []
    sentences.append(f"Call types that fall short by more than the margin, and must stay: {short}.")
    if fit := named("switch"):
        sentences.append(f"Those that can be switched alone: {fit}.")
    if unsure := named(_UNSURE):
        sentences.append(f"Those with too little data: {unsure}.")
    return Verdict("do not switch", " ".join(sentences))
