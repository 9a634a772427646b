"""Compare arms, wherever their rollouts come from, and pick the worst regressions to show."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from statistics import fmean

from pentagym.analysis.compare.arms import (
    Arm,
    Outcome,
    Outcomes,
    Paired,
    conversation_score,
    each_task,
    mean_over,
    nothing_in_common,
    pair,
    read_outcomes,
    units_of,
)
from pentagym.analysis.compare.differences import TIE, PairedDifference, Side, self_agreement
from pentagym.analysis.compare.formatting import Figures
from pentagym.analysis.compare.notes import (
    call_type_notes,
    caveats,
    cost_ratios,
    costs_text,
    currency,
)
from pentagym.analysis.compare.pictures import Illustrated
from pentagym.analysis.compare.results import (
    AGREEMENT,
    Attempt,
    CallTypeResult,
    Comparison,
    Measure,
    Regression,
    Replayed,
    Result,
    ToolResult,
)
from pentagym.analysis.compare.verdicts import Question
from pentagym.core.defaults import MARGIN
from pentagym.core.errors import InputError, unknown
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.core.settings import check_not_negative
from pentagym.core.task import Share
from pentagym.runs.cost.prices import Cost, add_costs
from pentagym.runs.logs.replays import ReplaySummary
from pentagym.runs.logs.turns import logged_reply, logged_turn
from pentagym.runs.statistics import TAIL, Interval, Mean, mean_of, reward_range
from pentagym.runs.summary import cost_fields

_SHOWN_REGRESSIONS = 5
_SHOWN_CHARACTERS = 600
_SHOWN_STEPS = 12


_SHOWN_CALL_TYPES = 10
_SHOWN_MODELS = 3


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
    found = compare_paired(paired, arms, outcomes, baseline, candidate, margin)
    differences = task_differences(paired.arms[candidate], paired.arms[baseline])
    regressions = _worst_regressions(differences, paired, arms, baseline, candidate)
    return replace(found, regressions=regressions, notes=[*notes, *found.notes])


def pair_arms(
    arms: Mapping[str, Arm], outcomes: Mapping[str, Outcomes], baseline: str, candidate: str
) -> Paired:
    """Pair the arms' tasks, and set the reward that a crash counts as, which all arms share."""
    tasks = [task for arm in outcomes.values() for task in arm.values()]
    floor, _ = reward_range(each.reward for task in tasks for each in task.scored)
    for task in tasks:
        task.floor = floor if task.crashed else 0.0
    paired = pair(outcomes, [name for name, arm in arms.items() if arm.logged])
    if paired.arms[baseline].keys().isdisjoint(paired.arms[candidate]):
        raise nothing_in_common(outcomes, paired.changed)
    return paired


def compare_paired(
    paired: Paired,
    arms: Mapping[str, Arm],
    outcomes: Mapping[str, Outcomes],
    baseline: str,
    candidate: str,
    margin: float,
) -> Comparison:
    """A comparison without its regressions, so no rollout is read."""
    sides = {name: Side(name, arm, outcomes[name]) for name, arm in arms.items()}
    limits = reward_range(end for side in sides.values() for end in side.limits)
    if margin >= limits[1] - limits[0]:
        raise InputError(f"Any model is within a margin of {margin:g}. For 5 points, give 0.05.")
    measure = _measure(paired, limits)
    results = {name: _result(side, paired, limits) for name, side in sides.items()}
    differences = {
        name: PairedDifference.between(sides[baseline], sides[name])
        for name in arms
        if name != baseline
    }
    question = Question(measure, margin, differences[candidate])
    both = results[baseline], results[candidate]
    ratios = cost_ratios(*both)
    call_types, kinds = _by_call_type(question, sides)
    notes = caveats(measure, paired, list(results.values()), arms)
    return Comparison(
        measure=measure,
        baseline=baseline,
        candidate=candidate,
        margin=margin,
        verdict=question.answer(costs_text(Figures(measure), *both), call_types),
        tasks=len(paired.tasks),
        groups=len({(task.share, task.group) for task in paired.tasks.values()}),
        results=list(results.values()),
        differences=[diff.difference() for diff in differences.values()],
        by_tool=_by_tool(paired),
        regressions=[],
        notes=[*notes, *call_type_notes(call_types, kinds)],
        unit="conversation" if all(task.turn for task in paired.tasks.values()) else "task",
        call_types=call_types,
        self_agreement=self_agreement(question.diff),
        cost_ratio=ratios[0] if ratios and ratios[0] == ratios[1] else None,
        currency=currency(results.values()),
    )


