"""Run async work from ordinary code, in a script or in a notebook."""

import asyncio
import gc
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from pentagym.core.errors import first_error

T = TypeVar("T")

_YOUNG_OBJECTS = 20_000


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside(work)
    return _run(work)


async def run_workers(
    work: Callable[[Iterator[T]], Coroutine[Any, Any, None]], queue: Iterator[T], count: int
) -> None:
    """`count` workers draw on one iterator, so only what is in flight is ever in memory."""
    with first_error():
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(work(queue))


@contextmanager
def _rare_collections() -> Iterator[None]:
    """By default, the collector spends a tenth of a fast run on rollouts that are still alive."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@_rare_collections()
def _run(work: Coroutine[Any, Any, T]) -> T:
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.run(work)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(work)


def _run_beside(work: Coroutine[Any, Any, T]) -> T:
    """A notebook's own loop is busy with the cell, so ours gets a thread."""
    started: Future[asyncio.Task[T]] = Future()

    async def announced() -> T:
        task = asyncio.create_task(work)
        started.set_result(task)
        return await task

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(_run, announced())
        try:
            return result.result()
        except KeyboardInterrupt:
            task = started.result()
            task.get_loop().call_soon_threadsafe(task.cancel)
            raise
