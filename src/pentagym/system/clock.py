"""Time limits that leave out time spent in a queue."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

_TICKS_A_SECOND = 50
# A call is slow once it has taken this share of a time limit, or this long.
_SLOW_SHARE, _SLOW_SECONDS = 0.1, 60.0

_Tick = tuple[asyncio.AbstractEventLoop, int]

_limits: ContextVar[tuple["TimeLimit", ...]] = ContextVar("limits", default=())
# A rollout sets about eight limits, and a timer for each would take a tenth of its time. So those
# that end in the same tick share one.
_timers: dict[_Tick, tuple[asyncio.TimerHandle, set["TimeLimit"]]] = {}
_lengths: dict[float, int] = {}
"""How many limits of each length have been entered."""
_suspended = 0.0
"""For how long the process has been suspended. The clock of every limit leaves that out."""

on_shortest_limit: Callable[[float], None] | None = None
"""Is told the length of the shortest limit that has been entered, or 0, when that may change."""


class TimeLimit:
    """Like `asyncio.timeout`, up to a tick late, but its clock stands still inside `queued()`."""

    __slots__ = (
        "_cancels",
        "_deadline",
        "_expired",
        "_left",
        "_reset",
        "_seconds",
        "_slow_seconds",
        "_stalled",
        "_task",
        "_tick",
        "_waiters",
    )

    def __init__(self, seconds: float) -> None:
        self._left = self._seconds = seconds
        self._slow_seconds = 0.0
        self._stalled = False
        self._waiters = 0
        self._expired = False
        self._tick: _Tick | None = None
        self._task: asyncio.Task[Any] | None = None

    async def __aenter__(self) -> Self:
        self._task = task = asyncio.current_task()
        assert task is not None
        self._cancels = task.cancelling()
        self._reset = _limits.set((*_limits.get(), self))
        self._start(task.get_loop())
        _count(self._seconds, 1)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        task, self._task = self._task, None
        self._stop()
        _count(self._seconds, -1)
        _limits.reset(self._reset)
        # If the task was also cancelled from outside, that cancellation must propagate.
        only_ours = self._expired and task is not None and task.uncancel() <= self._cancels
        if only_ours and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def expired(self) -> bool:
        """Tells this limit's TimeoutError from one that the timed code raised itself."""
        return self._expired

    def stalled(self) -> bool:
        """Whether it ran out during a slow call to a model, or such calls took over half of it."""
        return self._stalled or self._slow_seconds > self._seconds / 2

    def remaining(self) -> float:
        if self._tick is not None:
            return self._deadline + _suspended - self._tick[0].time()
        return 0.0 if self._expired else self._left

    def note_call(self, seconds: float) -> None:
        if seconds >= min(_SLOW_SHARE * self._seconds, _SLOW_SECONDS):
            self._slow_seconds += seconds
            self._stalled |= self._expired

    def pause(self) -> None:
        self._waiters += 1
        if self._tick is not None:
            self._left = self.remaining()
            self._stop()

    def resume(self) -> None:
        self._waiters -= 1
        if not self._waiters and self._task is not None and not self._expired:
            self._start(self._task.get_loop())

    def expire(self) -> None:
        assert self._task is not None
        if (left := self.remaining()) > 1 / _TICKS_A_SECOND:  # the process was suspended
            self._left = left
            self._start(self._task.get_loop())
            return
        self._tick, self._expired = None, True
        self._task.cancel()

    def expire_in_place(self) -> None:
        """For code that never awaits. The caller raises the CancelledError."""
        self._expired = True

    def extend(self, seconds: float) -> None:
        if self._tick is not None:
            self.pause()
            self._left += seconds
            self.resume()

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        due = loop.time() + self._left
        self._deadline = due - _suspended
        self._tick = tick = (loop, math.ceil(due * _TICKS_A_SECOND))
        if tick not in _timers:
            _timers[tick] = loop.call_at(tick[1] / _TICKS_A_SECOND, _expire_all, tick), set()
        _timers[tick][1].add(self)

    def _stop(self) -> None:
        tick, self._tick = self._tick, None
        if tick is not None:
            timer, limits = _timers[tick]
            limits.remove(self)
            if not limits:
                timer.cancel()
                del _timers[tick]


def _expire_all(tick: _Tick) -> None:
    for limit in _timers.pop(tick)[1]:
        limit.expire()


def _count(length: float, change: int) -> None:
    before = _lengths.pop(length, 0)
    if now := before + change:
        _lengths[length] = now
    if not (before and now) and on_shortest_limit is not None:
        on_shortest_limit(min(_lengths, default=0.0))


def note_suspension(seconds: float) -> None:
    global _suspended
    _suspended += seconds


def is_timed() -> bool:
    return bool(_limits.get())


def expire_overdue(frozen: float) -> bool:
    """Expire the caller's limits that have run out while it kept the loop `frozen`, if any have.

    Other tasks could not run meanwhile, so they get that time back.
    """
    own = _limits.get()
    overdue = [limit for limit in own if limit.remaining() <= 0]
    for limit in overdue:
        limit.expire_in_place()
    if overdue:
        loop = asyncio.get_running_loop()
        ticks = [limits for tick, (_, limits) in list(_timers.items()) if tick[0] is loop]
        for limit in set().union(*ticks).difference(own):
            limit.extend(frozen)
    return bool(overdue)


@contextmanager
def queued() -> Iterator[None]:
    """Mark a wait for capacity, which counts against none of the caller's time limits."""
    limits = _limits.get()
    for limit in limits:
        limit.pause()
    try:
        yield
    finally:
        for limit in limits:
            limit.resume()


class calling_model:
    """Mark a wait for a model, so that the caller's time limits can tell if it `stalled` them."""

    __slots__ = ("_before",)  # a class, as a generator would cost twice as much for each call

    def __enter__(self) -> None:
        self._before = [(limit, limit.remaining()) for limit in _limits.get()]

    def __exit__(self, *error: object) -> None:
        for limit, remaining in self._before:
            limit.note_call(remaining - limit.remaining())


@asynccontextmanager
async def holding(lock: asyncio.Semaphore | asyncio.Lock) -> AsyncIterator[None]:
    """Hold a lock or semaphore. The wait for it is `queued`."""
    with queued():
        await lock.acquire()
    try:
        yield
    finally:
        lock.release()
