"""The three judge rewards: against criteria, against a reference, and within a group."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from random import Random

from pentagym.core import jsonio
from pentagym.core.description import Description
from pentagym.core.errors import InputError
from pentagym.core.media import Media
from pentagym.core.messages import join_texts
from pentagym.core.rollout import Rollout, Score
from pentagym.models.protocols import ChatModel
from pentagym.reward.answers.values import unusable
from pentagym.reward.group import score_together
from pentagym.reward.judges.model import (
    OUT_OF_TEN,
    YES_OR_NO,
    JudgeModel,
    Section,
    key_for,
    sections_of,
    transcript,
)
from pentagym.reward.reply import MAX_REPLY, own_text
from pentagym.reward.scoring import Reward

_MAX_TOKENS = 1024
_Transcript = tuple[Section, ...]


def judge_rubric(
    model: str | Path | ChatModel,
    criteria: str | Iterable[str] | Mapping[str, float],
    *,
    max_tokens: int = _MAX_TOKENS,
    temperature: float | None = 0.0,
) -> Reward:
    """The share of `criteria` that the judge finds met. A mapping gives each one a weight."""
    return _RubricJudge(JudgeModel(model, max_tokens, temperature), _weighted(criteria))


def judge_reference(
    model: str | Path | ChatModel, *, max_tokens: int = _MAX_TOKENS, temperature: float | None = 0.0
) -> Reward:
    """1 if the judge finds that the reply gives the answer in `task.answer`."""
    return _ReferenceJudge(JudgeModel(model, max_tokens, temperature))


def judge_group(
    model: str | Path | ChatModel,
    *,
    goal: str = "Do what the user asked, correctly and completely.",
    max_tokens: int = _MAX_TOKENS,
    temperature: float | None = 0.0,
) -> Reward:
    """From 0 to 1, by how well each of a task's samples meets `goal` next to the others."""
    if not isinstance(goal, str) or not goal.strip():
        raise InputError(f"The goal of judge_group must be some text, not {goal!r}.")
    return _GroupJudge(JudgeModel(model, max_tokens, temperature), goal)


@dataclass(frozen=True, eq=False)
class _Judge:
    judge: JudgeModel
    uses_model = True

    async def close(self) -> None:
        await self.judge.close()


@dataclass(frozen=True, eq=False)
class _RubricJudge(_Judge):
    criteria: dict[str, float]
    __name__ = "judge_rubric"

    def __fingerprint__(self) -> Description:
        return Description("judge_rubric", **self.judge.arguments(), criteria=self.criteria)

    async def __call__(self, rollout: Rollout) -> Score:
        if _did_nothing(rollout):
            return _nothing(dict.fromkeys(self.criteria, 0.0))
        listed = "\n".join(f"{n}. {text}" for n, text in enumerate(self.criteria, 1))
        question = f"Does the assistant's work meet each of these criteria?\n{listed}"
        judgement = await self.judge.ask(
            transcript(rollout), question, len(self.criteria), YES_OR_NO
        )
        parts = dict(zip(self.criteria, judgement.verdicts, strict=True))
        met = math.fsum(weight * parts[text] for text, weight in self.criteria.items())
        return Score(met / math.fsum(self.criteria.values()), parts, {"judge": judgement.reasons})


@dataclass(frozen=True, eq=False)
class _ReferenceJudge(_Judge):
    __name__ = "judge_reference"

    def __fingerprint__(self) -> Description:
        return Description("judge_reference", **self.judge.arguments())

    async def __call__(self, rollout: Rollout) -> Score:
        answer = rollout.task.answer
        reference = _as_reference(answer)
        if answer is None or not reference.strip():
            raise unusable(rollout.task, "a reference answer")
        if _said_nothing(rollout):
            return _nothing({})
        material = [
            *sections_of(rollout.task.messages),
            Section("reference answer", reference),
            Section("reply to grade", rollout.reply),
        ]
        question = (
            "Does the reply to grade give the same answer as the reference? The wording may "
            "differ. A reply that offers several answers, or contradicts itself, does not."
        )
        judgement = await self.judge.ask(material, question, 1, YES_OR_NO)
        return Score(judgement.verdicts[0], reasons={"judge": judgement.reasons})


