"""How many calls may be in flight: fewer while a server says 429, and more again afterwards."""

import asyncio
import sys
import time
from collections import deque
from contextlib import suppress

from pentagym.system.clock import queued

# Sustained means this many 429s among the last WINDOW replies, or STREAK of them for one call.
# At a random 2%, either happens less than once in 100,000 calls.
WINDOW, CROWDED, STREAK = 32, 8, 3
GROW_EVERY = 1.0


class Throttle:
    def __init__(self, ceiling: int) -> None:
        self.limit = ceiling
        self.cuts = 0
        self._ceiling = ceiling
        self._active = 0
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._recent: deque[bool] = deque(maxlen=WINDOW)
        self._changed = 0.0

    async def __aenter__(self) -> None:
        self._active += 1
        if self._active > self.limit:
            try:
                await self._yield_slot(first=False)
            except BaseException:
                self._release()
                raise

    async def __aexit__(self, *error: object) -> None:
        self._release()

    async def requeue(self) -> None:
        """Before a retry: if the limit has fallen, wait for a slot, ahead of new calls."""
        if self._active > self.limit:
            await self._yield_slot(first=True)

    def accepted(self) -> None:
        self._recent.append(False)
        if self.limit < self._ceiling and time.monotonic() - self._changed >= GROW_EVERY:
            self._set_limit(min(self._ceiling, self.limit + max(1, self.limit // 4)))

    def rejected(self, cuts: int, streak: int) -> None:
        """Note a call's `streak`th 429, for an attempt sent when `self.cuts` was `cuts`."""
        if cuts != self.cuts:
            return  # It says nothing about the present limit.
        self._recent.append(True)
        if streak >= STREAK or sum(self._recent) >= CROWDED:
            self.cuts += 1
            self._recent.clear()
            self._set_limit(max(1, min(self.limit, self._active) // 2))

    async def _yield_slot(self, *, first: bool) -> None:
        """Give up a slot and wait for another. The caller holds one again however this ends."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.insert(0 if first else len(self._waiters), waiter)
        self._release()
        try:
            with queued():
                await waiter
        finally:
            if waiter.cancelled():
                self._active += 1

    def _release(self) -> None:
        self._active -= 1
        self._admit()

    def _set_limit(self, limit: int) -> None:
        self.limit = limit
        self._changed = time.monotonic()
        self._admit()

    def _admit(self) -> None:
        while self._waiters and self._active < self.limit:
            waiter = self._waiters.popleft()
            if not waiter.done():
                self._active += 1
                waiter.set_result(None)


def socket_allowance() -> int:
    """How many sockets a client may hold, after raising the open-file limit as far as is useful."""
    if sys.platform == "win32":
        return 16_384
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return 65_536
    # macOS reports no hard limit, yet may refuse more than 10,240.
    for wanted in (65_536, 10_240):
        target = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if target > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
                soft = target
    # The rest is for the run folder, tools, sandboxes and health checks.
    return max(1, soft - max(32, soft // 4))
