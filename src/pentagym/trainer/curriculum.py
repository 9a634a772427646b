"""Which tasks a step trains on: shuffled epochs, without the tasks that are solved."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from pathlib import Path
from random import Random
from typing import TypeVar

from pentagym.core import jsonio
from pentagym.core.errors import InputError, describe
from pentagym.core.rollout import Rollout
from pentagym.core.settings import RlSettings
from pentagym.core.task import Share, Task, interleave, share_of
from pentagym.system.files import atomic

T = TypeVar("T")

_ROUNDING = 1e-9


class Curriculum:
    def __init__(self, tasks: Iterable[Task], settings: RlSettings, folder: Path) -> None:
        listed = list(tasks)
        self._tasks = {task.id: task for task in listed}
        self._retire_after, self._folder = settings.retirement_streak, folder / "checkpoints"
        steps = schedule(listed, settings.tasks_per_step, settings.seed)
        self._stream: Iterator[Task] = chain.from_iterable(steps)
        self.size = min(settings.tasks_per_step, len(listed))
        """The number of tasks in a step. Retiring always leaves at least this many."""
        self._drawn = 0
        self._pending: deque[Task] = deque()  # drawn before a resume, and never trained on
        self._streaks: dict[str, int] = {}
        self._max_reward = 1.0
        self.retired: set[str] = set()

    def draw(self, taken: Collection[str]) -> Task:
        """The next task for a step that has `taken` these ids. None repeats until it is full."""
        while self._pending:
            if (task := self._pending.popleft()).id not in self.retired:
                return task
        while True:
            self._drawn += 1
            task = next(self._stream)
            if task.id not in self.retired and (task.id not in taken or len(taken) >= self.size):
                return task

    def observe(self, groups: list[list[Rollout]]) -> dict[str, float]:
        """Take in a step's rewards. Returns what to add to its metrics."""
        for group in groups:
            self._observe(group)
        scored = [group for group in groups if any(r.reward is not None for r in group)]
        solved = {"solved_groups": sum(map(self._solved, scored)) / max(1, len(scored))}
        return solved | ({"retired": len(self.retired)} if self._retire_after else {})

    def save(self, step: int, unfinished: Iterable[Task]) -> None:
        """Call this before the step's checkpoint. A state that the step implies is not written."""
        state = {
            "drawn": self._drawn,
            "owed": [task.id for task in chain(unfinished, self._pending)],
            "streaks": self._streaks,
            "retired": sorted(self.retired),
            "full_marks": self._max_reward,
        }
        if list(state.values()) == [step * self.size, [], {}, [], 1]:
            self._path(step).unlink(missing_ok=True)
            return
        with atomic(self._path(step)) as draft:
            self._folder.mkdir(exist_ok=True)
            draft.write_bytes(jsonio.dumps(state))

    def delete_all_but(self, step: int) -> None:
        for path in self._folder.glob("tasks-*.json"):
            if path != self._path(step):
                path.unlink()

    def restore(self, step: int) -> None:
        path, self._drawn = self._path(step), step * self.size
        try:
            if path.exists():
                state = jsonio.loads_exact(path.read_bytes())
                self._drawn, self._streaks = state["drawn"], dict(state["streaks"])
                self._max_reward = float(state["full_marks"])
                self._pending = deque(self._tasks[id_] for id_ in state["owed"])
                self.retired = {self._tasks[id_].id for id_ in state["retired"]}
            self._stream = islice(self._stream, self._drawn, None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({describe(error)}). Delete it to resume without it."
            ) from None

    def _observe(self, group: list[Rollout]) -> None:
        """Retire a task once enough of its groups in a row were solved by every sample."""
        rewards, task = [r.reward for r in group if r.reward is not None], group[0].task.id
        if max(rewards, default=0) > self._max_reward + _ROUNDING:  # what seemed solved was not
            self._max_reward, self._streaks, self.retired = max(rewards), {}, set()
        if not self._solved(group):
            self._streaks.pop(task, None)
            return
        if self._retire_after is None or len(rewards) < len(group):
            return
        self._streaks[task] = self._streaks.get(task, 0) + 1
        spare = len(self._tasks) - len(self.retired) > self.size
        if spare and self._streaks[task] >= self._retire_after:
            self.retired.add(task)

    def _solved(self, group: list[Rollout]) -> bool:
        return all(r.reward is None or r.reward >= self._max_reward - _ROUNDING for r in group)

    def _path(self, step: int) -> Path:
        return self._folder / f"tasks-{step:06}.json"


def schedule(tasks: Iterable[Task], per_step: int, seed: int) -> Iterator[list[Task]]:
    """Steps without end, from shuffled epochs. No step holds a task twice."""
    pools: dict[Share, list[Task]] = defaultdict(list)
    for task in tasks:
        pools[share_of(task)].append(task)
    size = min(per_step, sum(map(len, pools.values())))
    step: dict[str, Task] = {}
    for task in interleave({share: epochs(pool, seed) for share, pool in pools.items()}):
        step[task.id] = task
        if len(step) == size:
            yield list(step.values())
            step = {}


def epochs(items: Sequence[T], seed: int) -> Iterator[T]:
    """The items without end, shuffled anew for each epoch."""
    for epoch in count():
        yield from Random(f"{seed}/{epoch}").sample(items, len(items))
