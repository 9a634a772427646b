"""Read a task's answer. One that cannot be used is the task's fault, so it is never a zero."""

from typing import Any

from pentagym.core.errors import RewardFailure
from pentagym.core.task import Task
from pentagym.reward.json_reply import parse_json


def unusable(task: Task, wanted: str) -> RewardFailure:
    if task.answer is None:
        return RewardFailure(f"Task {task.id!r} has no answer; this reward needs {wanted}.")
    return RewardFailure(f"The answer of task {task.id!r} is {task.answer!r:.80}, not {wanted}.")


def expected_text(task: Task, wanted: str = "some text") -> str:
    if not isinstance(task.answer, str) or not task.answer.strip():
        raise unusable(task, wanted)
    return task.answer.strip()


def expected_json(task: Task, wanted: str) -> Any:
    """A table's cell can hold only text, so JSON text stands for its value."""
    if task.answer is None:
        raise unusable(task, wanted)
    try:
        return parse_json(task.answer) if isinstance(task.answer, str) else task.answer
    except ValueError:
        raise unusable(task, wanted) from None
