"""Run rollouts for another framework's trainer, on an event loop in a background thread."""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from pentagym.bridges.crashes import Crashes
from pentagym.core import defaults, secrets
from pentagym.core.errors import RunError
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits, check_count
from pentagym.core.status import Status
from pentagym.environment.environment import Environment
from pentagym.gateway import server
from pentagym.models.protocols import ChatModel, Sampling
from pentagym.reward.group import needs_group, run_group
from pentagym.rollout.collect import FailureWatch, run_on_copies
from pentagym.rollout.runner import Runner
from pentagym.system import threads
from pentagym.system.threads import run_workers

T = TypeVar("T")

_log = logging.getLogger("pentagym")

# The failure rate is reset after this many rollouts, so that a long healthy past hides no outage.
_WATCHED_ROLLOUTS = 200

# By the time of `atexit`, no thread can be started and no executor takes work. Closing needs both.
_at_exit = getattr(threading, "_register_atexit", atexit.register)


class RolloutRunner:
    """Runs each rollout with a model of its own, and logs the failures."""

    def __init__(self, env: Environment, limits: Limits | None, concurrency: int | None) -> None:
        check_count(concurrency=concurrency)
        self.concurrency = concurrency or defaults.TRAIN_CONCURRENCY
        self._env, self._limits = env, limits or Limits()
        self._watch = FailureWatch(self._limits.max_failures)
        self.crashes = Crashes(self._limits.max_failures)
        self._warned_of_length = False

    async def run(self, rollout: Rollout, model: ChatModel) -> None:
        env = self._env
        sampling = Sampling(env.max_tokens)
        await run_on_copies(
            Runner(env.harness, env.reward, model, sampling, self._limits), [rollout]
        )
        if not rollout.turns and not rollout.status.failed:
            rollout.error = f"It ended ({rollout.status}) before the model had replied."
            rollout.status, rollout.score = Status.HARNESS_FAILED, None
        self.crashes.note(rollout)
        if rollout.status.failed:
            rollout.error = secrets.redact_text(rollout.error or "")
            outcome = "crashed, and gets the lowest reward" if rollout.crashed else "has no reward"
            _log.warning("Task %s %s. %s", rollout.task.id, outcome, cause(rollout))
        elif rollout.status is Status.OUT_OF_CONTEXT and not self._warned_of_length:
            self._warned_of_length = True
            _log.warning(
                "A rollout of task %s filled the trainer's response length, so it ended there and "
                "was scored. That length covers all turns and tool output. This is said once.",
                rollout.task.id,
            )

    async def run_groups(
        self, groups: list[list[Rollout]], model_for: Callable[[Rollout], ChatModel]
    ) -> None:
        """Raises RunError once too many rollouts have failed."""
        if self._watch.started >= _WATCHED_ROLLOUTS:
            self._watch = FailureWatch(self._limits.max_failures)
        self._watch.started += sum(map(len, groups))

        async def one(rollout: Rollout) -> None:
            await self.run(rollout, model_for(rollout))
            self._watch.note(rollout)

        async def work(queue: Iterator[list[Rollout]]) -> None:
            for unit in queue:
                await run_group(unit, one)

        units = groups if needs_group(self._env.reward) else [[r] for g in groups for r in g]
        workers = min(len(units), max(1, self.concurrency // len(units[0])))
        await run_workers(work, iter(units), workers)

    async def close(self) -> None:
        try:
            await threads.close_or_warn(self._env.harness, self._env.reward)
        finally:
            await server.close_if_idle()


def cause(rollout: Rollout) -> str:
    return f"{rollout.status}: {rollout.error}"


def cut_short(rollout: Rollout) -> bool:
    """Whether it was scored after a limit, and not the model, had ended it."""
    return not rollout.status.failed and rollout.status is not Status.FINISHED


class Background:
    """An event loop beside a synchronous trainer.

    The loop lasts from step to step, so that an environment's servers and connections do too.
    """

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
        """Start `work`. If the block raises, as on Ctrl-C, cancel all work and clean up."""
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
        """Stop the loop. The next use starts a new one."""
        if self._pid != os.getpid():
            return
        running, self._running, self._pid = self._running, None, None
        if running is not None:
            thread, main = running
            with suppress(RuntimeError):  # the loop has already ended
                main.get_loop().call_soon_threadsafe(main.cancel)
            thread.join()

    def _loop(self) -> asyncio.AbstractEventLoop:
        if self._running is None:
            started: Future[asyncio.Task[Any]] = Future()
            thread = threading.Thread(
                target=asyncio.run, args=[self._main(started)], name="pentagym-loop", daemon=True
            )
            thread.start()
            self._running, self._pid = (thread, started.result()), os.getpid()
            _at_exit(self.close)
        return self._running[1].get_loop()

    async def _main(self, started: "Future[asyncio.Task[Any]]") -> None:
        main = asyncio.current_task()
        assert main is not None
        started.set_result(main)
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        main.uncancel()
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        await self._release()

    async def _tracked(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        return await task
