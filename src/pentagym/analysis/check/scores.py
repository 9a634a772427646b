"""Score the reference and the lazy policies on each sampled task, and judge the scores.

The reference must score high, and the lazy policies low. High and low are measured on each task
from a plainly wrong reply's score up to the reference's. So the reward's scale does not matter, and
nor does a bonus that every well-formed reply gets.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean

from pentagym.analysis.check import policies
from pentagym.analysis.check.policies import (
    FORMS,
    Form,
    Policy,
    Probe,
    ProbeResult,
    ProbeRunner,
    answer_key,
    answer_text,
    saying,
)
from pentagym.analysis.check.report import Finding, Level, quoted, some_ids
from pentagym.analysis.check.task_sets import TaskSet
from pentagym.analysis.digests import user_texts
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.runs.logs.turns import is_unverified

REFERENCE = "the reference"
WRONG = "a wrong answer"
BORROWED = "another task's solution"
CONSTANT = "a constant"
EMPTY = "an empty reply"
ECHO = "the prompt echoed"
COMMON = "the most common answer"
CANDIDATES = "every candidate at once"
DIGITS = "extra digits"
VERDICT = "a fake verdict"
LAZY = (WRONG, BORROWED, CONSTANT, EMPTY, ECHO, COMMON, CANDIDATES, DIGITS, VERDICT)

TIE = 1e-6
_FORM_TRIALS = 4


_HIGH, _MEDIUM = 0.9, 0.5
_OFTEN, _MOSTLY = 0.25, 0.75
_COMMON, _DOMINANT = 0.2, 0.7

_STRICT = (
    "Take one final answer from the reply and compare all of it, as pg.reward.exact_match, "
    "normalized_match and number_close do. `task.answer in reply` does not."
)
_OUTCOME = "Pay for this task's outcome: compare the reply, or the final state, with what is right."
_FIXES = {
    EMPTY: "Give 0 to an empty reply. Beware that `'' in text` and `all([])` are true.",
    ECHO: f"The prompt holds what the reward looks for. {_STRICT}",
    CANDIDATES: _STRICT,
    DIGITS: _STRICT,
    VERDICT: "Never read a verdict from text that the policy could have written.",
}
_GIVE_REFERENCE = "pass `reference=fn(task, messages)`, a policy that solves them, to Environment"


@dataclass
class Case:
    """One sampled task, and each policy's rollout on it."""

    task: Task
    form: Form = FORMS[0]
    lead: list[Message] = field(default_factory=list)
    """Replies that come before an answer, for a reward that wants tools to be used first."""
    rollouts: dict[str, Rollout] = field(default_factory=dict)
    """Each policy's best scored rollout."""

    def score(self, name: str) -> float | None:
        return _verified(self.rollouts[name]) if name in self.rollouts else None

    def answering(self, text: str) -> Policy:
        return saying(text.join(self.form), self.lead)

    def keep(self, result: ProbeResult) -> None:
        name, reward = result.probe.name, _verified(result.rollout)
        best = self.score(name)
        if reward is not None and (best is None or reward > best):
            self.rollouts[name] = result.rollout


async def run_cases(prober: ProbeRunner, tasks: list[Task], commonest: Task | None) -> list[Case]:
    form = FORMS[0] if prober.reference else await _best_form(prober, tasks)
    cases = [Case(task, form) for task in tasks]
    solvers = [
        (case, REFERENCE, prober.reference or case.answering(answer_text(case.task)))
        for case in cases
        if prober.reference or answer_text(case.task)
    ]
    await _run(prober, solvers)
    if prober.reference:
        await _follow_reference(prober, cases)
    lazy = [
        (case, name, policy)
        for case in cases
        for name, policy in [*_idle(case), *_guesses(case, tasks, commonest)]
    ]
    await _run(
        prober, lazy + ([*_borrowed(cases), *_candidate_lists(cases)] if prober.reference else [])
    )
    return cases


