"""JSON over HTTP POST that rides out what passes and gives up on what does not, in any dialect."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pentagym.core.errors import ModelFailure, RunError
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.errors import Fault, Kind
from pentagym.models.endpoint.health import Health
from pentagym.models.endpoint.throttle import Throttle, socket_allowance
from pentagym.system.clock import queued

T = TypeVar("T")

ATTEMPTS = {Kind.PASSING: 10, Kind.COSTLY: 3, Kind.BUSY: 30}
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
        self._connection = connection = Connection(address, path, timeout)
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
        await self._connection.close()

    async def _post_with_retries(self, caller: asyncio.Task[Any], body: bytes) -> T:
        failures: Counter[Kind] | None = None
        while True:
            ticket, cuts = self._health.sending(caller), self._throttle.cuts
            try:
                result = await self._connection.post(body, self._read)
            except Fault as error:
                fault = error.with_traceback(None)  # Or it keeps the response alive while we wait.
            else:
                self._health.worked(ticket)
                self._throttle.accepted()
                return result
            failures = failures or Counter()
            failures[fault.kind] += 1
            self._health.calls[caller] = None
            self._health.failed(ticket, fault)
            self._check_alive()
            if fault.kind is Kind.BUSY:
                self._throttle.rejected(cuts, failures[Kind.BUSY])
            await self._wait_or_give_up(fault, failures)

    async def _wait_or_give_up(self, fault: Fault, failures: Counter[Kind]) -> None:
        if fault.kind is Kind.BARRED:
            await self._health.confirm()
        if fault.kind not in ATTEMPTS:
            raise Refusal(f"{self._name} refused the call: {fault}", fault.kind is Kind.OVERFLOW)
        left = ATTEMPTS[fault.kind] - failures[fault.kind]
        if not left:
            raise ModelFailure(f"{self._name} failed {failures.total()} attempts: {fault}")
        # The call keeps its place while it sleeps, so that a lower limit also means a lower rate.
        with queued():
            await asyncio.sleep(_backoff(fault, failures[fault.kind]))
        # The last attempts are not to be spent on an outage, even one that is not yet known.
        if self._health.is_down or (left <= 2 and fault.kind is not Kind.BUSY):
            await self._health.confirm()
        await self._throttle.requeue()

    def _check_alive(self) -> None:
        if verdict := self._health.verdict():
            raise RunError(f"{self._name} {verdict}")


def _backoff(fault: Fault, failures: int) -> float:
    most = MAX_BUSY_BACKOFF if fault.kind is Kind.BUSY else MAX_BACKOFF
    step = min(most, FIRST_BACKOFF * 2.0 ** (failures - 1))
    return fault.retry_after + step * _jitter.uniform(0.5, 1.0)
