"""An environment's training and held-out tasks, on their way to another framework."""

from typing import Literal

from pentagym.environment import Environment
from pentagym.tasks.stream import TaskSource

Split = Literal["train", "eval"]


def splits_of(env: Environment) -> dict[Split, TaskSource]:
    if env.eval_tasks is None:
        return {"train": env.tasks}
    return {"train": env.tasks, "eval": env.eval_tasks}
