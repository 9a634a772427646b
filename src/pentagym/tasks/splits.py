"""Holding tasks out of training."""

import hashlib
import logging
from dataclasses import replace

from pentagym.core.errors import InputError
from pentagym.core.task import Task
from pentagym.tasks.fingerprint import prompt_bytes, task_bytes
from pentagym.tasks.source import Tasks, as_source
from pentagym.tasks.stream import TaskSource


def split(tasks: Tasks, *, held_out: float = 0.2, seed: int = 0) -> tuple[TaskSource, TaskSource]:
    """Training tasks, and about `held_out` of the tasks kept apart from them.

    A hash of the prompt picks the side, so equal prompts stay together, and no task changes
    sides when others are added or reordered.
    """
    if not isinstance(held_out, int | float) or not 0 < held_out < 1:
        raise InputError(f"held_out must be a share between 0 and 1, such as 0.2, not {held_out!r}")
    source = as_source(tasks)
    # With the same salt, splitting the training side again would find nothing to hold out.
    salt = f"{seed}/{len(source.filters)}/".encode()

    def is_held_out(task: Task) -> bool:
        digest = hashlib.sha256(salt + prompt_bytes(task)).digest()
        return int.from_bytes(digest[:8]) < held_out * 2**64

    def side(name: str, held: bool) -> TaskSource:
        filters = (*source.filters, lambda task: is_held_out(task) == held)
        return replace(source, name=f"the {name} side of {source.name}", filters=filters)

    return side("training", False), side("held-out", True)


def find_leak(tasks: TaskSource, eval_tasks: TaskSource | None) -> str | None:
    """A sentence on the tasks that are on both sides, if any are."""
    held_out = {task_bytes(replace(task, id="")) for task in eval_tasks or ()}
    leaked = [t.id for t in tasks if held_out and task_bytes(replace(t, id="")) in held_out]
    if not leaked:
        return None
    return f"{len(leaked):,} of the training tasks, such as {leaked[0]!r}, are held-out tasks too."


def warn_of_leak(tasks: TaskSource, eval_tasks: TaskSource | None) -> None:
    """For wherever both sides go to a trainer."""
    if leak := find_leak(tasks, eval_tasks):
        logging.getLogger("pentagym").warning("%s That flatters the held-out reward.", leak)