def task_differences(arm: Outcomes, baseline: Outcomes) -> dict[str, float]:
    both = (t for t in arm if t in baseline and arm[t].counted and baseline[t].counted)
    differences = {task: arm[task].mean - baseline[task].mean for task in both}
    return {task: diff if abs(diff) > TIE else 0.0 for task, diff in differences.items()}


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


def _measure(paired: Paired, limits: Interval) -> Measure:
    are_turns = {task.turn is not None for task in paired.tasks.values()}
    if are_turns == {True} and limits == (0, 1):
        return AGREEMENT
    tasks = (task for arm in paired.arms.values() for task in arm.values())
    binary = all(each.reward in (0, 1) for task in tasks for each in task.scored)
    return "task success" if binary and are_turns == {False} else "mean reward"


def _result(side: Side, paired: Paired, limits: Interval) -> Result:
    outcomes = paired.arms[side.name]
    tasks = outcomes.values()
    scored = [each for task in tasks for each in task.scored]
    mean = _mean(outcomes, limits)
    fitting = {
        i: replace(t, scored=[s for s in t.scored if s.in_context]) for i, t in outcomes.items()
    }
    in_context = mean if all(s.in_context for s in scored) else _mean(fitting, limits)
    parts = defaultdict(list)
    for each in scored:
        for part, value in each.parts.items():
            parts[part].append(value)
    means = {part: fmean(values) for part, values in parts.items()}
    costed = [task for task in tasks if not (task.turn and task.turn.from_history)]
    cost = reduce(add_costs, [Cost(), *(task.cost for task in costed)]) or Cost()
    successes = sum(each.reward >= 1 for task in costed for each in task.scored)
    return Result(
        name=side.name,
        mean=mean and mean.value,
        interval=mean.interval() if mean and not side.by_definition else None,
        tasks=sum(bool(task.counted) for task in tasks),
        scored=len(scored),
        failed=sum(task.crashed + task.outages for task in tasks),
        crashed=sum(task.crashed for task in tasks),
        unscored=sum(task.unscored for task in tasks),
        out_of_context=sum(not each.in_context for each in scored),
        mean_in_context=in_context and in_context.value,
        tasks_left_out=paired.left_out[side.name],
        parts=means,
        **cost_fields(cost),
        costed=sum(task.counted for task in costed),
        cost_per_success=cost.amount / successes if cost.amount is not None and successes else None,
        by_definition=side.by_definition,
        model=side.arm.model or _logged_models(tasks),
        folder=side.arm.folder,
        conversations=_conversations(side, outcomes, limits, verified=False),
        conversations_verified=_conversations(side, outcomes, limits, verified=True),
        unverified=sum(each.unverified for each in scored),
        replay=None if side.arm.logged else _replayed(outcomes, means, limits),
    )


def _replayed(outcomes: Outcomes, parts: dict[str, float], limits: Interval) -> Replayed | None:
    if not any(task.replayed for task in outcomes.values()):
        return None
    at_best = {
        id: replace(task, scored=[s._replace(reward=s.upper or s.reward) for s in task.scored])
        for id, task in outcomes.items()
    }
    lower, upper = _mean(outcomes, limits), _mean(at_best, limits)
    assert lower and upper
    found = ReplaySummary.of(parts)
    rates = (found.miss_rate, found.off_log) if found else (None, None)
    return Replayed(lower.value, upper.value, *rates)


