"""The retry loop that every model call shares."""

import asyncio

import pytest

from pentagym.models.endpoint.errors import CallError, Kind
from pentagym.models.endpoint.retry import fixed_waits, retry

BUSY, REFUSED = CallError(Kind.BUSY, "busy"), CallError(Kind.REFUSED, "refused")


@pytest.mark.parametrize(
    "outcomes", [["ok"], [BUSY, BUSY, "ok"], [BUSY] * 3, [BUSY, REFUSED], [ValueError()]]
)
def test_only_transient_errors_are_retried_and_once_for_each_wait(outcomes):
    numbers = []

    async def attempt(number):
        numbers.append(number)
        if isinstance(outcomes[number], Exception):
            raise outcomes[number]
        return outcomes[number]

    try:
        result = asyncio.run(retry(attempt, fixed_waits([0, 0])))
    except (CallError, ValueError) as error:
        result = error
    assert (result, numbers) == (outcomes[-1], list(range(len(outcomes))))
