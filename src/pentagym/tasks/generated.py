"""Tasks made by a function."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError
from pentagym.core.task import Task
from pentagym.tasks.rows import Located, read_item, users_code
from pentagym.tasks.stream import TaskSource


def generate(
    make: Callable[[random.Random], Mapping[str, Any] | Task], count: int, *, seed: int = 0
) -> TaskSource:
    """`count` tasks from `make(rng)`, which must take all its randomness from `rng`.

    Each task has an rng of its own, so a larger `count` keeps the earlier tasks as they were.
    """
    if not callable(make):
        raise InputError(f"generate needs a function that makes a task, not {type(make).__name__}")
    if not isinstance(count, int) or count < 1:
        raise InputError(f"generate needs a whole count of 1 or more, not {count!r}")
    name = f"generate({getattr(make, '__name__', 'make')})"

    def make_task(index: int) -> Located:
        where, key = f"{name}, task {index}", f"{seed}-{index}"
        with users_code(where):
            item = make(random.Random(key))
        task = read_item(item, where)
        return where, task if task.id else replace(task, id=key)

    def read(base: Path | None) -> Iterator[Located]:
        return (make_task(index) for index in range(count))

    return TaskSource(name, read)