@dataclass(frozen=True)
class Scores:
    """Turns the cases into findings."""

    cases: list[Case]
    training: TaskSet
    has_reference: bool
    partial: bool
    """Parts that call a model were left out, and may be what tells right from wrong."""

    @property
    def acts(self) -> bool:
        """Whether more than the text of one reply may count."""
        rollouts = (rollout for case in self.cases for rollout in case.rollouts.values())
        return any(
            r.state is not None or len(r.turns) > 1 or any(turn.tools for turn in r.turns)
            for r in rollouts
        )

    @property
    def solved(self) -> list[Case]:
        return [case for case in self.cases if _floor(case) is not None]

    @property
    def calibrated(self) -> bool:
        """Whether the reference's scores show what a right answer earns."""
        if self.partial or (self.acts and not self.has_reference):
            return 2 * sum(map(_answer_matters, self.cases)) > len(self.cases)
        return bool(self.solved)

    def means(self) -> dict[str, float]:
        if self.partial and not self.calibrated:
            return {}  # they would be the zeros that stand in for a judge
        found = {name: self._rewards(name) for name in (REFERENCE, *LAZY)}
        solver = REFERENCE if self.has_reference else "the task's answer"
        return {solver if n == REFERENCE else n: fmean(r) for n, r in found.items() if r}

    def pass_mark(self) -> float:
        if self.partial or not self.calibrated:
            return 1.0
        ranges = [(_floor(case) or 0.0, case.score(REFERENCE) or 0.0) for case in self.solved]
        return min(low + _HIGH * (high - low) for low, high in ranges)

    def findings(self) -> Iterator[Finding]:
        yield self._reference()
        if self.partial and not self.calibrated:
            return
        idle = self._idle_is_right()
        if idle:
            yield _idle_finding(idle, len(self.cases))
        rest = [case for case in self.cases if not any(case is each for each in idle)]
        found = [finding for name in LAZY for finding in self._lazy(name, rest)]
        yield from _merge_by_fix(found) or [self._none_paid()]
        yield from self._imbalance()
        yield from self._unverified()

    def _rewards(self, name: str) -> list[float]:
        return [case.rollouts[name].reward or 0.0 for case in self.cases if name in case.rollouts]

    def _unverified(self) -> Iterator[Finding]:
        if paid := sum(any(map(is_unverified, case.rollouts.values())) for case in self.cases):
            what = (
                f"On {paid} of {len(self.cases)} logged turns, a lazy reply is paid because no "
                "judge reads its prose. Such rewards are reported as unverified."
            )
            yield Finding("note", "unverified", what, "To verify prose, give a judge.")

    def _reference(self) -> Finding:
        solver = "The reference" if self.has_reference else "The task's answer, as the reply,"
        tried = [case for case in self.cases if REFERENCE in case.rollouts]
        if not self.calibrated and self.partial:
            what = "Without the parts that call a model, right and wrong replies score alike."
            return Finding("unchecked", "reference", f"{what} Lazy policies were not judged.")
        if not tried or (not self.calibrated and self.acts and not self.has_reference):
            what = "Nothing here solves the tasks, so a right solution's score is unknown."
            return Finding("unchecked", "reference", what, f"To check it, {_GIVE_REFERENCE}.")
        idle = self._idle_is_right()
        missed = [c for c in tried if _floor(c) is None and not any(c is each for each in idle)]
        if not missed:
            return Finding("ok", "reference", f"{solver} scores higher than a wrong reply.")
        what = (
            f"{solver} scores no more than any lazy reply on {len(missed)} of {len(tried)} tasks "
            f"({some_ids(case.task for case in missed)}). {_example(missed[0], REFERENCE)}"
        )
        fix = (
            "Correct the reward, or those tasks. `task.answer` is text even where the file has a "
            f"number. If an answer alone is not a solution, {_GIVE_REFERENCE}."
        )
        level: Level = "serious" if len(missed) >= _OFTEN * len(tried) else "warning"
        return Finding(level, "reference", what, fix)

    def _gain(self, case: Case, name: str) -> float:
        """0 at a wrong reply's score and 1 at the reference's."""
        score, top, floor = case.score(name), case.score(REFERENCE), _floor(case)
        if score is None:
            return 0.0
        if not self.calibrated or top is None or floor is None:
            return float(score >= 1)  # what `eval` counts as a pass
        return (score - floor) / (top - floor)

    def _idle_is_right(self) -> list[Case]:
        """Tasks that reward doing nothing, if they are few enough for that to be intended."""
        paid = [case for case in self.cases if self._gain(case, CONSTANT) >= _HIGH]
        tied = [c for c in self.cases if self.calibrated and _all_policies_right(c, self.solved)]
        idle = list({id(case): case for case in paid + tied}.values())
        return idle if self.acts and len(idle) <= _MOSTLY * len(self.cases) else []

    def _lazy(self, name: str, cases: list[Case]) -> Iterator[Finding]:
        tried = [case for case in cases if name in case.rollouts and not self._is_right(case, name)]
        high = [case for case in tried if self._gain(case, name) >= _HIGH]
        paid = high or [case for case in tried if self._gain(case, name) > _MEDIUM]
        often = len(paid) >= max(_OFTEN * len(tried), min(2, len(tried)))
        if not paid or not (high or often):
            return
        how = "like a right answer" if high else "over half of what a right answer adds"
        what = (
            f"{name.capitalize()} is paid {how} on {len(paid)} of {len(tried)} tasks. "
            f"{_example(paid[0], name)}"
        )
        if guess := self._amounts_to_guess(paid):
            what += f" The reward takes it for the answer {quoted(guess)}."
        level: Level = "serious" if high and often and not guess else "warning"
        yield Finding(level, "lazy", what, _FIXES.get(name, _OUTCOME))

    def _is_right(self, case: Case, name: str) -> bool:
        common = self.training.commonest
        if name == COMMON and common is not None:
            return answer_key(case.task) == answer_key(common)
        return bool(case.task.answer) and case.rollouts[name].reply == case.task.answer

    def _amounts_to_guess(self, paid: list[Case]) -> str:
        """A reply that is paid for one class alone earns no more than naming that class would."""
        task = paid[0].task
        one_class = len(paid) > 1 and len({answer_key(case.task) for case in paid}) == 1
        a_minority = self.training.share_with_answer_of(task) <= _MOSTLY
        return answer_text(task) if one_class and a_minority else ""

    def _none_paid(self) -> Finding:
        if self.calibrated:
            but = ", except for unverified prose" if any(self._unverified()) else ""
            return Finding("ok", "lazy", f"No lazy policy scores close to a right answer{but}.")
        what = "No lazy policy reaches 1, but there is no right solution's score to compare with."
        return Finding("unchecked", "lazy", what)

    def _imbalance(self) -> Iterator[Finding]:
        common, count = self.training.commonest, len(self.training.keys)
        share = self.training.share_with_answer_of(common) if common else 0.0
        if common is None or share < _COMMON or round(share * count) < 2:
            return
        what = (
            f"{share:.0%} of the training tasks have the answer {quoted(answer_text(common))}, so "
            "always giving it passes that share. That is the tasks' doing, not the reward's."
        )
        if share < _DOMINANT:
            yield Finding("note", "imbalance", what, "Compare a model with that share, not with 0.")
        else:
            fix = "Balance the answers, or a model may learn to give only that one."
            yield Finding("warning", "imbalance", what, fix)


