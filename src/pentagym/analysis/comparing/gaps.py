"""A candidate minus the baseline: as measured, and at worst and at best where in doubt."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from pentagym.analysis.comparing.arms import Arm, Outcome, Outcomes
from pentagym.analysis.comparing.pairing import pair
from pentagym.analysis.comparing.results import Difference
from pentagym.analysis.comparing.units import Unit, mean_over, together, units_of
from pentagym.rollout.estimates import TAIL, Interval, Mean, reward_range

TIE = 1e-9


class Reading(NamedTuple):
    worst: float
    measured: float | None
    best: float


@dataclass(frozen=True)
class Side:
    name: str
    arm: Arm
    outcomes: Outcomes

    @cached_property
    def by_definition(self) -> bool:
        """It is the logged agent on its own turns, so it cannot but agree."""
        tasks = self.outcomes.values()
        return self.arm.logged and all(t.turn and t.counted and t.mean == 1 for t in tasks)

    @cached_property
    def limits(self) -> Interval:
        tasks = self.outcomes.values()
        return reward_range(r for t in tasks for r in (t.floor, *(s.reward for s in t.scored)))


@dataclass(frozen=True)
class Gap:
    baseline: Side
    candidate: Side
    tasks: Outcomes
    """All that the candidate has to answer for, also those that a side lacks."""
    old: Outcomes
    new: Outcomes
    tail: float = TAIL

    @classmethod
    def between(cls, baseline: Side, candidate: Side) -> Self:
        """Logs as a baseline cover what they cover. Any other baseline's tasks all count."""
        sides = {"old": baseline, "new": candidate}
        logged = [key for key, side in sides.items() if side.arm.logged]
        paired = pair({key: side.outcomes for key, side in sides.items()}, logged)
        old, new = baseline.outcomes, paired.arms["new"]
        if baseline.arm.logged and not baseline.by_definition:
            covered = old if candidate.arm.logged else paired.arms["old"]
            old = {id: task for id, task in covered.items() if task.counted or task.outages}
        if len({baseline.arm.harness, candidate.arm.harness} - {None}) > 1:
            old = {id: _stopped_as_cut_off(task) for id, task in old.items()}
        extra = {} if logged else {i: t for i, t in candidate.outcomes.items() if i not in old}
        return cls(baseline, candidate, old | extra, old, new | extra)

    def only(self, tasks: Collection[str], tail: float = TAIL) -> Self:
        return replace(self, tasks={id: self.tasks[id] for id in tasks}, tail=tail)

    @cached_property
    def limits(self) -> Interval:
        return reward_range([*self.baseline.limits, *self.candidate.limits])

    @cached_property
    def units(self) -> list[Unit]:
        return units_of(self.tasks, {*self.baseline.arm.partial, *self.candidate.arm.partial})

    @cached_property
    def readings(self) -> dict[Unit, tuple[Reading, Reading]]:
        """The baseline's and the candidate's."""
        return {unit: (self._read(unit, True), self._read(unit, False)) for unit in self.units}

    @cached_property
    def gaps(self) -> dict[Unit, float]:
        """Where both sides were measured."""
        return {
            unit: new.measured - old.measured if abs(new.measured - old.measured) > TIE else 0.0
            for unit, (old, new) in self.readings.items()
            if old.measured is not None and new.measured is not None
        }

    @cached_property
    def measured(self) -> Mean | None:
        return self._mean(self.gaps)

    @cached_property
    def worst(self) -> Mean | None:
        return self._mean({u: new.worst - old.best for u, (old, new) in self.readings.items()})

    @cached_property
    def best(self) -> Mean | None:
        return self._mean({u: new.best - old.worst for u, (old, new) in self.readings.items()})

    @property
    def bounds(self) -> Interval | None:
        worst, best = (mean and mean.interval() for mean in (self.worst, self.best))
        return (worst[0], best[1]) if worst and best else None

    @property
    def baseline_mean(self) -> float | None:
        known = {
            u: old.measured for u, (old, _) in self.readings.items() if old.measured is not None
        }
        mean = mean_over(known, self.limits)
        return mean and mean.value

    def count(self, outcomes: Outcomes, what: Callable[[Outcome], int]) -> int:
        return sum(what(outcomes[id]) for id in self.tasks if id in outcomes)

    def difference(self) -> Difference:
        mean, gaps = self.measured, self.gaps.values()
        return Difference(
            name=self.candidate.name,
            mean=mean and mean.value,
            interval=mean and mean.interval(),
            tasks=len(gaps),
            groups=mean.groups if mean else 0,
            better=sum(gap > 0 for gap in gaps),
            worse=sum(gap < 0 for gap in gaps),
            bounds=self.bounds,
        )

    def _mean(self, gaps: dict[Unit, float]) -> Mean | None:
        low, high = self.limits
        old = (1.0, 1.0) if self.baseline.by_definition else self.limits
        mean = mean_over(gaps, (low - old[1], high - old[0]))
        return mean and replace(mean, tail=self.tail)

    def _read(self, unit: Unit, is_baseline: bool) -> Reading:
        side, outcomes = (self.baseline, self.old) if is_baseline else (self.candidate, self.new)
        limits = self.limits
        turns = [read_task(outcomes.get(id), limits, is_baseline) for id in unit.tasks]
        best = together((turn.best for turn in turns), limits)
        if unit.partial and not side.by_definition:
            return Reading(limits[0], None, best)
        known = [turn.measured for turn in turns if turn.measured is not None]
        measured = together(known, limits) if len(known) == len(turns) else None
        return Reading(together((turn.worst for turn in turns), limits), measured, best)


def _stopped_as_cut_off(task: Outcome) -> Outcome:
    """A limit on turns or time is part of the task only if both sides had it."""
    return replace(task, scored=[s._replace(cut_off=s.cut_off or s.stopped) for s in task.scored])


def read_task(task: Outcome | None, limits: Interval, is_baseline: bool) -> Reading:
    """A token limit may be all that holds a baseline back. A candidate is served with its own."""
    low, high = limits
    if task is None or not task.counted:
        return Reading(low, None, high)
    unknown = task.outages + (0 if is_baseline else task.unscored)
    worst = [low if each.unverified else each.reward for each in task.scored]
    best = [
        high if is_baseline and (each.cut_off or not each.in_context) else each.reward
        for each in task.scored
    ]
    excused = task.crashed_cut_off if is_baseline else 0
    worst += [task.floor] * task.crashed + [low] * unknown
    best += [task.floor] * (task.crashed - excused) + [high] * (unknown + excused)
    return Reading(math.fsum(worst) / len(worst), task.mean, math.fsum(best) / len(best))
