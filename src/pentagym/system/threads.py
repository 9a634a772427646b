"""Cross between sync and async code: `call` from the event loop, and `run_sync` into one.

Users' sync code runs on our own worker threads. The standard executor does not fit: its size is
fixed, so calls would queue behind blocked ones, and a call that never returns would keep the
process from exiting.
"""

import asyncio
import gc
import inspect
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

from pentagym.core import secrets
from pentagym.core.errors import describe, first_error
from pentagym.system.watchdog import watching

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]
_Call = tuple[Callable[[], Any], asyncio.Future[_Outcome]]
_Batch = tuple[deque[_Call], bool]
"""Calls to take one by one, and whether the worker is free for others afterwards."""

_SPREAD_AFTER_SECONDS = 0.002
_YOUNG_OBJECTS = 20_000
_PLAIN_RESULTS = frozenset({str, int, float, bool, dict, list, type(None)})

_pending: dict[asyncio.AbstractEventLoop, deque[_Call]] = {}
_idle: list["_Worker"] = []
_pinned: ContextVar["_Worker | None"] = ContextVar("pinned", default=None)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one in a thread. Its errors come as `Exception`s."""
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        done: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        work = (lambda: function(*args, **kwargs), done)
        if pinned := _pinned.get():
            pinned.batches.put((deque([work]), False))
        else:
            _submit(work)
        result, error = await done
        if error is not None:
            # Neither Ctrl-C nor a cancellation reaches a thread, so it raised this itself.
            raise error if isinstance(error, Exception) else _as_exception(error)
        plain = type(result) in _PLAIN_RESULTS  # `isawaitable` is slow to say no
        return await result if not plain and inspect.isawaitable(result) else result
    except (Exception, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise _as_exception(error) from error


async def close(*owners: object) -> None:
    """Call `close` on each of these that has one, even if one raises."""
    async with AsyncExitStack() as closing:
        for owner in owners:
            if callable(method := getattr(owner, "close", None)):
                closing.push_async_callback(call, method)


async def close_or_warn(*owners: object) -> None:
    """At the end of a run, an error in closing must hide neither its results nor its own error."""
    try:
        await close(*owners)
    except Exception as error:
        cause = secrets.redact_text(describe(error))
        logging.getLogger("pentagym").warning("A close() failed after the run: %s", cause)


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep the calls made inside on one thread, as state such as a SQLite connection demands."""
    worker = _free_worker()
    reset = _pinned.set(worker)
    try:
        yield
    finally:
        _pinned.reset(reset)
        worker.batches.put((deque(), True))


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run async work from ordinary code, in a script or in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        run = _run_in_new_loop
    else:
        run = _run_in_thread
    with watching(work) as watched:
        return run(watched)


async def run_workers(
    work: Callable[[Iterator[T]], Coroutine[Any, Any, None]], queue: Iterator[T], count: int
) -> None:
    """`count` workers share one iterator, so only what is in flight is ever in memory."""
    with first_error():
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(work(queue))


def _submit(work: _Call) -> None:
    """Waking a thread costs more than most calls, so those of one loop pass share a wake-up."""
    loop = work[1].get_loop()
    if loop not in _pending:
        _pending[loop] = deque()
        loop.call_soon(_start, loop)
    _pending[loop].append(work)


def _start(loop: asyncio.AbstractEventLoop) -> None:
    calls = _pending.pop(loop)
    if len(calls) > 1:
        loop.call_later(_SPREAD_AFTER_SECONDS, _spread, calls)
    _free_worker().batches.put((calls, True))


def _spread(calls: deque[_Call]) -> None:
    """One call of the batch is slow, so each call that still waits gets its own thread."""
    for _ in range(len(calls)):
        _free_worker().batches.put((calls, True))


class _Worker:
    def __init__(self) -> None:
        self.batches: SimpleQueue[_Batch] = SimpleQueue()
        threading.Thread(target=self._serve, name="pentagym-worker", daemon=True).start()

    def _serve(self) -> None:
        while True:
            calls, then_idle = self.batches.get()
            with suppress(IndexError):  # other workers may be taking from the same batch
                while True:
                    _run(*calls.popleft())
            if then_idle:
                _idle.append(self)


def _run(function: Callable[[], Any], done: asyncio.Future[_Outcome]) -> None:
    try:
        outcome: _Outcome = function(), None
    except BaseException as error:
        outcome = None, error
    with suppress(RuntimeError):  # the run has ended, and its loop is closed
        done.get_loop().call_soon_threadsafe(_deliver, done, outcome)


def _as_exception(error: BaseException) -> Exception:
    if isinstance(error, SystemExit):
        return RuntimeError(f"it called exit({error.code!r})")
    return RuntimeError(f"it raised {describe(error)}")


def _free_worker() -> _Worker:
    try:
        return _idle.pop()
    except IndexError:
        return _Worker()


def _deliver(done: asyncio.Future[_Outcome], outcome: _Outcome) -> None:
    if not done.done():
        done.set_result(outcome)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """By default, garbage collection spends a tenth of a fast run on scanning live rollouts."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@_rare_collections()
def _run_in_new_loop(work: Coroutine[Any, Any, T]) -> T:
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.run(work)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(work)


def _run_in_thread(work: Coroutine[Any, Any, T]) -> T:
    """A notebook's own loop is busy with the cell, so ours gets a thread."""
    started: Future[asyncio.Task[T]] = Future()

    async def announced() -> T:
        task = asyncio.create_task(work)
        started.set_result(task)
        return await task

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(_run_in_new_loop, announced())
        try:
            return result.result()
        except KeyboardInterrupt:
            task = started.result()
            task.get_loop().call_soon_threadsafe(task.cancel)
            raise
