"""An environment's training and held-out tasks, on their way to another framework."""

from typing import Literal

from pentagym.environment import Environment, with_tasks
from pentagym.tasks.splits import without_held_out
from pentagym.tasks.stream import TaskSource

Split = Literal["train", "eval"]


def splits_of(env: Environment) -> dict[Split, TaskSource]:
    if env.eval_tasks is None:
        return {"train": env.tasks}
    return {"train": env.tasks, "eval": env.eval_tasks}


def for_training(env: Environment) -> Environment:
    """With no held-out task among its training tasks. Raises InputError if many are."""
    return with_tasks(env, without_held_out(env.tasks, env.eval_tasks))
