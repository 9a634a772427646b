"""What a margin applies to: a task, or a logged conversation with all its turns."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from pentagym.analysis.comparing.arms import Outcomes
from pentagym.core.shares import Share
from pentagym.rollout.estimates import Interval, Mean, mean_of


@dataclass(slots=True, eq=False)
class Unit:
    group: str
    """Units that share one are not independent."""
    share: Share
    partial: bool = False
    """Some of its turns were not evaluated."""
    tasks: list[str] = field(default_factory=list)


def each_task(tasks: Outcomes) -> list[Unit]:
    return [Unit(task.group, task.share, tasks=[id]) for id, task in tasks.items()]


def units_of(tasks: Outcomes, partial: Collection[str] = ()) -> list[Unit]:
    units: dict[object, Unit] = {}
    for id, task in tasks.items():
        key = (task.share, task.turn.conversation) if task.turn else id
        if key not in units:
            is_partial = task.turn is not None and task.turn.conversation in partial
            units[key] = Unit(task.group, task.share, is_partial)
        units[key].tasks.append(id)
    return list(units.values())


def together(rewards: Iterable[float], limits: Interval) -> float:
    """The chance that every turn agrees. For rewards that are no chances, the lowest."""
    return math.prod(rewards) if limits == (0, 1) else min(rewards)


def mean_over(values: Mapping[Unit, float], limits: Interval) -> Mean | None:
    """Each environment of a mixture has its weight, however many units it has."""
    sizes = Counter(unit.share for unit in values)
    weights = {s: s.weight / size if len(sizes) > 1 else 1.0 for s, size in sizes.items()}
    return mean_of((((u.share, u.group), weights[u.share], v) for u, v in values.items()), limits)
