"""Can I switch from the baseline to the candidate? A test of non-inferiority, in plain words."""

from dataclasses import dataclass

from pentagym.analysis.comparing.figures import Figures, counted, money
from pentagym.analysis.comparing.results import AGREEMENT, Decision, Measure, Result, Verdict
from pentagym.rollout.estimates import Mean

_NOT_SUCCESS = {
    "switch": "This is not task success: one wrong turn can spoil a conversation, so try it live.",
    "do not switch": (
        "This is not task success: another action is not always a wrong one, and only a live "
        "environment can show that."
    ),
    "not enough data": "This is not task success, which only a live environment can measure.",
}


@dataclass(frozen=True)
class Question:
    measure: Measure
    margin: float
    baseline: Result
    candidate: Result

    def answer(self, gap: Mean | None) -> Verdict:
        """`gap` is the candidate less the baseline."""
        if gap is None:
            found = f"No task has a score from both {self.baseline.name} and {self.candidate.name}."
            return Verdict("not enough data", f"{found} {self._failures()}".strip())
        decision, reason, more = self._decide(gap)
        sentences = [self._finding(gap), reason, self._costs()]
        sentences += [_NOT_SUCCESS[decision]] if self.measure == AGREEMENT else []
        return Verdict(decision, " ".join(filter(None, sentences)), more)

    def _decide(self, gap: Mean) -> tuple[Decision, str, int | None]:
        margin, interval = Figures(self.measure).margin(self.margin), gap.interval()
        if interval and interval[1] < -self.margin:
            return "do not switch", f"It falls short by more than the margin of {margin}.", None
        # The rollouts that failed may well be the hard ones, and enough to change the answer.
        if failures := self._failures():
            return "not enough data", failures, None
        if interval and interval[0] > 0:
            return "switch", "It is the better of the two.", None
        if interval and interval[0] >= -self.margin:
            return "switch", f"Any loss is within the margin of {margin}.", None
        unsure = f"A loss of more than the margin of {margin} is neither shown nor ruled out."
        if (needed := gap.groups_to_clear(-self.margin)) is None:
            return "not enough data", f"{unsure} It is too close for more tasks to settle.", None
        more = int(float(f"{needed - gap.groups:.2g}"))
        noun = "more logged task" if self.measure == AGREEMENT else "more task"
        way = "rule it out" if gap.value >= -self.margin else "show it"
        outlook = f"If they go like these, about {counted(more, noun)} would {way}."
        return "not enough data", f"{unsure} {outlook}", more

    def _finding(self, gap: Mean) -> str:
        show, interval = Figures(self.measure), gap.interval()
        new, old = self.candidate.name, self.baseline.name
        if self.baseline.by_definition:
            ends = interval and (1 + interval[0], 1 + interval[1])
            return (
                f"{new} agrees with the logs on {show.value(1 + gap.value)} of turns"
                f"{f' (95% interval: {show.values(ends)})' if ends else ''}, where the logged "
                "agent has 100% by definition."
            )
        ends_text = f" (95% interval: {show.gaps(interval)})" if interval else ""
        side = "above" if gap.value > 0 else "below"
        place = f"{show.gap(abs(gap.value))[1:]}{show.points} {side}" if gap.value else "level with"
        return f"In {self.measure}, {new} is {place} {old}{ends_text}."

    def _failures(self) -> str:
        return " ".join(
            f"{arm.failed:,} of {arm.failed + arm.scored:,} rollouts of {arm.name} failed, which "
            "is too many to leave out. Resuming an evaluation tries them again."
            for arm in (self.baseline, self.candidate)
            if arm.failed > self.margin * (arm.failed + arm.scored)
        )

    def _costs(self) -> str:
        new, old = self.candidate.cost_per_success, self.baseline.cost_per_success
        if new is None or old is None:
            return ""
        success = "An agreeing turn" if self.measure == AGREEMENT else "A success"
        return f"{success} costs {money(new)}, against {money(old)}."
