"""Call users' code, sync or async, without letting it block other rollouts.

The standard executor does not fit: its size is fixed, so calls would queue behind blocked ones,
and a call that never returns would keep the process from exiting.
"""

import asyncio
import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any

from pentagym.core import secrets
from pentagym.core.errors import describe

_Outcome = tuple[Any, BaseException | None]
_Call = tuple[Callable[[], Any], asyncio.Future[_Outcome], bool]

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
        pinned = _pinned.get()
        (pinned or _free_worker()).calls.put((lambda: function(*args, **kwargs), done, not pinned))
        result, error = await done
        if error is not None:
            # Neither Ctrl-C nor a cancellation reaches a thread, so it raised this itself.
            raise error if isinstance(error, Exception) else _ordinary(error)
        return await result if inspect.isawaitable(result) else result
    except (Exception, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise _ordinary(error) from error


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
        worker.calls.put(None)


class _Worker:
    def __init__(self) -> None:
        self.calls: SimpleQueue[_Call | None] = SimpleQueue()  # None: become idle
        threading.Thread(target=self._serve, name="pentagym-worker", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._run(self.calls.get())

    def _run(self, item: _Call | None) -> None:
        if item is None:
            _idle.append(self)
            return
        function, done, then_idle = item
        try:
            outcome: _Outcome = function(), None
        except BaseException as error:
            outcome = None, error
        if then_idle:
            _idle.append(self)
        with suppress(RuntimeError):  # the run has ended, and its loop is closed
            done.get_loop().call_soon_threadsafe(_deliver, done, outcome)


def _ordinary(error: BaseException) -> Exception:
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
