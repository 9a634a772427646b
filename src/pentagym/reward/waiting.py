"""Let a sync reward, which runs in a thread, stop its rollout's clock while it queues."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any

from pentagym.core import threads
from pentagym.core.clock import queued

_caller: ContextVar[tuple[asyncio.AbstractEventLoop, Context] | None] = ContextVar(
    "caller", default=None
)


async def call(function: Callable[[Any], Any], argument: Any) -> Any:
    """`threads.call`, such that `queued_in_thread` can find the caller's time limits."""
    if inspect.iscoroutinefunction(function):
        return await threads.call(function, argument)
    # Not a copy: code in the thread must not touch the time limits itself.
    context = Context()
    context.run(_caller.set, (asyncio.get_running_loop(), copy_context()))
    return await threads.call(context.run, function, argument)


@contextmanager
def queued_in_thread() -> Iterator[None]:
    """`clock.queued` for a thread. Outside a run there is no clock, and it does nothing."""
    pause = ExitStack()
    _on_callers_loop(lambda: pause.enter_context(queued()))
    try:
        yield
    finally:
        _on_callers_loop(pause.close)


def _on_callers_loop(action: Callable[[], object]) -> None:
    if caller := _caller.get():
        loop, context = caller
        with suppress(RuntimeError):  # the run has ended, and its loop is closed
            loop.call_soon_threadsafe(action, context=context)
