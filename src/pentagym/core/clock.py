"""Time limits that leave out time spent in a queue."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Self

_limits: ContextVar[tuple["TimeLimit", ...]] = ContextVar("limits", default=())


class TimeLimit:
    """Like `asyncio.timeout`, but its clock stands still inside `queued()`."""

    __slots__ = ("_left", "_open", "_reset", "_timeout", "_waiters")

    def __init__(self, seconds: float) -> None:
        self._timeout = asyncio.timeout(seconds)
        self._left = seconds
        self._waiters = 0
        self._open = False

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._reset = _limits.set((*_limits.get(), self))
        self._open = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        _limits.reset(self._reset)
        await self._timeout.__aexit__(kind, error, traceback)

    def expired(self) -> bool:
        """Tells this limit's TimeoutError from one that the timed code raised itself."""
        return self._timeout.expired()

    def _pause(self) -> None:
        self._waiters += 1
        deadline = self._timeout.when()
        if deadline is not None and self._open and not self.expired():
            self._left = deadline - asyncio.get_running_loop().time()
            self._timeout.reschedule(None)

    def _resume(self) -> None:
        self._waiters -= 1
        if not self._waiters and self._open and not self.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._left)


@contextmanager
def queued() -> Iterator[None]:
    """Mark a wait for capacity, which counts against none of the caller's time limits."""
    limits = _limits.get()
    for limit in limits:
        limit._pause()
    try:
        yield
    finally:
        for limit in limits:
            limit._resume()