def _mean(outcomes: Outcomes, limits: Interval) -> Mean | None:
    known = {id: task for id, task in outcomes.items() if task.counted}
    tasks = {unit: known[unit.tasks[0]] for unit in each_task(known)}
    sizes = Counter[Share]()
    for unit, task in tasks.items():
        sizes[unit.share] += task.counted
    each = {share: share.weight / size if len(sizes) > 1 else 1.0 for share, size in sizes.items()}
    values = (((u.share, u.group), t.counted * each[u.share], t.mean) for u, t in tasks.items())
    return mean_of(values, limits)


def _conversations(
    side: Side, outcomes: Outcomes, limits: Interval, *, verified: bool
) -> float | None:
    """The mean score of the conversations that have a score for every turn."""

    def reward(task: Outcome) -> float:
        doubted = (each.reward - limits[0] for each in task.scored if verified and each.unverified)
        return task.mean - sum(doubted) / task.counted

    turns = {id: task for id, task in side.outcomes.items() if task.turn}
    whole = {
        unit: conversation_score((reward(turns[id]) for id in unit.tasks), limits)
        for unit in units_of(turns, set(side.arm.partial))
        if not unit.partial and all(id in outcomes and turns[id].counted for id in unit.tasks)
    }
    mean = mean_over(whole, limits)
    return mean and mean.value


def _logged_models(tasks: Iterable[Outcome]) -> str | None:
    names = [name for name, _ in Counter(task.model for task in tasks if task.model).most_common()]
    more = f" and {len(names) - _SHOWN_MODELS:,} more" if len(names) > _SHOWN_MODELS else ""
    return ", ".join(names[:_SHOWN_MODELS]) + more or None


def _by_call_type(
    question: Question, sides: Mapping[str, Side]
) -> tuple[list[CallTypeResult], int]:
    """Results for the commonest call types and any that fall short, and the number of types.

    The commonest types split one chance of a false verdict among them (Bonferroni).
    """
    tasks_of = defaultdict(list)
    for id, task in question.diff.tasks.items():
        if task.turn and task.turn.call_type:
            tasks_of[task.turn.call_type].append(id)
    names = sorted(tasks_of, key=lambda name: (-len(tasks_of[name]), name))
    shown, rest = names[:_SHOWN_CALL_TYPES], names[_SHOWN_CALL_TYPES:]

    def row(name: str, among: int) -> CallTypeResult:
        tasks = tasks_of[name]
        diff = question.diff.only(tasks, TAIL / among)
        means = {run: _mean_on(side.outcomes, tasks) for run, side in sides.items()}
        verdict = replace(question, diff=diff).answer()
        return CallTypeResult(name, len(tasks), len(diff.units), means, diff.difference(), verdict)

    rare = (row(name, len(names)) for name in rest)
    short = [each for each in rare if each.verdict.decision == "do not switch"]
    return [*(row(name, len(shown)) for name in shown), *short], len(names)


def _by_tool(paired: Paired) -> list[ToolResult]:
    tasks_of = defaultdict(list)
    for task in paired.tasks:
        for tool in _tools_for(task, paired) or ["(no tool)"]:
            tasks_of[tool].append(task)
    if list(tasks_of) == ["(no tool)"]:
        return []

    return [
        ToolResult(tool, len(tasks), {n: _mean_on(arm, tasks) for n, arm in paired.arms.items()})
        for tool, tasks in sorted(tasks_of.items(), key=lambda item: (-len(item[1]), item[0]))
    ]


def _tools_for(task: str, paired: Paired) -> frozenset[str]:
    """A live task does not say which tools it needs, so the best attempt at it stands for that."""
    if turn := paired.tasks[task].turn:
        return frozenset(turn.tools)
    attempts = [each for arm in paired.arms.values() if task in arm for each in arm[task].scored]
    return max(attempts, key=lambda each: each.reward).tools if attempts else frozenset()


