"""Let a reward look at all of a task's samples at once.

Such a reward has `needs_group = True`, so that the samples run side by side, and calls
`score_together`. It can then stand alone or be one part of a rubric.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import ContextVar
from typing import Any

from pentagym.core.errors import first_error
from pentagym.core.rollout import Rollout, Score
from pentagym.system.clock import holding, queued

Scorer = Callable[[list[Rollout]], Awaitable[Sequence[Score]]]

_group: ContextVar["_Group | None"] = ContextVar("group", default=None)


def needs_group(reward: object) -> bool:
    return bool(getattr(reward, "needs_group", False))


async def score_together(scorer: Scorer, rollout: Rollout) -> Score:
    """Wait for the samples that have not failed, call `scorer` once, and take this one's score."""
    group = _group.get()
    return (await scorer([rollout]))[0] if group is None else await group.join(scorer, rollout)


async def run_group(
    rollouts: list[Rollout], run: Callable[[Rollout], Coroutine[Any, Any, object]]
) -> None:
    """Run the rollouts that are not settled. Those with an earlier score are only compared with."""
    fresh = [rollout for rollout in rollouts if not rollout.settled]
    group = _Group(len(fresh), [rollout for rollout in rollouts if rollout.score is not None])

    async def member(rollout: Rollout) -> None:
        _group.set(group)
        try:
            await run(rollout)
        finally:
            group.leave()

    with first_error():
        async with asyncio.TaskGroup() as members:
            for rollout in fresh:
                members.create_task(member(rollout))


class _Group:
    def __init__(self, running: int, kept: list[Rollout]) -> None:
        self._running = running
        self._kept = kept
        self._waiting: list[tuple[Scorer, Rollout, asyncio.Future[_Round]]] = []

    async def join(self, scorer: Scorer, rollout: Rollout) -> Score:
        ready: asyncio.Future[_Round] = asyncio.get_running_loop().create_future()
        self._waiting.append((scorer, rollout, ready))
        self._start_if_complete()
        with queued():
            round_ = await ready
        return await round_.score_of(rollout)

    def leave(self) -> None:
        self._running -= 1
        self._start_if_complete()

    def _start_if_complete(self) -> None:
        self._waiting = [entry for entry in self._waiting if not entry[2].done()]
        if not self._waiting or len(self._waiting) < self._running:
            return
        waiting, self._waiting = self._waiting, []
        for scorer in dict.fromkeys(entry[0] for entry in waiting):
            joined = [entry for entry in waiting if entry[0] == scorer]
            rollouts = sorted([entry[1] for entry in joined] + self._kept, key=lambda r: r.sample)
            round_ = _Round(scorer, rollouts)
            for entry in joined:
                entry[2].set_result(round_)


class _Round:
    """One call of a scorer. The first member to need it makes it, within its own time limit."""

    def __init__(self, scorer: Scorer, rollouts: list[Rollout]) -> None:
        self._scorer = scorer
        self._rollouts = rollouts
        self._lock = asyncio.Lock()
        self._outcome: Sequence[Score] | Exception | None = None

    async def score_of(self, rollout: Rollout) -> Score:
        async with holding(self._lock):
            try:
                if self._outcome is None:
                    self._outcome = await self._scorer(self._rollouts)
            except asyncio.CancelledError as error:
                self._outcome = TimeoutError("scoring the group ran out of time")
                self._outcome.__cause__ = error  # which shows whether a judge held it up
                raise
            except Exception as error:
                self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        pairs = zip(self._rollouts, self._outcome, strict=True)
        return {id(member): score for member, score in pairs}[id(rollout)]
