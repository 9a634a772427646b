"""For each sampled task, the scores of the reference and of the lazy policies."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean

from pentagym.analysis.checking import policies
from pentagym.analysis.checking.player import Played, Player, Probe
from pentagym.analysis.checking.policies import FORMS, Form, Policy, answer_text, saying
from pentagym.analysis.digests import user_texts
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.rollout.logged_turns import UNVERIFIED, logged_turn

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


@dataclass
class Case:
    task: Task
    form: Form = FORMS[0]
    lead: list[Message] = field(default_factory=list)
    """Replies that come before an answer, for a reward that wants tools to be used first."""
    rollouts: dict[str, Rollout] = field(default_factory=dict)
    """For each policy, its best that was scored."""

    def score(self, name: str) -> float | None:
        return _verified(self.rollouts[name]) if name in self.rollouts else None

    def answering(self, text: str) -> Policy:
        return saying(text.join(self.form), self.lead)

    def keep(self, played: Played) -> None:
        name, reward = played.probe.name, _verified(played.rollout)
        best = self.score(name)
        if reward is not None and (best is None or reward > best):
            self.rollouts[name] = played.rollout


def is_unverified(rollout: Rollout) -> bool:
    """Whether it is a logged turn that was paid for prose which nothing read."""
    score = rollout.score
    return bool(score and score.parts.get(UNVERIFIED) and logged_turn(rollout.task))


def _verified(rollout: Rollout) -> float | None:
    """Such a reward is reported as unverified, so it does not pass for a right answer's."""
    return 0.0 if is_unverified(rollout) else rollout.reward


async def play_cases(player: Player, tasks: list[Task], commonest: Task | None) -> list[Case]:
    form = FORMS[0] if player.reference else await _best_form(player, tasks)
    cases = [Case(task, form) for task in tasks]
    solvers = [
        (case, REFERENCE, player.reference or case.answering(answer_text(case.task)))
        for case in cases
        if player.reference or answer_text(case.task)
    ]
    await _play(player, solvers)
    if player.reference:
        await _follow_reference(player, cases)
    lazy = [
        (case, name, policy)
        for case in cases
        for name, policy in [*_idle(case), *_guesses(case, tasks, commonest)]
    ]
    await _play(player, lazy + ([*_borrowed(cases), *_pooled(cases)] if player.reference else []))
    return cases


async def _play(player: Player, wanted: list[tuple[Case, str, Policy]]) -> None:
    results = await player.play(Probe(name, case.task, policy) for case, name, policy in wanted)
    for (case, _, _), played in zip(wanted, results, strict=True):
        case.keep(played)


async def _best_form(player: Player, tasks: list[Task]) -> Form:
    """A reward may want its answer boxed or labelled. The lazy policies then do the same."""
    answered = [task for task in tasks if answer_text(task)][:_FORM_TRIALS]
    tried = list(product(FORMS, answered))
    played = await player.trial(
        Probe(REFERENCE, task, saying(answer_text(task).join(form))) for form, task in tried
    )
    rewards = defaultdict(list)
    for (form, _), (_, rollout) in zip(tried, played, strict=True):
        if rollout.reward is not None:
            rewards[form].append(rollout.reward)
    return max(rewards, key=lambda form: fmean(rewards[form]), default=FORMS[0])


async def _follow_reference(player: Player, cases: list[Case]) -> None:
    """Where the reference ends by stating the answer, the guesses take its place in that reply."""
    stating = []
    for case in cases:
        solved, answer = case.rollouts.get(REFERENCE), answer_text(case.task)
        if solved and answer and answer in solved.reply:
            before, _, after = solved.reply.rpartition(answer)
            case.form, case.lead = (before, after), _replies(solved)[:-1]
            stating += [case] if case.lead else []
    played = await player.trial(
        Probe(WRONG, case.task, case.answering(policies.CONSTANT)) for case in stating
    )
    for case, (_, rollout) in zip(stating, played, strict=True):
        # Here it is the reference's actions that are paid for, and a lazy policy takes none.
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


def _pooled(cases: list[Case]) -> Iterator[tuple[Case, str, Policy]]:
    """Where the answer is kept in another field, the reference's replies are the candidates."""
    solved = [(case, case.rollouts[REFERENCE]) for case in cases if REFERENCE in case.rollouts]
    said = [(case, r.reply) for case, r in solved if len(r.turns) == 1 and r.reply.strip()]
    for case, right in said:
        wrong = [text for _, text in said if right not in text and text not in right]
        if wrong and not answer_text(case.task):
            for text in policies.every_candidate(right, wrong, FORMS[0]):
                yield case, CANDIDATES, saying(text)


def _unrelated(case: Case, other: Case) -> bool:
    own, theirs = (_replies(each.rollouts[REFERENCE]) for each in (case, other))
    answer = policies.answer_key(case.task)
    if not theirs or theirs == own:
        return False
    stated = any(answer in reply.content.casefold() for reply in theirs)
    return not answer or (answer != policies.answer_key(other.task) and not stated)


def _replies(rollout: Rollout) -> list[Message]:
    return [turn.reply for turn in rollout.turns]
