"""An event loop beside a synchronous trainer.

It lasts from step to step, so that an environment's servers and connections do too.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from pentagym.core.errors import RunError

T = TypeVar("T")

# By the time of `atexit`, no thread can be started and no executor takes work. Closing needs both.
_at_exit = getattr(threading, "_register_atexit", atexit.register)


class Background:
    def __init__(self, release: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._release = release
        self._work: set[asyncio.Task[Any]] = set()
        self._running: tuple[threading.Thread, asyncio.Task[Any]] | None = None
        self._pid: int | None = None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self.start(work) as result:
            return result.result()

    @contextmanager
    def start(self, work: Coroutine[Any, Any, T]) -> Iterator["Future[T]"]:
        """Should the block fail, as on Ctrl-C, all work is cancelled and has cleaned up."""
        if self._pid not in (None, os.getpid()):
            # The loop's thread is not inherited, and its connections are still the parent's.
            work.close()
            raise RunError("This was in use before the process forked. Make a new one here.")
        try:
            yield asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """It starts again if it is used again."""
        if self._pid != os.getpid():
            return
        running, self._running, self._pid = self._running, None, None
        if running is not None:
            thread, keeper = running
            with suppress(RuntimeError):  # the loop has already ended
                keeper.get_loop().call_soon_threadsafe(keeper.cancel)
            thread.join()

    def _loop(self) -> asyncio.AbstractEventLoop:
        if self._running is None:
            started: Future[asyncio.Task[Any]] = Future()
            thread = threading.Thread(
                target=asyncio.run, args=[self._keep(started)], name="pentagym-loop", daemon=True
            )
            thread.start()
            self._running, self._pid = (thread, started.result()), os.getpid()
            _at_exit(self.close)
        return self._running[1].get_loop()

    async def _keep(self, started: "Future[asyncio.Task[Any]]") -> None:
        keeper = asyncio.current_task()
        assert keeper is not None
        started.set_result(keeper)
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        keeper.uncancel()
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        await self._release()

    async def _tracked(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        return await task
