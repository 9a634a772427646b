"""POST JSON. Retry transient errors with back-off; raise on permanent ones."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pentagym.core.errors import ModelFailure, RunError
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.errors import CallError, Kind
from pentagym.models.endpoint.health import Health
from pentagym.models.endpoint.retry import retry
from pentagym.models.endpoint.throttle import Throttle, socket_allowance
from pentagym.system.clock import queued

T = TypeVar("T")

ATTEMPTS = {Kind.TRANSIENT: 10, Kind.COSTLY: 3, Kind.BUSY: 30}
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 3.0
MAX_BUSY_BACKOFF = 15.0

# Its own generator, so that retries do not disturb a program that seeded the global one.
_jitter = random.Random()


class Refusal(ModelFailure):
    """The server works, and will not take this request as it is."""

    def __init__(self, message: str, overflow: bool = False) -> None:
        super().__init__(message)
        self.overflow = overflow


class Transport(Generic[T]):
    """Calls to one route, from the event loop in which it was made.

    `read` turns a reply's JSON into a result, or raises ValueError to have the call tried again.
    `canary` writes a cheap request that a working server answers.
    """

    def __init__(
        self,
        address: Address,
        path: str,
        read: Callable[[Any], T],
        canary: Callable[[], bytes],
        timeout: float,
    ) -> None:
        from pentagym.models.endpoint.connection import Connection

        self._name = f"The endpoint {address.base_url}"
        self._read = read
        self.connection = connection = Connection(address, path, timeout)
        self._health = Health(connection.ping, lambda: connection.post(canary(), read))
        self._throttle = Throttle(socket_allowance())

    async def post(self, body: bytes) -> T:
        """Raises ModelFailure if this call failed, and RunError if the endpoint is unusable."""
        health, caller = self._health, asyncio.current_task()
        assert caller is not None
        self._check_alive()
        cancelling = caller.cancelling()
        health.calls[caller] = None
        try:
            async with self._throttle:
                return await self._post_with_retries(caller, body)
        except asyncio.CancelledError:
            if caller in health.interrupted and caller.uncancel() <= cancelling:
                raise RunError(f"{self._name} {health.interrupted[caller]}") from None
            raise
        finally:
            del health.calls[caller]
            health.interrupted.pop(caller, None)

    async def close(self) -> None:
        await self._health.close()
        await self.connection.close()

    async def _post_with_retries(self, caller: asyncio.Task[Any], body: bytes) -> T:
        health, throttle = self._health, self._throttle
        failures: dict[Kind, int] = defaultdict(int)
        ticket = cuts = 0

        async def attempt(_: int) -> T:
            nonlocal ticket, cuts
            ticket, cuts = health.sending(caller), throttle.cuts
            return await self.connection.post(body, self._read)

        async def back_off(error: CallError) -> None:
            failures[error.kind] += 1
            health.calls[caller] = None
            health.failed(ticket, error)
            self._check_alive()
            if error.kind is Kind.BUSY:
                throttle.rejected(cuts, failures[Kind.BUSY])
            await self._wait_or_give_up(error, failures)

        result = await retry(attempt, back_off)
        health.worked(ticket)
        throttle.accepted()
        return result

    async def _wait_or_give_up(self, error: CallError, failures: dict[Kind, int]) -> None:
        if error.kind is Kind.DENIED:
            await self._health.confirm()
        if error.kind not in ATTEMPTS:
            raise Refusal(f"{self._name} refused the call: {error}", error.kind is Kind.OVERFLOW)
        left = ATTEMPTS[error.kind] - failures[error.kind]
        if not left:
            raise ModelFailure(f"{self._name} failed {sum(failures.values())} attempts: {error}")
        # The call keeps its slot while it sleeps, so that a lower limit also means a lower rate.
        with queued():
            await asyncio.sleep(_backoff_seconds(error, failures[error.kind]))
        # Do not spend the last attempts on an outage, even one that is not yet detected.
        if self._health.is_down or (left <= 2 and error.kind is not Kind.BUSY):
            await self._health.confirm()
        await self._throttle.requeue()

    def _check_alive(self) -> None:
        if verdict := self._health.verdict():
            raise RunError(f"{self._name} {verdict}")


def _backoff_seconds(error: CallError, failures: int) -> float:
    most = MAX_BUSY_BACKOFF if error.kind is Kind.BUSY else MAX_BACKOFF
    step = min(most, FIRST_BACKOFF * 2.0 ** (failures - 1))
    return error.retry_after + step * _jitter.uniform(0.5, 1.0)
