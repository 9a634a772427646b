"""Keep a reward from reading what was not stored, or changed when it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.rollout.records import InexactTask


class Watched(Rollout):
    """Remembers a refused read, which a reward with `except Exception: return 0` would hide."""

    _refusal: InputError | None = None

    @property
    def state(self) -> Any:
        try:
            return super().state
        except InputError as error:
            self._refuse(error)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Raises, at its end, the InputError of any read that was refused meanwhile."""
        task = self.task
        if isinstance(task, InexactTask):
            self.task = _guarded(task, self._refuse)
        yield
        self.task = task
        if self._refusal:
            raise self._refusal

    def _refuse(self, error: InputError) -> NoReturn:
        self._refusal = error
        raise error


def _guarded(task: InexactTask, refuse: Callable[[InputError], None]) -> Task:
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
