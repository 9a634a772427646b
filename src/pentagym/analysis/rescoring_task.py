"""Keep a reward from reading those values of a task that changed when they were stored."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pentagym.core.errors import InputError
from pentagym.core.task import Task
from pentagym.rollout.records import InexactTask


def guarded(task: InexactTask, refuse: Callable[[InputError], None]) -> Task:
    """The same task, but `refuse` is called when such a value is read."""

    def check(name: str) -> None:
        if name in task.inexact:
            refuse(
                InputError(
                    f"This reward reads the {name} of task {task.id}, which changed when it was "
                    "stored as JSON, as tuples, sets and keys that are not text do. Collect new "
                    "rollouts with `pentagym eval` instead."
                )
            )

    guard = _Guarded(task.prompt, task.answer, task.id, _Data(task.data, check))
    object.__setattr__(guard, "check", check)
    return guard


class _Guarded(Task):
    def __getattribute__(self, name: str) -> Any:
        if name in ("answer", "data") and (check := vars(self).get("check")):
            check(name)
        return super().__getattribute__(name)


class _Data(Mapping[str, Any]):
    def __init__(self, data: Mapping[str, Any], check: Callable[[str], None]) -> None:
        self._data, self._check = data, check

    def __getitem__(self, name: str) -> Any:
        self._check(f"data.{name}")
        return self._data[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)
