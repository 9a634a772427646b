"""Compare arms, wherever their rollouts come from."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from pentagym.analysis.comparing.arms import Arm, Outcomes, read_outcomes
from pentagym.analysis.comparing.notes import caveats
from pentagym.analysis.comparing.pairing import Paired, nothing_in_common, pair
from pentagym.analysis.comparing.regressions import worst_regressions
from pentagym.analysis.comparing.results import (
    AGREEMENT,
    Comparison,
    Difference,
    Interval,
    Measure,
    Result,
    ToolResult,
)
from pentagym.analysis.comparing.verdicts import Question
from pentagym.core.defaults import MARGIN
from pentagym.core.errors import InputError
from pentagym.core.limits import check_not_negative
from pentagym.core.suggest import unknown
from pentagym.rollout.estimates import Mean, mean_of

_TIE = 1e-9


def compare_arms(
    arms: Mapping[str, Arm],
    *,
    baseline: str | None = None,
    candidate: str | None = None,
    notes: Sequence[str] = (),
    margin: float = MARGIN,
) -> Comparison:
    """By default the baseline is the first arm, and the candidate the last of the others."""
    check_not_negative(margin=margin)
    baseline, candidate = _choose(list(arms), baseline, candidate)
    outcomes = {name: read_outcomes(arm) for name, arm in arms.items()}
    paired = pair_arms(arms, outcomes, baseline, candidate)
    found = compare_paired(paired, arms, baseline, candidate, margin)
    gaps = task_gaps(paired.arms[candidate], paired.arms[baseline])
    regressions = worst_regressions(gaps, paired, arms, baseline, candidate)
    return replace(found, regressions=regressions, notes=[*notes, *found.notes])


def compare_paired(
    paired: Paired, arms: Mapping[str, Arm], baseline: str, candidate: str, margin: float
) -> Comparison:
    """All but the regressions, so no rollout is read."""
    measure, limits = _measure(paired), _limits(paired)
    if margin >= limits[1] - limits[0]:
        raise InputError(f"Any model is within a margin of {margin:g}. For 5 points, give 0.05.")
    fixed = [name for name, arm in arms.items() if arm.logged and measure == AGREEMENT]
    ranges = {name: (1.0, 1.0) if name in fixed else limits for name in arms}
    results = {name: _result(name, paired, ranges[name], name in fixed) for name in arms}
    gaps = {name: task_gaps(paired.arms[name], paired.arms[baseline]) for name in arms}
    means = {name: _mean_gap(gaps[name], paired, ranges[name], ranges[baseline]) for name in arms}
    question = Question(measure, margin, results[baseline], results[candidate])
    priced = [name for name, arm in arms.items() if arm.prices and arm.prices.price_in is not None]
    return Comparison(
        measure=measure,
        baseline=baseline,
        candidate=candidate,
        margin=margin,
        verdict=question.answer(means[candidate]),
        tasks=len(paired.tasks),
        groups=len({task.group for task in paired.tasks.values()}),
        results=list(results.values()),
        differences=[_difference(n, gaps[n], means[n]) for n in arms if n != baseline],
        by_tool=_by_tool(paired),
        regressions=[],
        notes=list(caveats(measure, paired, list(results.values()), priced)),
    )


def _choose(names: list[str], baseline: str | None, candidate: str | None) -> tuple[str, str]:
    if len(names) < 2:
        raise InputError("Give two or more runs to compare.")
    for name in (baseline, candidate):
        if name is not None and name not in names:
            raise InputError(unknown("run named", name, names))
    baseline = baseline or next(name for name in names if name != candidate)
    if baseline == candidate:
        raise InputError(f"{baseline} cannot be both the baseline and the candidate.")
    return baseline, candidate or [name for name in names if name != baseline][-1]


def pair_arms(
    arms: Mapping[str, Arm], outcomes: Mapping[str, Outcomes], baseline: str, candidate: str
) -> Paired:
    paired = pair(outcomes, [name for name, arm in arms.items() if arm.logged])
    if paired.arms[baseline].keys().isdisjoint(paired.arms[candidate]):
        raise nothing_in_common(outcomes, paired.changed)
    return paired


def _rewards(paired: Paired) -> Iterator[float]:
    return (s.reward for arm in paired.arms.values() for task in arm.values() for s in task.scored)


def _measure(paired: Paired) -> Measure:
    are_turns = {task.logged_tools is not None for task in paired.tasks.values()}
    if not all(reward in (0, 1) for reward in _rewards(paired)) or len(are_turns) > 1:
        return "mean reward"
    return AGREEMENT if True in are_turns else "task success"


def _limits(paired: Paired) -> Interval:
    """Rewards are taken to run from 0 to 1, or as far beyond as any was seen."""
    rewards = {0.0, 1.0, *_rewards(paired)}
    return min(rewards), max(rewards)


def _result(name: str, paired: Paired, limits: Interval, by_definition: bool) -> Result:
    tasks = paired.arms[name].values()
    scored = [each for task in tasks for each in task.scored]
    mean = mean_of(((task.group, 1.0, task.mean) for task in tasks if task.scored), limits)
    fitting = ([each.reward for each in task.scored if each.in_context] for task in tasks)
    parts = defaultdict(list)
    for each in scored:
        for part, value in each.parts.items():
            parts[part].append(value)
    costs = [each.cost for each in scored if each.cost is not None]
    cost = math.fsum(costs) if costs and len(costs) == len(scored) else None
    successes = sum(each.reward >= 1 for each in scored)
    return Result(
        name=name,
        mean=mean.value if mean else None,
        interval=mean.interval() if mean and not by_definition else None,
        tasks=sum(bool(task.scored) for task in tasks),
        scored=len(scored),
        failed=sum(task.failed for task in tasks),
        unscored=sum(task.unscored for task in tasks),
        out_of_context=sum(not each.in_context for each in scored),
        mean_in_context=_average(fmean(rewards) for rewards in fitting if rewards),
        tasks_left_out=paired.left_out[name],
        parts={part: fmean(values) for part, values in parts.items()},
        cost=cost,
        cost_per_success=cost / successes if cost is not None and successes else None,
        by_definition=by_definition,
    )


def task_gaps(arm: Outcomes, baseline: Outcomes) -> dict[str, float]:
    both = (t for t in arm if t in baseline and arm[t].scored and baseline[t].scored)
    gaps = {task: arm[task].mean - baseline[task].mean for task in both}
    return {task: gap if abs(gap) > _TIE else 0.0 for task, gap in gaps.items()}


def _mean_gap(gaps: dict[str, float], paired: Paired, own: Interval, base: Interval) -> Mean | None:
    grouped = ((paired.tasks[task].group, 1.0, gap) for task, gap in gaps.items())
    return mean_of(grouped, (own[0] - base[1], own[1] - base[0]))


def _difference(name: str, gaps: dict[str, float], mean: Mean | None) -> Difference:
    if mean is None:
        return Difference(name, None, None, 0, 0, 0, 0)
    better, worse = sum(gap > 0 for gap in gaps.values()), sum(gap < 0 for gap in gaps.values())
    return Difference(name, mean.value, mean.interval(), len(gaps), mean.groups, better, worse)


def _by_tool(paired: Paired) -> list[ToolResult]:
    tasks_of = defaultdict(list)
    for task in paired.tasks:
        for tool in _tools_for(task, paired) or ["(no tool)"]:
            tasks_of[tool].append(task)
    if list(tasks_of) == ["(no tool)"]:
        return []

    def mean(arm: Outcomes, tasks: list[str]) -> float | None:
        return _average(arm[task].mean for task in tasks if task in arm and arm[task].scored)

    return [
        ToolResult(tool, len(tasks), {name: mean(arm, tasks) for name, arm in paired.arms.items()})
        for tool, tasks in sorted(tasks_of.items(), key=lambda item: (-len(item[1]), item[0]))
    ]


def _tools_for(task: str, paired: Paired) -> frozenset[str]:
    """A live task does not say which tools it needs, so the best attempt at it stands for that."""
    if (logged := paired.tasks[task].logged_tools) is not None:
        return frozenset(logged)
    attempts = [each for arm in paired.arms.values() if task in arm for each in arm[task].scored]
    return max(attempts, key=lambda each: each.reward).tools if attempts else frozenset()


def _average(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
