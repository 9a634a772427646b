"""Hold tasks out of training, and find held-out tasks that have leaked into it."""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from pentagym.core.errors import InputError
from pentagym.core.task import Task, untagged
from pentagym.tasks.loaders import Tasks, as_source
from pentagym.tasks.source import TaskSource, addresses_in, prompt_bytes, task_bytes

# The share of the held-out tasks that may turn up among the training tasks by accident.
_STRAY = 0.2


def split(tasks: Tasks, *, held_out: float = 0.2, seed: int = 0) -> tuple[TaskSource, TaskSource]:
    """Training tasks, and about `held_out` of the tasks kept apart from them.

    A hash of the prompt picks the side, so equal prompts stay together, and no task changes
    sides when others are added or reordered. A task with no prompt goes by its other fields.
    """
    if not isinstance(held_out, int | float) or not 0 < held_out < 1:
        raise InputError(f"held_out must be a share between 0 and 1, such as 0.2, not {held_out!r}")
    source = as_source(tasks)
    # With the same salt, splitting the training side again would find nothing to hold out.
    salt = f"{seed}/{len(source.filters)}/".encode()

    def is_held_out(task: Task) -> bool:
        content = prompt_bytes(task) if task.prompt else task_bytes(replace(task, id=""))
        digest = _digest(salt + content)
        return int.from_bytes(digest[:8]) < held_out * 2**64

    def side(name: str, held: bool) -> TaskSource:
        filters = (*source.filters, lambda task: is_held_out(task) == held)
        return replace(source, name=f"the {name} side of {source.name}", filters=filters)

    return side("training", False), side("held-out", True)


class Leak(NamedTuple):
    ids: list[str]
    """The ids of the training tasks that are held-out tasks too."""
    stray: bool
    """Whether they are few, or no more than the training tasks' own repeats would lead to."""

    def __str__(self) -> str:
        count, first = len(self.ids), self.ids[0]
        return f"{count:,} of the training tasks, such as {first!r}, are held-out tasks too."


def find_leak(tasks: TaskSource, eval_tasks: TaskSource | None) -> Leak | None:
    """Return the tasks that are on both sides, or None."""
    held_out = [_key(task) for task in eval_tasks or ()]
    if not held_out:
        return None
    training = {task.id: _key(task) for task in tasks}
    ours, theirs = _identities(training.values(), held_out)
    shared, copies = set(ours) & set(theirs), Counter(ours)
    if not shared:
        return None
    ids = [id_ for id_, identity in zip(training, ours, strict=True) if identity in shared]
    # A new draw from a generator is among the training tasks about as often as those repeat.
    by_chance = sum(count for count in copies.values() if count > 1) / len(ours)
    few = sum(identity in shared for identity in theirs) <= 1 + (by_chance + _STRAY) * len(theirs)
    return Leak(ids, few and 2 * len(ids) <= len(ours))


def without_held_out(tasks: TaskSource, eval_tasks: TaskSource | None) -> TaskSource:
    """Drop a few leaked tasks, with a warning. Raise InputError for more: the split is wrong."""
    if (leak := find_leak(tasks, eval_tasks)) is None:
        return tasks
    if not leak.stray:
        raise InputError(
            f"{leak} They may not be trained on. Keep the two apart, as with "
            "`tasks, eval_tasks = pg.tasks.split(tasks)`."
        )
    logging.getLogger("pentagym").warning("%s They are left out of training.", leak)
    ids = set(leak.ids)
    return replace(tasks, filters=(*tasks.filters, lambda task: task.id not in ids))


class _Key(NamedTuple):
    """Digests of a task, whatever its id and whichever environment of a mixture it is in."""

    content: bytes
    prompt: bytes
    labelled: bytes | None
    """Covers the prompt, whatever its spacing, and the answer. None without an answer."""


def _key(task: Task) -> _Key:
    content = task_bytes(replace(untagged(task), id="")) + addresses_in(task)
    prompt = [m.map_text(lambda text: " ".join(text.split())) for m in task.messages]
    labelled = None if task.answer is None else _digest(task_bytes(Task(prompt, task.answer)))
    return _Key(_digest(content), _digest(prompt_bytes(task)), labelled)


def _identities(*sides: Collection[_Key]) -> list[list[bytes]]:
    """A task is its prompt and answer, unless its data may be what tells it from the others."""
    prompts = [Counter(prompt for _, prompt, _ in set(side)) for side in sides]

    def identity(key: _Key) -> bytes:
        common = any(counts[key.prompt] > 1 for counts in prompts)
        return key.content if common or key.labelled is None else key.labelled

    return [list(map(identity, side)) for side in sides]


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
