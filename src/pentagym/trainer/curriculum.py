"""Which tasks come next, when a run may draw ahead, draw again, or retire what is solved."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from pentagym.core import jsonio
from pentagym.core.errors import InputError, describe
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.system.files import atomic
from pentagym.trainer.schedule import schedule
from pentagym.trainer.settings import Settings

_ROUNDING = 1e-9


class Curriculum:
    def __init__(self, tasks: Iterable[Task], settings: Settings, folder: Path) -> None:
        listed = list(tasks)
        self._tasks = {task.id: task for task in listed}
        self._settings, self._folder = settings, folder / "checkpoints"
        steps = schedule(listed, settings.tasks_per_step, settings.seed)
        self._stream: Iterator[Task] = chain.from_iterable(steps)
        self.size = min(settings.tasks_per_step, len(listed))
        """Tasks in a step. So many are never retired."""
        self._drawn = 0
        self._owed: deque[Task] = deque()
        self._streaks: dict[str, int] = {}
        self._full_marks = 1.0
        self.retired: set[str] = set()

    def draw(self, taken: Collection[str]) -> Task:
        """For a step that has `taken` these so far. Until it is full, none comes again."""
        while self._owed:
            if (task := self._owed.popleft()).id not in self.retired:
                return task
        while True:
            self._drawn += 1
            task = next(self._stream)
            if task.id not in self.retired and (task.id not in taken or len(taken) >= self.size):
                return task

    def note(self, group: list[Rollout]) -> None:
        """Retire a task once enough of its groups in a row were solved by every sample."""
        rewards, task = [r.reward for r in group if r.reward is not None], group[0].task.id
        if max(rewards, default=0) > self._full_marks + _ROUNDING:  # what seemed solved was not
            self._full_marks, self._streaks, self.retired = max(rewards), {}, set()
        if not self._at_full_marks(group):
            self._streaks.pop(task, None)
            return
        if self._settings.retire_after is None or len(rewards) < len(group):
            return
        self._streaks[task] = self._streaks.get(task, 0) + 1
        spare = len(self._tasks) - len(self.retired) > self.size
        if spare and self._streaks[task] >= self._settings.retire_after:
            self.retired.add(task)

    def solved_share(self, groups: list[list[Rollout]]) -> float:
        """Of the groups that have a reward, those whose every reward is full marks."""
        scored = [group for group in groups if any(r.reward is not None for r in group)]
        return sum(map(self._at_full_marks, scored)) / max(1, len(scored))

    def save(self, step: int, unfinished: Iterable[Task]) -> None:
        """Before the step's checkpoint. Nothing is written if the step alone says where we are."""
        state = {
            "drawn": self._drawn,
            "owed": [task.id for task in chain(unfinished, self._owed)],
            "streaks": self._streaks,
            "retired": sorted(self.retired),
            "full_marks": self._full_marks,
        }
        if list(state.values()) == [step * self.size, [], {}, [], 1]:
            self._path(step).unlink(missing_ok=True)
            return
        with atomic(self._path(step)) as draft:
            self._folder.mkdir(exist_ok=True)
            draft.write_bytes(jsonio.dumps(state))

    def forget_all_but(self, step: int) -> None:
        for path in self._folder.glob("tasks-*.json"):
            if path != self._path(step):
                path.unlink()

    def restore(self, step: int) -> None:
        path, self._drawn = self._path(step), step * self.size
        try:
            if path.exists():
                state = jsonio.loads_exact(path.read_bytes())
                self._drawn, self._streaks = state["drawn"], dict(state["streaks"])
                self._full_marks = float(state["full_marks"])
                self._owed = deque(self._tasks[id_] for id_ in state["owed"])
                self.retired = {self._tasks[id_].id for id_ in state["retired"]}
            self._stream = islice(self._stream, self._drawn, None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({describe(error)}). Delete it to resume without it."
            ) from None

    def _at_full_marks(self, group: list[Rollout]) -> bool:
        return all(r.reward is None or r.reward >= self._full_marks - _ROUNDING for r in group)

    def _path(self, step: int) -> Path:
        return self._folder / f"tasks-{step:06}.json"
