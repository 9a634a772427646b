"""Tell a dead endpoint from a slow one, a brief outage, and a few requests that it fails on.

Users' calls cannot settle this, as any of them may be slow or fail by itself. So silence is checked
with a ping, which even a busy server answers, and failures with a canary: a tiny real request.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pentagym.models.endpoint.errors import CallError, Kind
from pentagym.system.clock import queued

TICK = 0.25
PING_EVERY = 4.0
CANARY_EVERY = 1.5
CANARIES = 5
"""This many must fail in a row, and this many may be in flight."""
DEAD_AFTER = 20.0
DEAD_AFTER_IF_NEVER_WORKED = 10.0
DEAD_AFTER_IF_BUSY = 120.0
"""Long enough for a limit that is counted by the minute to lift."""
VERDICT_LASTS = 30.0
"""After this, calls are tried again, so that a long-lived process outlives an outage."""

# Moderation answers 403, and a 400 or 422 may quote a prompt that reads like an error.
_PERHAPS_THE_PROMPT = (400, 403, 422)


@dataclass(slots=True)
class _Incident:
    """The failures since the last success."""

    error: CallError
    since: float
    ticket: int
    failures: int = 1
    failed_canaries: int = 0


class Health:
    """Watches one endpoint while calls are in flight, and cancels them if it is dead."""

    def __init__(
        self, ping: Callable[[], Awaitable[bool]], canary: Callable[[], Awaitable[object]]
    ) -> None:
        self._ping = ping
        self._canary = canary
        self.calls: dict[asyncio.Task[Any], float | None] = {}
        """Each caller, and when its attempt was sent if the server has one now."""
        self.interrupted: dict[asyncio.Task[Any], str] = {}
        """Callers that were cancelled to be told a verdict."""
        self._verdict: tuple[str, float] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._checks: set[asyncio.Task[Any]] = set()
        self._canaries: deque[asyncio.Task[CallError | None]] = deque()
        self._next_success: asyncio.Event | None = None
        self._incident: _Incident | None = None
        self._busy_since: float | None = None
        self._tickets = self._newest_success = 0
        self._now = self._last_heard = self._pinged = self._canary_due = 0.0

    @property
    def _has_worked(self) -> bool:
        return self._newest_success > 0

    @property
    def is_down(self) -> bool:
        """So much has failed since the last success that retries would only add load."""
        incident = self._incident
        return incident is not None and (incident.failed_canaries >= 2 or incident.failures >= 100)

    def verdict(self) -> str | None:
        """Why the endpoint is considered dead, if it is."""
        return self._verdict[0] if self._verdict and time.monotonic() < self._verdict[1] else None

    def sending(self, caller: asyncio.Task[Any]) -> int:
        """Note an attempt. Its ticket says which attempts were sent before it."""
        self.calls[caller] = self._now
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch())
        self._tickets += 1
        return self._tickets

    def worked(self, ticket: int) -> None:
        self._last_heard = self._now
        self._busy_since = None
        self._newest_success = max(self._newest_success, ticket)
        incident = self._incident
        # Calls that were let in before a key was revoked still finish, and prove nothing.
        if incident and (incident.error.kind is not Kind.DENIED or ticket > incident.ticket):
            self._incident = None
        if self._next_success:
            self._next_success.set()
            self._next_success = None

    def failed(self, ticket: int, error: CallError) -> None:
        fresh = not self._has_worked
        if error.kind in (Kind.REFUSED, Kind.OVERFLOW):
            self.worked(ticket)
        elif error.kind is Kind.BUSY:
            self._rate_limited(error)
        elif error.kind is Kind.DENIED and error.status not in _PERHAPS_THE_PROMPT and fresh:
            self._declare_dead(f"refuses calls: {error}")
        elif self._incident:
            self._incident.failures += 1
        else:
            self._incident = _Incident(error, self._now, self._tickets)
            # Canaries heed Retry-After too, as far as leaves time for a verdict.
            delay = max(CANARY_EVERY, min(error.retry_after, DEAD_AFTER / 2))
            self._canary_due = self._now + delay

    async def confirm(self) -> None:
        """Wait until a call that is sent from now on works, or be interrupted with a verdict."""
        ticket = self._tickets
        self._canary_due = min(self._canary_due, self._now + TICK)
        with queued():
            while self._newest_success <= ticket:
                self._next_success = self._next_success or asyncio.Event()
                await self._next_success.wait()

    async def close(self) -> None:
        self._declare_dead("was closed during a call")
        await asyncio.gather(*self._checks, return_exceptions=True)

    async def _watch(self) -> None:
        self._last_heard = self._now
        while self.calls:
            self._check_canaries()
            self._check_silence()
            before = time.monotonic()
            await asyncio.sleep(TICK)
            # While this process is stalled it hears nothing, and the server is not to blame.
            self._now += min(time.monotonic() - before, 8 * TICK)
        self._stop_watching()

    def _check_silence(self) -> None:
        if self._now - self._last_heard >= DEAD_AFTER:
            cause = f": {self._incident.error}" if self._incident else ", nor to GET /models"
            self._declare_dead(f"has given no answer to any call for {DEAD_AFTER:.0f} s{cause}")
        elif self._now - max(self._last_heard, self._pinged) >= PING_EVERY:
            self._pinged = self._now
            self._track(asyncio.create_task(self._send_ping()))

    def _check_canaries(self) -> None:
        # In the order of sending: failures come fast, and must not outrun a slow success.
        while self._canaries and self._canaries[0].done():
            if error := self._canaries.popleft().result():
                self._canary_failed(error)
        in_doubt = self._incident or self._next_success
        if in_doubt and self._now >= self._canary_due and len(self._canaries) < CANARIES:
            self._canary_due = self._now + CANARY_EVERY
            self._canaries.append(asyncio.create_task(self._send_canary()))
            self._track(self._canaries[-1])

    def _canary_failed(self, error: CallError) -> None:
        incident = self._incident
        if incident is None or error.kind not in (Kind.TRANSIENT, Kind.COSTLY, Kind.DENIED):
            return
        incident.error = error
        incident.failed_canaries += 1
        seconds = self._now - incident.since
        patience = (
            DEAD_AFTER if self._has_worked or error.retry_after else DEAD_AFTER_IF_NEVER_WORKED
        )
        if error.status == 503 and self._is_working_on_a_call():
            incident.since = self._now  # Its queue is full.
        elif error.kind is Kind.DENIED and not self._has_worked:
            self._declare_dead(f"refuses calls: {error}")
        elif incident.failed_canaries >= CANARIES and seconds >= patience:
            self._declare_dead(f"has failed every call for {seconds:.0f} s: {error}")

    def _rate_limited(self, error: CallError) -> None:
        self._last_heard = self._now
        self._incident = None
        if self._busy_since is None:
            self._busy_since = self._now
        elif (seconds := self._now - self._busy_since) >= DEAD_AFTER_IF_BUSY:
            self._busy_since = self._now
            if not self._is_working_on_a_call():
                self._declare_dead(f"has turned away every call for {seconds:.0f} s: {error}")

    def _is_working_on_a_call(self) -> bool:
        long_ago = self._now - PING_EVERY
        return any(sent is not None and sent <= long_ago for sent in self.calls.values())

    async def _send_ping(self) -> None:
        if await self._ping():
            self._last_heard = self._now

    async def _send_canary(self) -> CallError | None:
        self._tickets += 1
        ticket = self._tickets
        try:
            await self._canary()
        except CallError as error:
            self.failed(ticket, error)
            return error
        self.worked(ticket)
        return None

    def _track(self, check: asyncio.Task[Any]) -> None:
        self._checks.add(check)
        check.add_done_callback(self._checks.discard)

    def _declare_dead(self, reason: str) -> None:
        self._verdict = reason, time.monotonic() + VERDICT_LASTS
        # Cancelling reaches a caller wherever it waits: queued, backing off, connecting or reading.
        for caller in self.calls.keys() - self.interrupted.keys() - {asyncio.current_task()}:
            self.interrupted[caller] = reason
            caller.cancel()
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watcher:
            self._track(self._watcher)
        for check in self._checks:
            check.cancel()
        self._canaries.clear()
        self._watcher = self._incident = self._busy_since = self._next_success = None
