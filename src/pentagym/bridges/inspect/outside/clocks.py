"""Stop a sample's time limits while its model call waits in one of Pentagym's queues.

Under `inspect eval` a sample starts only once it has a connection, so it never waits for one.
"""
# mypy: disable-error-code="import-not-found, misc"
# ruff: noqa: SLF001

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any

from inspect_ai._util.working import SampleWait
from inspect_ai.util._limit import time_limit_tree


class Clocks:
    """One sample's."""

    def __init__(self) -> None:
        self._calls: dict[object, Context] = {}
        self._limits: set[Any] = set()
        self._waits: list[Any] = []
        self._stopped_at: float | None = None
        self._stood = 0.0

    def now(self) -> float:
        """Stands still with the limits."""
        return (self._stopped_at or time.monotonic()) - self._stood

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Marks a model call, whose context holds the limits that apply to it."""
        self._calls[call := object()] = copy_context()
        try:
            yield
        finally:
            del self._calls[call]
            if not self._calls:
                self.start()

    def stop(self) -> None:
        if self._stopped_at is not None or not self._calls:
            return
        self._stopped_at = time.monotonic()
        for context in self._calls.values():
            self._waits.append(context.run(SampleWait))  # for working limits
            limit = context.run(time_limit_tree.get)
            while limit is not None:
                self._limits.add(limit)
                limit._cancel_scope.deadline = math.inf
                limit = limit.parent

    def start(self) -> None:
        if self._stopped_at is None:
            return
        waited, self._stopped_at = time.monotonic() - self._stopped_at, None
        self._stood += waited
        while self._waits:
            self._waits.pop().close()
        while self._limits:
            limit = self._limits.pop()
            limit._start_time += waited
            limit._refresh_deadline()
