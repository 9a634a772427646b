"""The logged agent's agreement with itself, where the logs repeat a task."""

import math
from dataclasses import replace
from statistics import fmean

from pentagym.analysis.comparing.arms import Outcomes
from pentagym.analysis.comparing.gaps import Gap, read_task
from pentagym.analysis.comparing.results import SelfAgreement
from pentagym.analysis.comparing.units import Unit, each_task, mean_over, units_of


def self_agreement(tasks: Outcomes) -> SelfAgreement | None:
    if not (known := _repeated(tasks)):
        return None
    units = units_of({id: tasks[id] for id in known})
    whole = fmean(math.prod(known[id] for id in unit.tasks) for unit in units)
    return SelfAgreement(len(known), fmean(known.values()), len(units), whole)


def misses_bar(gap: Gap, margin: float) -> bool:
    """Whether the logged agent would itself fall short of the baseline by more than the margin.

    A turn that no repeat reaches is taken to go like the others.
    """
    known, baseline = _repeated(gap.tasks), gap.baseline_mean
    if not known or baseline is None:
        return False
    usual = fmean(known.values())
    chances = {unit: math.prod(known.get(id, usual) for id in unit.tasks) for unit in gap.units}
    own = mean_over(chances, (0.0, 1.0))
    return own is not None and own.value < baseline - margin


def is_below_repeats(gap: Gap, margin: float) -> bool:
    """Whether, on the turns that repeats reach, the candidate at best is short of the repeats.

    Hardly a long conversation is repeated whole, so a shortfall per turn counts too.
    """
    known = _repeated(gap.tasks)
    best = {id: read_task(gap.new.get(id), gap.limits, False).best for id in known}

    def is_short(units: list[Unit]) -> bool:
        gaps = {
            unit: math.prod(best[id] for id in unit.tasks) - math.prod(known[i] for i in unit.tasks)
            for unit in units
        }
        mean = mean_over(gaps, (-1.0, 1.0))
        interval = mean and replace(mean, tail=gap.tail / 2).interval()
        return interval is not None and interval[1] < -margin

    repeated = gap.only(known)
    return is_short(repeated.units) or is_short(each_task(repeated.tasks))


def _repeated(tasks: Outcomes) -> dict[str, float]:
    shares = {id: task.turn.self_agreement for id, task in tasks.items() if task.turn}
    return {id: share for id, share in shares.items() if share is not None}
