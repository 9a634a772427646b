"""Tasks as the other stages see them: a stream that can be read any number of times."""

import os
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.tasks.files import from_file
from pentagym.tasks.rows import Located, read_item, users_code
from pentagym.tasks.stream import TaskSource

Tasks = str | os.PathLike[str] | Iterable[object]
"""What users may pass as tasks: a file's path, or dicts, Tasks or prompts."""


def as_source(tasks: Tasks, base: Path | None = None) -> TaskSource:
    """Reads nothing. Relative paths start at `base`, unless the source already has one."""
    if isinstance(tasks, str | os.PathLike):
        tasks = from_file(tasks)
    if isinstance(tasks, TaskSource):
        return replace(tasks, base=tasks.base or base)
    # These can be iterated, but give keys, column names or no fixed order.
    misleading = isinstance(tasks, Mapping | Set | bytes) or hasattr(tasks, "columns")
    if misleading or not isinstance(tasks, Iterable):
        raise InputError(
            "tasks must be a file's path or a list of dicts, Tasks or prompts, "
            f"not {type(tasks).__name__}"
        )
    return TaskSource("the task list", _Items(tasks), base)


class _Items:
    def __init__(self, items: Iterable[object]) -> None:
        self._items = items
        self._failure: BaseException | None = None

    def __call__(self, base: Path | None) -> Iterator[Located]:
        self._materialise()
        for index, item in enumerate(self._items):
            where = f"tasks[{index}]"
            yield where, read_item(item, where)

    def _materialise(self) -> None:
        if self._failure:
            # What is left of a half-used iterator must not pass for all the tasks.
            raise self._failure
        if isinstance(self._items, Iterator):
            try:
                with users_code("the task list"):
                    self._items = list(self._items)
            except BaseException as error:
                self._failure = error
                raise
