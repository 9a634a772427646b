"""One request for a page: what its link asks for, and the indexes that it has open."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from pentagym.core.errors import InputError
from pentagym.viewer.filters import Filter, whole
from pentagym.viewer.folders import Run, open_run
from pentagym.viewer.queries import Index, open_index

T = TypeVar("T")

PATIENCE_SECONDS = 1.5
"""How long a request indexes before it answers with its progress."""


@dataclass
class Visit:
    root: Path
    cache: Path
    query: dict[str, str]
    memory: dict[object, Any]
    """Shared by all visits."""
    stack: ExitStack = field(default_factory=ExitStack)
    started: float = field(default_factory=time.monotonic)
    incomplete: bool = False
    """Whether asking again would show more."""

    @staticmethod
    def parse(query: str) -> dict[str, str]:
        """A task's id or a folder's name may hold half a character."""
        try:
            return dict(parse_qsl(query, errors="surrogatepass"))
        except ValueError:
            raise InputError("This link is damaged.") from None

    @cached_property
    def filter(self) -> Filter:
        return Filter.of(self.query)

    def number(self, key: str) -> int | None:
        return whole(self.query, key)

    def first(self, per_page: int) -> int:
        return ((self.number("page") or 1) - 1) * per_page

    def run(self, key: str = "run") -> Run:
        run = open_run(self.root, self.query.get(key, "."))
        if run.problem:
            raise InputError(run.problem)
        return run

    def index(self, run: Run) -> AbstractContextManager[Index]:
        return open_index(run, self.cache, self.started + PATIENCE_SECONDS)

    def open(self, key: str = "run") -> tuple[Run, Index]:
        run = self.run(key)
        return run, self.stack.enter_context(self.index(run))

    def remembered(self, key: object, work: Callable[[], T]) -> T:
        """Only the latest result is kept, which is enough for turning its pages."""
        if (found := self.memory.get(key)) is None:
            self.memory.clear()
            found = self.memory[key] = work()
        return found
