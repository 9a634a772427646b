"""The retry loop of every model call. Callers differ only in how they back off."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from pentagym.models.endpoint.errors import CallError

T = TypeVar("T")

BackOff = Callable[[CallError], Awaitable[None]]
"""Waits until the next attempt is due, or raises to give up."""


async def retry(attempt: Callable[[int], Awaitable[T]], back_off: BackOff) -> T:
    """Call `attempt(0)`, `attempt(1)` and so on, until one does not raise CallError."""
    number = 0
    while True:
        try:
            return await attempt(number)
        except CallError as error:
            failure = error.with_traceback(None)  # or it keeps the response alive during the wait
        await back_off(failure)
        number += 1


def fixed_waits(seconds: Iterable[float]) -> BackOff:
    """For one call: sleep each of these in turn. Re-raise after the last, or a permanent error."""
    waits = iter(seconds)

    async def back_off(error: CallError) -> None:
        if not error.kind.is_transient or (wait := next(waits, None)) is None:
            raise error
        await asyncio.sleep(wait)

    return back_off
