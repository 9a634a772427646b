"""The stream that every kind of source becomes, and the pass that validates it."""

import difflib
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.core.task import Task
from pentagym.tasks.fingerprint import task_bytes
from pentagym.tasks.ids import SeenIds
from pentagym.tasks.rows import Located


@dataclass(frozen=True, slots=True)
class Scan:
    count: int
    digest: str
    """Of the content of all the tasks in order, whatever the limit or the file's format."""


@dataclass(frozen=True, slots=True)
class TaskSource:
    """Tasks that are read afresh, one at a time, by each iteration."""

    name: str
    read: Callable[[Path | None], Iterator[Located]]
    base: Path | None = None
    """Where relative paths start. None is the working directory."""
    filters: tuple[Callable[[Task], bool], ...] = ()

    def __iter__(self) -> Iterator[Task]:
        return (task for _, task in self._numbered() if self._keeps(task))

    def scan(self, limit: int | None = None) -> Scan:
        """Read every task, so that a bad one raises InputError before any model is called."""
        digest, total = hashlib.sha256(), 0
        with closing(SeenIds()) as seen:
            for where, task in self._numbered():
                seen.add(task.id, where)
                if task.answer is None:
                    _warn_of_missed_answer(self.name, tuple(task.data))
                if self._keeps(task):
                    digest.update(task_bytes(task))
                    total += 1
        if not total:
            raise InputError(f"{self.name} holds no tasks")
        return Scan(total if limit is None else min(limit, total), digest.hexdigest())

    def _numbered(self) -> Iterator[Located]:
        for position, (where, task) in enumerate(self.read(self.base)):
            yield (
                where,
                task if task.id else Task(task.prompt, task.answer, str(position), task.data),
            )

    def _keeps(self, task: Task) -> bool:
        return not self.filters or all(keep(task) for keep in self.filters)


@lru_cache(maxsize=256)  # so that it is said once, and not for each task
def _warn_of_missed_answer(source: str, fields: tuple[object, ...]) -> None:
    """A reward that compares the reply with None would give every rollout 0, and say nothing."""
    names = {str(name).lower(): name for name in fields}
    for near in difflib.get_close_matches("answer", names, n=1, cutoff=0.8):
        logging.getLogger("pentagym.tasks").warning(
            "In %s, a task has no answer but has %r. If that is its answer, rename it, or choose "
            "it with --column answer=NAME or from_file(answer=).",
            source,
            names[near],
        )