@dataclass(frozen=True, eq=False)
class _GroupJudge(_Judge):
    goal: str
    needs_group = True
    __name__ = "judge_group"

    def __fingerprint__(self) -> Description:
        return Description("judge_group", **self.judge.arguments(), goal=self.goal)

    async def __call__(self, rollout: Rollout) -> Score:
        return await score_together(self._score_all, rollout)

    async def _score_all(self, rollouts: list[Rollout]) -> list[Score]:
        shown = [None if _did_nothing(rollout) else transcript(rollout) for rollout in rollouts]
        # Equal attempts are shown once, so that the judge's noise cannot set one above another.
        attempts = sorted({attempt for attempt in shown if attempt})
        Random(key_for(attempts)).shuffle(attempts)
        scores = await self._compare(attempts) if attempts else {}
        return [scores[attempt] if attempt else _nothing({}) for attempt in shown]

    async def _compare(self, attempts: list[_Transcript]) -> dict[_Transcript, Score]:
        question = (
            f"The assistant's goal: {self.goal}\nCompare the attempts, and score each one under "
            "its number. A better attempt gets a higher score. Their order means nothing."
        )
        judgement = await self.judge.ask(
            _side_by_side(attempts), question, len(attempts), OUT_OF_TEN
        )
        return {
            attempt: Score(value, reasons={"judge": f"Shown as attempt {n}. {judgement.reasons}"})
            for n, (attempt, value) in enumerate(zip(attempts, judgement.verdicts, strict=True), 1)
        }


def _as_reference(answer: object) -> str:
    if isinstance(answer, Media):
        return join_texts([answer], "")
    if isinstance(answer, dict) and _holds_media(answer):
        answer = [part for key, value in answer.items() for part in (f"{key}:", value)]
    if isinstance(answer, list | tuple) and _holds_media(answer):
        return join_texts([*map(_as_reference, answer)], "\n")
    return answer if isinstance(answer, str) else jsonio.dumps(answer).decode()


def _holds_media(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_media, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Media)


def _side_by_side(attempts: list[_Transcript]) -> list[Section]:
    """The opening that they share is shown once."""
    rows = zip(*(attempt[:-1] for attempt in attempts), strict=False)
    shared = len(list(takewhile(lambda row: len(set(row)) == 1, rows)))
    material = [Section(f"every attempt: {title}", text) for title, text in attempts[0][:shared]]
    for number, attempt in enumerate(attempts, 1):
        material += [
            Section(f"attempt {number}: {title}", text) for title, text in attempt[shared:]
        ]
    return material


def _weighted(criteria: str | Iterable[str] | Mapping[str, float]) -> dict[str, float]:
    listed = [criteria] if isinstance(criteria, str) else list(criteria)
    if not listed or not all(isinstance(text, str) and text.strip() for text in listed):
        raise InputError("judge_rubric needs one or more criteria, each some text.")
    weights = dict(criteria) if isinstance(criteria, Mapping) else dict.fromkeys(listed, 1.0)
    for text, weight in weights.items():
        if not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise InputError(f"The weight of {text!r} is {weight!r}, not a number above 0.")
    return weights


def _said_nothing(rollout: Rollout) -> bool:
    return len(rollout.reply) <= MAX_REPLY and not own_text(rollout)


def _did_nothing(rollout: Rollout) -> bool:
    """Silence meets any criterion of the form "does not ...", so the judge is not asked."""
    earlier = any(turn.reply.content.strip() for turn in rollout.turns[:-1])
    return _said_nothing(rollout) and not earlier and not rollout.tool_calls


def _nothing(parts: dict[str, float]) -> Score:
    return Score(0.0, parts, {"judge": "Not asked: the reply is empty or repeats the prompt."})