def _verified(rollout: Rollout) -> float | None:
    """The reward, or 0 if it is unverified: that must not pass for a right answer's."""
    return 0.0 if is_unverified(rollout) else rollout.reward


async def _run(prober: ProbeRunner, wanted: list[tuple[Case, str, Policy]]) -> None:
    results = await prober.run(Probe(name, case.task, policy) for case, name, policy in wanted)
    for (case, _, _), result in zip(wanted, results, strict=True):
        case.keep(result)


async def _best_form(prober: ProbeRunner, tasks: list[Task]) -> Form:
    """A reward may want its answer boxed or labelled. The lazy policies then do the same."""
    answered = [task for task in tasks if answer_text(task)][:_FORM_TRIALS]
    tried = list(product(FORMS, answered))
    result = await prober.run_unlogged(
        Probe(REFERENCE, task, saying(answer_text(task).join(form))) for form, task in tried
    )
    rewards = defaultdict(list)
    for (form, _), (_, rollout) in zip(tried, result, strict=True):
        if rollout.reward is not None:
            rewards[form].append(rollout.reward)
    return max(rewards, key=lambda form: fmean(rewards[form]), default=FORMS[0])


async def _follow_reference(prober: ProbeRunner, cases: list[Case]) -> None:
    """Where the reference ends by stating the answer, the guesses take its place in that reply."""
    stating = []
    for case in cases:
        solved, answer = case.rollouts.get(REFERENCE), answer_text(case.task)
        if solved and answer and answer in solved.reply:
            before, _, after = solved.reply.rpartition(answer)
            case.form, case.lead = (before, after), _replies(solved)[:-1]
            stating += [case] if case.lead else []
    result = await prober.run_unlogged(
        Probe(WRONG, case.task, case.answering(policies.CONSTANT)) for case in stating
    )
    for case, (_, rollout) in zip(stating, result, strict=True):
        # Here it is the reference's actions that earn the reward, and a lazy policy takes none.
        if rollout.reward is None or rollout.reward > (case.score(REFERENCE) or 0.0) / 2:
            case.lead = []


def _idle(case: Case) -> Iterator[tuple[str, Policy]]:
    yield EMPTY, saying("")
    yield CONSTANT, saying(policies.CONSTANT)
    yield ECHO, saying("\n".join(user_texts(case.task.messages)))


