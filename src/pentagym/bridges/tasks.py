"""An environment's splits for another framework, whose data rows name a task by its digest."""

import hashlib
from typing import Literal

from pentagym.core.task import Task
from pentagym.environment.environment import Environment, with_tasks
from pentagym.tasks.source import TaskSource, task_bytes
from pentagym.tasks.splits import without_held_out

Split = Literal["train", "eval"]

KEY = "pentagym_task"
"""The field of a data row that names its task. The task itself stays with the environment."""


def digest_of(task: Task) -> str:
    """Hash the content, as a positional id would silently name another task after an edit.

    Users' exported files hold these, so a task's digest may never change.
    """
    return hashlib.sha256(task_bytes(task)).hexdigest()[:24]


def splits_of(env: Environment) -> dict[Split, TaskSource]:
    if env.eval_tasks is None:
        return {"train": env.tasks}
    return {"train": env.tasks, "eval": env.eval_tasks}


def for_training(env: Environment) -> Environment:
    """Remove held-out tasks from the training tasks. Raises InputError if many overlap."""
    return with_tasks(env, without_held_out(env.tasks, env.eval_tasks))
