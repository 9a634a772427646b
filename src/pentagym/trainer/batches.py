"""Sample ahead of the trainer, which takes whichever groups are ready first.

A group is begun up to half of the staleness bound ahead of the step that it is meant for. The other
half is slack: a slow group is passed over, and a later step takes it.

MERGED: Gather each step's groups of rollouts, with sampling and training taking turns.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.rollout.collect import FailureWatch, collect, workers_for
from pentagym.rollout.runner import Executor
from pentagym.runs.folder import RunFolder
from pentagym.trainer.curriculum import Curriculum
from pentagym.trainer.sampling import RolloutSource
from pentagym.trainer.settings import RunOptions

Group = list[Rollout]

# The failure share starts afresh after this many rollouts, so a long healthy past hides no outage.
_WATCHED_ROLLOUTS = 200


class Gatherer:
    def __init__(
        self,
        source: RolloutSource,
        curriculum: Curriculum,
        folder: RunFolder,
        samples: int,
        sitting: RunOptions,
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


@dataclass(eq=False)
class _Flight:
    """The executor of one group, which takes its turn with the others for `places`."""

    task: Task
    source: RolloutSource
    places: asyncio.Semaphore
    work: asyncio.Task[list[Group]] = field(init=False)
    version: int | None = None
    """Of the oldest weights that it has used."""
    running: dict[int, Rollout] = field(default_factory=dict)

    @property
    def grouped(self) -> bool:
        return self.source.grouped

    @property
    def staleness(self) -> int:
        return 0 if self.version is None else self.source.version - self.version

    async def run(self, unit: list[Rollout]) -> list[Rollout]:
        async with self.places:
            self.version = self.source.version if self.version is None else self.version
            self.running |= {rollout.sample: rollout for rollout in unit}
            unit = await self.source.run(unit)
        for rollout in unit:
            del self.running[rollout.sample]
        return unit

    async def close(self) -> None:
        self.work.cancel()


class Overlap(Gatherer):
    def __init__(
        self,
        source: RolloutSource,
        curriculum: Curriculum,
        folder: RunFolder,
        samples: int,
        sitting: RunOptions,
    ) -> None:
        super().__init__(source, curriculum, folder, samples, sitting)
        self._max_staleness = sitting.max_staleness or 0
        units = max(1, sitting.concurrency // (samples if source.grouped else 1))
        self._places = asyncio.Semaphore(units)
        self._flights: list[_Flight] = []  # oldest first
        self._leaving: set[asyncio.Task[list[Group]]] = set()
        self._staleness = self._too_stale = 0

    async def take(self, step: int, count: int) -> list[Group]:
        self._begin(step)
        for flight in [f for f in self._flights if f.staleness > self._max_staleness]:
            self._give_up(flight)
        size = self._curriculum.size
        while len(self._flights) < count + size * max(1, self._max_staleness // 2):
            self._launch(step + len(self._flights) // size)
        while len(ready := self._ready()) < count:
            waiting = [flight.work for flight in self._flights if not flight.work.done()]
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        for flight in ready[:count]:
            self._flights.remove(flight)
            self._staleness = max(self._staleness, flight.staleness)
        return [flight.work.result()[0] for flight in ready[:count]]

    def unfinished(self) -> Iterable[Task]:
        return [flight.task for flight in self._flights]

    def figures(self) -> dict[str, Any]:
        figures = {"staleness": self._staleness, "stale_groups": self._too_stale}
        self._staleness = self._too_stale = 0
        return figures

    async def aclose(self) -> None:
        for flight in self._flights:
            await flight.close()
        stopping = [*self._leaving, *(flight.work for flight in self._flights)]
        await asyncio.gather(*stopping, return_exceptions=True)

    def _launch(self, step: int) -> None:
        group = self._new_group(step)
        flight = _Flight(group[0].task, self._source, self._places)
        flight.work = asyncio.create_task(self._play([group], flight))
        self._flights.append(flight)

    def _ready(self) -> list[_Flight]:
        """Raises the error of any that stops the run."""
        return [flight for flight in self._flights if flight.work.done() and flight.work.result()]

    def _give_up(self, flight: _Flight) -> None:
        """Its finished rollouts are saved already. The step does not wait for the rest to stop."""
        if flight.work.done():
            flight.work.result()
        self._flights.remove(flight)
        self._too_stale += 1
        flight.work.cancel()
        error = f"It was still running after {flight.staleness} updates (--max-staleness)."
        for rollout in flight.running.values():
            if not rollout.crashed:
                rollout = replace(rollout, status=Status.TIMED_OUT, score=None, error=error)
            self._folder.append(replace(rollout, task=flight.task))
        self._leaving.add(flight.work)
        flight.work.add_done_callback(self._leaving.discard)
