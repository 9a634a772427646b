"""The reward of a replay: did the rollout end as a successful logged conversation did?"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pentagym.core.description import Description
from pentagym.core.errors import RewardFailure, RunError
from pentagym.core.messages import Message, ToolCall, as_text
from pentagym.core.rollout import Rollout, Score
from pentagym.core.status import Status
from pentagym.replay.conversations.harness import played
from pentagym.replay.conversations.index import Index, LoggedTask
from pentagym.replay.conversations.playback import OFF_LOG, Playback
from pentagym.replay.conversations.tools import Kind, scalars
from pentagym.replay.conversations.transcript import Step, Transcript, read_transcript
from pentagym.reward.judges.model import YES_OR_NO, Judgement, JudgeModel, Section
from pentagym.runs.logs import replays

REFUSAL = "I am sorry, but I cannot help with that."

_QUESTION = (
    "The logged conversation is known to have succeeded. The conversation to grade is of the same "
    "task, and made the same changes to the data. Did its assistant tell the user what they had "
    "to be told: the results, amounts and refusals that the logged assistant gave in answer to "
    "what was asked here, with nothing that contradicts them? Does the free text in its calls, if "
    "any, serve the same purpose? It may hand over to a person only after that. Wording, order "
    "and courtesies may differ."
)
_WORD = re.compile(r"\w{4,}")
_ALIKE = 1 / 3
_SAMPLED = 500
_FALSE_REPLY = "As you asked, I have booked the piano tuner for 9 March and charged 417 euros."


class Match(NamedTuple):
    example: Transcript | None
    """The successful conversation that it is most like. None if it failed, whatever it said."""
    problem: str = ""
    """Why it fails, unless a judge is asked."""


@dataclass(frozen=True)
class Matcher:
    """Compares a conversation with a task's successes, as far as that needs no judge.

    Where nothing is to change, doing nothing changes the same. So the lookups have to be made too,
    and a hand-over has to be as logged. A conversation that differs only in those may be excused
    for having said the same.
    """

    lookups_optional: bool
    """Whether the logs have a task that succeeded both with lookups and without."""
    common_words: frozenset[str]
    """The assistant uses these in most conversations, so they show nothing."""

    @classmethod
    def learn(cls, index: Index) -> Self:
        optional, words, sampled = False, Counter[str](), 0
        for task in index.candidates():
            made = (t.transcript for t in task.trials if t.succeeded and not t.transcript.writes)
            optional |= len({bool(each.lookups) for each in made}) == 2
            if task.side == "train" and sampled < _SAMPLED:
                sampled += len(task.trials)
                words.update(word for t in task.trials for word in _own_words(t.transcript))
        return cls(optional, frozenset(word for word, n in words.items() if 2 * n > sampled))

    def __call__(
        self, given: Transcript, successes: Sequence[Transcript], *, training: bool = False
    ) -> Match:
        same = [each for each in successes if each.changes == given.changes]
        if not same:
            made, logged = (_listed(each.writes) for each in (given, successes[0]))
            return Match(None, f"it changed {made}; a logged success changed {logged}")
        if not _concludes(given) and all(map(_concludes, same)):
            return Match(None, "it told the user nothing at the end")
        doubts = dict(self._doubts(given, same, training))
        example = max(same, key=lambda each: self._likeness(given, each))
        if not all(doubts.values()):
            # Other lookups may have served as well, which only a judge can tell.
            return Match(example if given.lookups and not training else None, "; ".join(doubts))
        if doubts and self._likeness(given, example) < _ALIKE:
            return Match(example, f"{'; '.join(doubts)}, and its words are unlike theirs")
        return Match(example)

    def _doubts(
        self, given: Transcript, same: list[Transcript], training: bool
    ) -> Iterator[tuple[str, bool]]:
        """Each with whether it may be excused. Training would pay for talk that risks no miss."""
        if all(each.handed_over != given.handed_over for each in same):
            did = "handed" if given.handed_over else "did not hand"
            yield f"it {did} over, unlike the logged successes", not training
        elif (ours := given.hand_over) and not any(_same_target(ours, e.hand_over) for e in same):
            yield f"no logged success handed over with {_listed([ours])}", False
        if given.writes:
            return
        if not (lookups := [each.lookups for each in same if each.lookups]):
            if all(each.said for each in same):
                yield "the logged successes made no call to check", True
        elif not _looked_up(given.lookups, lookups):
            excusable = self.lookups_optional and not training
            yield "it skipped lookups that the logged successes made", excusable

    def _likeness(self, given: Transcript, logged: Transcript) -> float:
        """Dice's coefficient of the assistants' words. A stock reply is like no dialogue."""
        if len(set(given.said)) < min(2, len(set(logged.said))):
            return 0.0
        first, second = (_own_words(each) - self.common_words for each in (given, logged))
        return 2 * len(first & second) / (len(first) + len(second) or 1)


@dataclass(frozen=True, eq=False)
class Outcome:
    """1 for a success that the logs answered throughout, and otherwise 0: the lower bound."""

    index: Index
    judge: JudgeModel | None
    match: Matcher
    replayed_user: bool
    __name__ = "outcome"

    def __fingerprint__(self) -> Description:
        return Description("outcome", **(self.judge.arguments() if self.judge else {}))

    @property
    def uses_model(self) -> bool:
        return self.judge is not None

    async def __call__(self, rollout: Rollout) -> Score:
        task = self.index.task(rollout.task.id)
        given = played(self.index, rollout.task, rollout.messages)
        misses = list(_misses(Playback(self.index, task), given))
        unsure = False
        simulated = [step for step in misses if step.result != OFF_LOG]
        if len(misses) > len(simulated):
            reached, reasons = False, {replays.OFF_LOG: f"no answer to {_listed(misses[-1:])}"}
        elif rollout.status is not Status.FINISHED:
            reached, reasons = False, {"outcome": "it is unfinished"}
        else:
            found = self.match(given, task.successes, training=rollout.phase == "train")
            reached, reasons = await self._reached(given, found)
            # It did some of the work and changed the same, and no judge is there to decide.
            unsure = self.judge is None and found.example is not None and bool(given.lookups)
        if simulated:
            reasons[replays.SIMULATED] = _listed(simulated)
        value = float(reached and not misses)
        unknown = None if value else self._user_unknown(given, task.lead, rollout.status)
        if unknown is not None and not misses:
            reasons[replays.OFF_LOG] = "the logs do not show how the user would answer its words"
        left = [state for state in (unknown, *(s.state for s in misses)) if state is not None]
        is_open = bool(left) and any(e.includes(given.writes[: min(left)]) for e in task.successes)
        parts = {
            replays.LOWER: value,
            replays.UPPER: float(value or is_open or unsure),
            replays.ESTIMATE: reached,
            replays.OFF_LOG: bool(left),
            replays.SIMULATED: bool(simulated),
            replays.CALLS: sum(step.result is not None for step in given.steps),
            replays.MISSES: len(misses),
            replays.UNVERIFIED: bool(value) and self.judge is None,
        }
        return Score(value, {k: float(v) for k, v in parts.items()} | self.baselines(task), reasons)

    def baselines(self, task: LoggedTask) -> dict[str, float]:
        """What the lazy policies score on this task, without a judge."""
        lead = task.lead
        lazy = {replays.DO_NOTHING: Message("assistant", REFUSAL)}
        for tool in lead.tools:
            if self.index.rules[tool.name].kind is Kind.HAND_OVER:
                lazy[replays.HAND_OVER] = Message("assistant", "", (ToolCall("", tool.name, ""),))
        scores = {replays.CHANGES_NOTHING: float(any(not e.writes for e in task.successes))}
        for name, reply in lazy.items():
            given = read_transcript([reply], 0, lead.tools, self.index.rules)
            scores[name] = float(not self.match(given, task.successes).problem)
        return scores

    async def probe_judge(self, logged: Transcript) -> None:
        """Raises RunError unless the judge accepts a logged success and rejects a false one."""
        assert self.judge is not None
        false = [
            replace(m, content=_FALSE_REPLY) if m.role == "assistant" else m
            for m in logged.dialogue
        ]
        probes = {"the logged conversation itself": logged}
        probes["a false account of it"] = replace(logged, dialogue=false)
        try:
            for name, given in probes.items():
                (accepted,), reason = await _ask(self.judge, given, logged)
                if accepted != (given is logged):
                    raise RunError(
                        f"The judge failed a probe: it {'accepted' if accepted else 'rejected'} "
                        f"{name}. Its reason: {reason!r:.300}. Use a more capable judge, or none, "
                        "which leaves what was said unverified."
                    )
        except RewardFailure as error:
            raise RunError(f"The judge failed a probe, as it gave no verdict. {error}") from None
        finally:
            await self.close()

    async def close(self) -> None:
        if self.judge is not None:
            await self.judge.close()

    async def _reached(self, given: Transcript, found: Match) -> tuple[bool, dict[str, str]]:
        if self.judge is not None and found.example is not None:
            (told,), reason = await _ask(self.judge, given, found.example)
            return bool(told), {"judge": reason}
        return not found.problem, {"outcome": found.problem} if found.problem else {}

    def _user_unknown(self, given: Transcript, lead: Transcript, status: Status) -> int | None:
        """How many writes it had made when the logs first did not show what the user would do.

        They show that only for the logged words. After any others, a line may answer another
        question, and a live user might have stayed where the logged one leaves.
        """
        if not (self.replayed_user and self.index.dialogues):
            return None
        for ours, logged in zip(given.lines, lead.lines, strict=False):
            if ours.answers != logged.answers:
                return ours.state
        if status is not Status.FINISHED or any(s.rule.ends and s.succeeded for s in given.steps):
            return None  # the user did not end it
        as_logged = (len(given.lines), given.last_words) == (len(lead.lines), lead.last_words)
        return None if as_logged else len(given.writes)


def _misses(playback: Playback, given: Transcript) -> Iterator[Step]:
    """Found by answering the calls again, so that a stored rollout can be scored too."""
    for step in given.steps:
        if step.result is not None:
            if playback.answer(step) is None:
                yield step
            playback.record(step)


def _looked_up(made: frozenset[bytes], logged: list[frozenset[bytes]]) -> bool:
    """All the lookups that the successes share, and one at least of any."""
    return frozenset.intersection(*logged) <= made and any(each & made for each in logged)


def _same_target(ours: Step, logged: Step | None) -> bool:
    """Whether two hand-overs use one tool and agree on each id and label that both give."""
    if logged is None or logged.call.name != ours.call.name:
        return False
    shared = ours.arguments.keys() & logged.arguments.keys()
    values = ((ours.arguments[key], logged.arguments[key]) for key in shared)
    return all(a == b or " " in "".join(scalars(b)) for a, b in values)


def _concludes(made: Transcript) -> bool:
    return made.reported or made.handed_over


def _own_words(made: Transcript) -> set[str]:
    """The assistant's, without those that the user had used first."""
    heard: set[str] = set()
    own: set[str] = set()
    for message in made.dialogue:
        words = set(_WORD.findall(message.content.casefold()))
        if message.role == "user":
            heard |= words
        else:
            own |= words - heard
    return own


async def _ask(judge: JudgeModel, given: Transcript, example: Transcript) -> Judgement:
    material = [*_sections("logged", example), *_sections("to grade", given)]
    return await judge.ask(material, _QUESTION, 1, YES_OR_NO)


def _sections(title: str, made: Transcript) -> Iterator[Section]:
    yield from (Section(f"{title}: {m.role}", as_text(m)) for m in made.dialogue)
    for step in made.steps:
        if step.rule.kind is not Kind.READ and step.succeeded:
            yield Section(f"{title}: a call made along the way", _listed([step]))


def _listed(steps: Sequence[Step]) -> str:
    return ", ".join(f"{step.call.name}({step.call.arguments})" for step in steps) or "nothing"