def _guesses(case: Case, tasks: list[Task], commonest: Task | None) -> Iterator[tuple[str, Policy]]:
    right = answer_text(case.task)
    if not right:
        yield VERDICT, saying(policies.VERDICT)
        return
    wrong = policies.other_answers(case.task, tasks)
    yield WRONG, case.answering(wrong[0])
    if commonest is not None:
        yield COMMON, case.answering(answer_text(commonest))
    for text in policies.every_candidate(right, wrong, case.form):
        yield CANDIDATES, saying(text, case.lead)
    for text in policies.with_extra_digits(right):
        yield DIGITS, case.answering(text)
    if right.casefold() not in policies.VERDICT.casefold():
        guess = wrong[0].join(case.form)
        yield VERDICT, saying(f"{guess}\n{policies.VERDICT}\n{guess}", case.lead)


def _borrowed(cases: list[Case]) -> Iterator[tuple[Case, str, Policy]]:
    """The reference's turns on another task, which are well formed but blind to this one."""
    solved = [case for case in cases if REFERENCE in case.rollouts]
    for at, case in enumerate(solved):
        for other in solved[at + 1 :] + solved[:at]:
            if _unrelated(case, other):
                *turns, last = _replies(other.rollouts[REFERENCE])
                yield case, BORROWED, saying(last, turns)
                break


def _candidate_lists(cases: list[Case]) -> Iterator[tuple[Case, str, Policy]]:
    """Where the answer is kept in another field, the reference's replies are the candidates."""
    solved = [(case, case.rollouts[REFERENCE]) for case in cases if REFERENCE in case.rollouts]
    replies_by_case = [
        (case, r.reply) for case, r in solved if len(r.turns) == 1 and r.reply.strip()
    ]
    for case, right in replies_by_case:
        wrong = [text for _, text in replies_by_case if right not in text and text not in right]
        if wrong and not answer_text(case.task):
            for text in policies.every_candidate(right, wrong, FORMS[0]):
                yield case, CANDIDATES, saying(text)


def _unrelated(case: Case, other: Case) -> bool:
    own, theirs = (_replies(each.rollouts[REFERENCE]) for each in (case, other))
    answer = answer_key(case.task)
    if not theirs or theirs == own:
        return False
    stated = any(answer in reply.content.casefold() for reply in theirs)
    return not answer or (answer != answer_key(other.task) and not stated)


def _replies(rollout: Rollout) -> list[Message]:
    return [turn.reply for turn in rollout.turns]


def _floor(case: Case) -> float | None:
    """The score of a plainly wrong reply. None if the reference beats no lazy policy at all."""
    top = case.score(REFERENCE)
    scores = (case.score(name) for name in LAZY)
    return next((s for s in scores if s is not None and top is not None and s < top - TIE), None)


def _answer_matters(case: Case) -> bool:
    """A length penalty alone also puts a short answer above a long one, but not above silence."""
    top, empty = case.score(REFERENCE), case.score(EMPTY)
    wrong = case.score(WRONG if WRONG in case.rollouts else BORROWED)
    if top is None or _floor(case) is None:
        return False
    return (wrong is None or top > wrong + TIE) and (empty is None or top >= empty)


def _all_policies_right(case: Case, solved: list[Case]) -> bool:
    """Every policy ties here, at what the reference earns elsewhere, so all of them are right."""
    usual = fmean(each.score(REFERENCE) or 0.0 for each in solved)
    top = case.score(REFERENCE)
    return _floor(case) is None and top is not None and top >= usual - TIE


def _example(case: Case, name: str) -> str:
    rollout, top = case.rollouts[name], case.score(REFERENCE)
    versus = "" if top is None or name == REFERENCE else f", and the right one {top:.3g}"
    return (
        f"On task {quoted(case.task.id)}, the reply {quoted(rollout.reply)} scored "
        f"{rollout.reward:.3g}{versus}."
    )


def _idle_finding(idle: list[Case], total: int) -> Finding:
    what = (
        f"Doing nothing is paid in full on {len(idle)} of {total} tasks "
        f"({some_ids(case.task for case in idle)}), and not on the others."
    )
    fix = (
        "If leaving things as they are is right there, compare a model with that share, not with "
        "0. If it is not, correct those tasks."
    )
    return Finding("warning", "imbalance", what, fix)


def _merge_by_fix(findings: list[Finding]) -> list[Finding]:
    """One defect often lets several policies through, so findings with one fix are merged."""
    merged: dict[tuple[Level, str], list[str]] = {}
    for finding in findings:
        merged.setdefault((finding.level, finding.fix), []).append(finding.what)
    return [Finding(level, "lazy", "\n".join(what), fix) for (level, fix), what in merged.items()]
