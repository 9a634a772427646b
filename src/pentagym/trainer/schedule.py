"""Which tasks a step trains on. It follows from the step's number, so resuming needs no state."""

from collections.abc import Iterable
from random import Random

from pentagym.core.task import Task


class Schedule:
    """Epochs in a seeded order. Tasks too few to fill an epoch's last step wait for the next."""

    def __init__(self, tasks: Iterable[Task], per_step: int, seed: int) -> None:
        self._tasks = list(tasks)
        self._per_step = min(per_step, len(self._tasks))
        self._seed = seed
        self._epoch = -1
        self._order: list[Task] = []

    def tasks_for(self, step: int) -> list[Task]:
        """Steps count from 1."""
        epoch, place = divmod(step - 1, len(self._tasks) // self._per_step)
        if epoch != self._epoch:
            self._order = Random(f"{self._seed}/{epoch}").sample(self._tasks, len(self._tasks))
            self._epoch = epoch
        return self._order[place * self._per_step : (place + 1) * self._per_step]
