"""An environment's training and held-out tasks, on their way to another framework.

MERGED: How a row that another framework holds names its task, which stays with the environment.
"""

import hashlib
from typing import Literal

from pentagym.core.task import Task
from pentagym.environment.environment import Environment, with_tasks
from pentagym.tasks.source import TaskSource, task_bytes
from pentagym.tasks.splits import without_held_out

KEY = "pentagym_task"


def digest_of(task: Task) -> str:
    """Of the content: an id that is a position would silently name another task after an edit.

    Users' exported files hold these, so a task's digest may never change.
    """
    return hashlib.sha256(task_bytes(task)).hexdigest()[:24]


Split = Literal["train", "eval"]


def splits_of(env: Environment) -> dict[Split, TaskSource]:
    if env.eval_tasks is None:
        return {"train": env.tasks}
    return {"train": env.tasks, "eval": env.eval_tasks}


def for_training(env: Environment) -> Environment:
    """With no held-out task among its training tasks. Raises InputError if many are."""
    return with_tasks(env, without_held_out(env.tasks, env.eval_tasks))
