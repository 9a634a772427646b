import asyncio
import random
import subprocess
import sys

import pytest

from pentagym.models.endpoint import throttle as module
from pentagym.models.endpoint.throttle import Throttle
from pentagym.system.clock import TimeLimit


async def holding(places, ceiling=1000):
    throttle = Throttle(ceiling)
    for _ in range(places):
        await throttle.__aenter__()
    return throttle


def test_random_429s_leave_the_limit_alone():
    throttle, draw, streak = asyncio.run(holding(64)), random.Random(0), 0
    for _ in range(20_000):
        streak = streak + 1 if draw.random() < 0.02 else 0
        throttle.rejected(throttle.cuts, streak) if streak else throttle.accepted()
    assert (throttle.cuts, throttle.limit) == (0, 1000)


def test_a_burst_halves_the_limit_once_and_successes_restore_it(monkeypatch):
    throttle = asyncio.run(holding(64))
    for _ in range(64):
        throttle.rejected(0, 1)
    assert throttle.limit == 32
    monkeypatch.setattr(module, "GROW_EVERY", 3600)
    throttle.accepted()
    assert throttle.limit == 32
    monkeypatch.setattr(module, "GROW_EVERY", 0)
    for _ in range(20):
        throttle.accepted()
    assert throttle.limit == 1000


def test_a_starved_call_lowers_the_limit_but_never_to_zero():
    throttle = asyncio.run(holding(4))
    limits = []
    for streak in range(1, 6):
        throttle.rejected(throttle.cuts, streak)
        limits.append(throttle.limit)
    assert limits == [1000, 1000, 2, 1, 1]


def test_a_retry_goes_ahead_of_new_calls():
    async def main():
        throttle, order = await holding(2, ceiling=2), []

        async def new_call():
            async with throttle:
                order.append("new")

        async def retry():
            await throttle.requeue()
            order.append("retry")
            await throttle.__aexit__()

        throttle.rejected(0, module.STREAK)
        both = asyncio.gather(new_call(), retry())
        await asyncio.sleep(0)
        assert not order
        await throttle.__aexit__()
        await both
        assert order == ["retry", "new"]

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(5))
def test_cancelled_calls_neither_leak_nor_add_places(seed):
    async def main():
        throttle, draw, inside = Throttle(3), random.Random(seed), []

        async def call(counts):
            async with throttle:
                inside.append(None)
                counts.append(len(inside))
                try:
                    await asyncio.sleep(0)
                finally:
                    inside.pop()

        during, after = [], []
        tasks = [asyncio.create_task(call(during)) for _ in range(60)]
        for _ in range(30):
            await asyncio.sleep(0)
            draw.choice([task for task in tasks if not task.done()][:6] or tasks).cancel()
        await asyncio.wait(tasks)
        await asyncio.gather(*(call(after) for _ in range(10)))
        assert max(during) == max(after) == 3

    asyncio.run(asyncio.wait_for(main(), 10))


def test_time_in_the_queue_counts_against_no_limit():
    async def main():
        throttle = await holding(1, ceiling=1)

        async def call():
            async with TimeLimit(0.1), throttle:
                return "admitted"

        task = asyncio.create_task(call())
        await asyncio.sleep(0.2)
        await throttle.__aexit__()
        assert await task == "admitted"

    asyncio.run(main())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no open-file limit to raise")
def test_the_open_file_limit_is_raised_and_not_used_up():
    code = (
        "from resource import *; from pentagym.models.endpoint.throttle import socket_allowance; "
        "setrlimit(RLIMIT_NOFILE, (64, 200)); print(socket_allowance(), *getrlimit(RLIMIT_NOFILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"150", b"200", b"200"]
