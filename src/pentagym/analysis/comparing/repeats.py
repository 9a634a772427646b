"""The logged agent's agreement with itself, where the logs repeat a task."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from pentagym.analysis.comparing.gaps import Gap, read_task
from pentagym.analysis.comparing.results import SelfAgreement
from pentagym.analysis.comparing.units import Unit, each_task, mean_over
from pentagym.rollout.estimates import mean_of

# Logs without repeats are taken to be steady. A few repeats move that only as far as they would
# outweigh this many tasks that agree.
_STEADY_TASKS = 5


def self_agreement(gap: Gap) -> SelfAgreement | None:
    if not (known := _repeated(gap)):
        return None
    units = gap.only(known).units
    whole = fmean(math.prod(known[id] for id in unit.tasks) for unit in units)
    return SelfAgreement(len(known), fmean(known.values()), len(units), whole, _is_judged(gap))


def misses_bar(gap: Gap, margin: float) -> bool:
    """Whether the logged agent would itself fall short of the baseline by more than the margin.

    A turn that no repeat reaches is taken to go like the others, as far as they show it.
    """
    known, baseline = _repeated(gap), gap.baseline_mean
    if not known or baseline is None:
        return False
    usual, _ = _elsewhere(gap, known)
    chances = {unit: math.prod(known.get(id, usual) for id in unit.tasks) for unit in gap.units}
    own = mean_over(chances, (0.0, 1.0))
    return own is not None and own.value < baseline - margin


def is_below_repeats(gap: Gap, margin: float) -> bool:
    """Whether the candidate at best is short of the repeats.

    Hardly a long conversation is repeated whole, so a shortfall per turn counts too. So does one
    that takes in the tasks without repeats, at the least agreement that the repeats allow.
    """
    known = _repeated(gap)
    repeated, (_, least) = {gap.tasks[id].group for id in known}, _elsewhere(gap, known)
    alone = {id: least for id, task in gap.tasks.items() if task.group not in repeated}
    bar = known | alone
    best = {id: read_task(gap.new.get(id), gap.limits, False).best for id in bar}
    tests = [gap.only(known).units, each_task(gap.only(known).tasks)]
    tests += [each_task(gap.only(bar).tasks)] if alone else []

    def is_short(units: list[Unit]) -> bool:
        gaps = {
            unit: math.prod(best[id] for id in unit.tasks) - math.prod(bar[i] for i in unit.tasks)
            for unit in units
        }
        mean = mean_over(gaps, (-1.0, 1.0))
        interval = mean and replace(mean, tail=gap.tail / len(tests)).interval()
        return interval is not None and interval[1] < -margin

    return any(map(is_short, tests))


def _elsewhere(gap: Gap, known: Mapping[str, float]) -> tuple[float, float]:
    """The likely and the least agreement on a turn that no repeat reaches."""
    by_task = defaultdict(list)
    for id, share in known.items():
        by_task[gap.tasks[id].group].append(share)
    shares = [*map(fmean, by_task.values()), *[1.0] * _STEADY_TASKS]
    mean = mean_of(((n, 1.0, share) for n, share in enumerate(shares)), (0.0, 1.0))
    interval = mean and mean.interval()
    # One task says nothing about the others.
    return (mean.value, interval[0]) if mean and interval and len(by_task) > 1 else (1.0, 1.0)


def _is_judged(gap: Gap) -> bool:
    return any(each.judged for task in gap.new.values() for each in task.scored)


def _repeated(gap: Gap) -> dict[str, float]:
    """A judge that read the candidate's prose might have rejected the repeats' too."""
    judged, shares = _is_judged(gap), {}
    for id, task in gap.tasks.items():
        if task.turn and (share := task.turn.self_agreement) is not None:
            exact = task.turn.exact_self_agreement
            shares[id] = exact if judged and exact is not None else share
    return shares