def _mean_on(arm: Outcomes, tasks: list[str]) -> float | None:
    means = [arm[task].mean for task in tasks if task in arm and arm[task].counted]
    return fmean(means) if means else None


def _worst_regressions(
    differences: Mapping[str, float],
    paired: Paired,
    arms: Mapping[str, Arm],
    baseline: str,
    candidate: str,
) -> list[Regression]:
    """For each of the worst tasks, the baseline's best rollout beside the candidate's worst."""
    tasks = _worst(differences, paired, candidate)
    best, worst = _pick(arms[baseline], tasks, 1), _pick(arms[candidate], tasks, -1)
    from_logs = arms[baseline].logged or arms[candidate].logged

    def regression(id: str) -> Regression:
        task = worst[id].task
        logged = [logged_reply(task)] if logged_turn(task) and not from_logs else []
        return Regression(
            task_id=id,
            prompt=(_steps(task.messages[-1:]) or [("user", "")])[-1],
            logged=_steps(logged),
            baseline=_attempt(best[id], paired.arms[baseline][id].mean),
            candidate=_attempt(worst[id], paired.arms[candidate][id].mean),
        )

    return [regression(id) for id in tasks]


def _worst(differences: Mapping[str, float], paired: Paired, candidate: str) -> list[str]:
    """Among equal losses, those with a reply to look at come first, each from another group."""
    seen: Counter[tuple[bool, str]] = Counter()
    ranks = {}
    for task in sorted(task for task, diff in differences.items() if diff < 0):
        outcome = paired.arms[candidate][task]
        unanswered = not (outcome.crashed or any(each.in_context for each in outcome.scored))
        seen[unanswered, outcome.group] += 1
        ranks[task] = differences[task], unanswered, seen[unanswered, outcome.group], task
    return sorted(ranks, key=ranks.__getitem__)[:_SHOWN_REGRESSIONS]


def _pick(arm: Arm, tasks: Collection[str], sign: int) -> dict[str, Rollout]:
    found: dict[str, Rollout] = {}
    for rollout in arm.rollouts if tasks else ():
        if rollout.task.id in tasks and (rollout.reward is not None or rollout.crashed):
            held = found.setdefault(rollout.task.id, rollout)
            if sign * _rank(rollout) > sign * _rank(held):
                found[rollout.task.id] = rollout
    return found


def _rank(rollout: Rollout) -> float:
    return -math.inf if rollout.reward is None else rollout.reward


def _attempt(rollout: Rollout, mean: float) -> Attempt:
    turns = rollout.branch(len(rollout.turns) - 1) if rollout.turns else []
    steps = _steps(rollout.messages[len(turns[0].inputs) :] if turns else [])
    if (extra := len(steps) - _SHOWN_STEPS) > 1:
        steps[_SHOWN_STEPS // 2 : -_SHOWN_STEPS // 2] = [("left out", f"{extra:,} messages")]
    return Attempt(mean, rollout.status.value, steps)


def _steps(messages: Iterable[Message]) -> list[tuple[str, str]]:
    return [step for message in messages for step in _parts(message)]


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    who = "tool result" if message.role == "tool" else message.role
    if message.media:
        text = "\n".join(p if isinstance(p, str) else f"[{p.label}]" for p in message.parts)
        yield who, Illustrated.of(_shortened(text), message.images)
    elif message.content or not message.tool_calls:
        yield who, _shortened(message.content)
    for call in message.tool_calls:
        yield "tool call", _shortened(f"{call.name}({call.arguments})")


def _shortened(text: str) -> str:
    extra = len(text) - _SHOWN_CHARACTERS
    return f"{text[:_SHOWN_CHARACTERS]} [{extra:,} more characters]" if extra > 40 else text
