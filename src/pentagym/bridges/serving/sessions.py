"""Client sessions. Each has one attempt at a time, and ends when it has been idle too long."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from secrets import token_hex

from pentagym.bridges.crashes import Crashes
from pentagym.bridges.serving.attempt import Attempt
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.system import threads

MAX_SESSIONS = 1000
FULL = f"{MAX_SESSIONS} sessions are open, which is the limit."


class Session:
    def __init__(self, start: Callable[[Task | None], Attempt], task: Task | None) -> None:
        self.id = token_hex(16)
        self.requests = 0
        self.expiry: asyncio.TimerHandle | None = None
        self.ended = asyncio.Event()
        self._start = start
        self._task = task
        self._attempt: Attempt | None = None
        self._restarting = asyncio.Lock()

    async def attempt(self) -> Attempt:
        """Start the attempt lazily, so that a client that only connects takes no task or state."""
        if (attempt := self._attempt) is None:
            attempt = self._attempt = self._start(self._task)
            if self.ended.is_set():  # by a request that overtook this one
                await attempt.close()
        if not attempt.opening:
            await attempt.next_request()
        return attempt

    async def restart(self, task: Task | None) -> Attempt:
        """Cancel the current attempt, if any, and start one on this task or else the next."""
        async with self._restarting:  # or the first of two at once would never be closed
            if self._attempt is not None:
                await self._attempt.close()
            self._attempt, self._task = None, task
            return await self.attempt()

    async def close(self) -> None:
        self.ended.set()
        if self._attempt is not None:
            await self._attempt.close()


class Sessions:
    def __init__(
        self,
        env: Environment,
        tasks: Iterable[Task],
        limits: Limits,
        idle_timeout: float,
        on_end: Callable[[Rollout], None],
        *,
        held_out: bool = False,
    ) -> None:
        self.env = env
        self.limits = limits
        self.idle_timeout = idle_timeout
        self.crashes = Crashes(limits.max_failures)
        self._report = on_end
        self.held_out = held_out
        self._source = tasks
        self._next_tasks = _cycle(tasks)
        self._open: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def full(self) -> bool:
        return len(self._open) >= MAX_SESSIONS

    @cached_property
    def tasks(self) -> list[Task]:
        """The served tasks, in order. They are held in memory only once a client chooses one."""
        return list(self._source)

    def on_end(self, rollout: Rollout) -> None:
        self.crashes.note(rollout)
        self._report(rollout)

    def task(self, key: str | int) -> Task | None:
        """The served task with this id (text) or at this index (a number)."""
        if isinstance(key, str):
            return self._by_id.get(key)
        return self.tasks[key] if 0 <= key < len(self.tasks) else None

    @cached_property
    def _by_id(self) -> dict[str, Task]:
        return {task.id: task for task in self.tasks}

    def open(self, task: Task | None = None) -> Session:
        """Open a session on this task or else the next. Its idle timer starts after first use."""
        session = Session(self._start, task)
        self._open[session.id] = session
        return session

    def find(self, session_id: str) -> Session | None:
        return self._open.get(session_id)

    @contextmanager
    def in_use(self, session: Session) -> Iterator[None]:
        session.requests += 1
        if session.expiry is not None:
            session.expiry.cancel()
        try:
            yield
        finally:
            session.requests -= 1
            if not session.requests and session.id in self._open:
                loop = asyncio.get_running_loop()
                session.expiry = loop.call_later(self.idle_timeout, self.end, session)

    def end(self, session: Session) -> None:
        if session.expiry is not None:
            session.expiry.cancel()
        if self._open.pop(session.id, None) is not None:
            closing = asyncio.create_task(session.close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        for session in list(self._open.values()):
            self.end(session)
        await asyncio.gather(*self._closing)
        await threads.close_or_warn(self.env.harness, self.env.reward)

    def _start(self, task: Task | None) -> Attempt:
        return Attempt(
            self.env, task or next(self._next_tasks), self.limits, self.on_end, self.crashes
        )


def _cycle(tasks: Iterable[Task]) -> Iterator[Task]:
    """Like `itertools.cycle`, but reread the tasks each time, so they need not fit in memory."""
    while True:
        stream = iter(tasks)
        if (first := next(stream, None)) is None:
            raise InputError("The tasks have gone since the server started.")
        yield first
        yield from stream
