"""Gather each step's groups of rollouts, with sampling and training taking turns."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.rollout.collect import FailureWatch, collect, workers_for
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.runner import Executor
from pentagym.trainer.curriculum import Curriculum
from pentagym.trainer.sampling import Source
from pentagym.trainer.settings import Sitting

Group = list[Rollout]

# The failure share starts afresh after this many rollouts, so a long healthy past hides no outage.
_WATCHED_ROLLOUTS = 200


class Gatherer:
    def __init__(
        self,
        source: Source,
        curriculum: Curriculum,
        folder: RunFolder,
        samples: int,
        sitting: Sitting,
    ) -> None:
        self._source, self._curriculum, self._folder = source, curriculum, folder
        self._samples, self._sitting = samples, sitting
        self._watch = FailureWatch(sitting.limits.max_failures)
        self._draws: Counter[tuple[int, str]] = Counter()

    async def take(self, step: int, count: int) -> list[Group]:
        """`count` groups, played and scored."""
        self._begin(step)
        return await self._play([self._new_group(step) for _ in range(count)], self._source)

    def unfinished(self) -> Iterable[Task]:
        """The tasks that were drawn, and that no step has taken yet."""
        return ()

    def figures(self) -> dict[str, Any]:
        """What to add to the metrics of the step that has just taken its groups."""
        return {}

    def check_failures(self) -> None:
        self._watch.check()

    async def aclose(self) -> None:
        """Give up what is still being sampled."""

    def _begin(self, step: int) -> None:
        self._draws = Counter({key: n for key, n in self._draws.items() if key[0] >= step})
        if self._watch.started >= _WATCHED_ROLLOUTS:
            self._watch = FailureWatch(self._sitting.limits.max_failures)

    def _new_group(self, step: int) -> Group:
        """A task drawn again for one step numbers its samples on, which gives them new seeds."""
        task = self._curriculum.draw({id_ for at, id_ in self._draws if at == step})
        first = self._draws[step, task.id] * self._samples
        self._draws[step, task.id] += 1
        return [Rollout(task, first + i, phase="train", step=step) for i in range(self._samples)]

    async def _play(self, groups: list[Group], executor: Executor) -> list[Group]:
        played: dict[tuple[str, int], Rollout] = {}

        def keep(rollout: Rollout) -> None:
            played[rollout.task.id, rollout.sample] = rollout

        workers = workers_for(executor, self._sitting.concurrency, len(groups), self._samples)
        await collect(groups, executor, self._folder, workers, self._watch, keep)
        return [[played[r.task.id, r.sample] for r in group] for group in groups]
