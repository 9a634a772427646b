"""One side of a comparison, and the little that is kept of each of its tasks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

from pentagym.analysis.digests import short_digest, user_texts, words_digest
from pentagym.core.rollout import Rollout, Score, Turn
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.rollout.logged_turns import logged_reply, logged_turn
from pentagym.rollout.prices import Prices, Pricing
from pentagym.tasks.fingerprint import task_bytes

LOGGED_AGENT = "logged agent"

T = TypeVar("T")


@dataclass(frozen=True)
class Arm:
    rollouts: Iterable[Rollout]
    """Read more than once, so not an iterator."""
    prices: Prices | None = None
    logged: bool = False
    """They come from logs, so they may cover only some tasks, and know just how each opened."""
    model: str | None = None
    folder: str | None = None


@dataclass(frozen=True)
class Reread(Generic[T]):
    """Items that stay on disk, and are read afresh by each iteration."""

    read: Callable[[], Iterator[T]]

    def __iter__(self) -> Iterator[T]:
        return self.read()


def logged_agent(tasks: Iterable[Task]) -> Arm:
    """The logged agent on its own turns: it agrees with them all, and has their tokens and cost."""

    def read() -> Iterator[Rollout]:
        seen = set()
        for task in tasks:
            if task.id not in seen and (logged := logged_turn(task)):
                seen.add(task.id)
                turn = Turn(None, tuple(task.messages), logged_reply(task), usage=logged.usage)
                parts = dict.fromkeys(["tool_name", "arguments"] if logged.tools else ["text"], 1.0)
                yield Rollout(task, turns=[turn], score=Score(1.0, parts), cost=logged.cost)

    return Arm(Reread(read), logged=True)


class Scored(NamedTuple):
    reward: float
    parts: dict[str, float]
    cost: float | None
    in_context: bool
    cut_off: bool
    tools: frozenset[str]


@dataclass(slots=True)
class Outcome:
    """How one arm did on one task."""

    group: str
    logged_tools: list[str] | None
    """None unless the task is a logged turn."""
    content: bytes
    openings: set[bytes] = field(default_factory=set)
    scored: list[Scored] = field(default_factory=list)
    failed: int = 0
    unscored: int = 0

    @property
    def mean(self) -> float:
        return fmean(each.reward for each in self.scored)


Outcomes = dict[str, Outcome]
"""By task id."""


def read_outcomes(arm: Arm) -> Outcomes:
    if isinstance(arm.rollouts, Iterator):
        raise TypeError("An arm's rollouts are read more than once, so cannot be an iterator.")
    outcomes: Outcomes = {}
    for rollout in arm.rollouts:
        task = rollout.task
        if task.id not in outcomes:
            outcomes[task.id] = outcome_of(task)
        outcome = outcomes[task.id]
        outcome.openings.add(_opening(task))
        if rollout.score is not None:
            outcome.scored.append(_scored(rollout, rollout.score, arm.prices))
        elif rollout.status.failed:
            outcome.failed += 1
        else:
            outcome.unscored += 1
    return outcomes


def outcome_of(task: Task) -> Outcome:
    """With no attempts yet."""
    turn, content = logged_turn(task), short_digest(task_bytes(task))
    return Outcome(turn.group if turn else task.id, turn and turn.tools, content, {_opening(task)})


def _scored(rollout: Rollout, score: Score, prices: Prices | None) -> Scored:
    tools = frozenset(call.name for call in rollout.tool_calls)
    fits = rollout.status is not Status.OUT_OF_CONTEXT
    cut_off = rollout.status is Status.OUT_OF_TOKENS
    cost = _cost(rollout, prices or Prices())
    return Scored(score.value, score.parts, cost, fits, cut_off, tools)


def _cost(rollout: Rollout, prices: Prices) -> float | None:
    cost = Pricing(prices).of_tokens(rollout)
    return cost.amount if cost else None


def _opening(task: Task) -> bytes:
    """Logs hold the system prompt as part of the task, where a live run's harness adds it."""
    return words_digest(user_texts(task.messages))
