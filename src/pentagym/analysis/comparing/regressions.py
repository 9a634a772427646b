"""The tasks on which the candidate lost most, with what each side did."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from pentagym.analysis.comparing.arms import Arm
from pentagym.analysis.comparing.pairing import Paired
from pentagym.analysis.comparing.results import Attempt, Regression
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.rollout.logged_turns import logged_reply, logged_turn

_SHOWN = 5
_CHARACTERS = 600
_STEPS = 12


def worst_regressions(
    gaps: Mapping[str, float],
    paired: Paired,
    arms: Mapping[str, Arm],
    baseline: str,
    candidate: str,
) -> list[Regression]:
    """The baseline's best rollout of each stands beside the candidate's worst."""
    tasks = _worst(gaps, paired, candidate)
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


def _worst(gaps: Mapping[str, float], paired: Paired, candidate: str) -> list[str]:
    """Among equal losses, those with a reply to look at come first, each from another group."""
    seen: Counter[tuple[bool, str]] = Counter()
    ranks = {}
    for task in (task for task, gap in gaps.items() if gap < 0):
        outcome = paired.arms[candidate][task]
        unanswered = not (outcome.crashed or any(each.in_context for each in outcome.scored))
        seen[unanswered, outcome.group] += 1
        ranks[task] = gaps[task], unanswered, seen[unanswered, outcome.group], task
    return sorted(ranks, key=ranks.__getitem__)[:_SHOWN]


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
    if (extra := len(steps) - _STEPS) > 1:
        steps[_STEPS // 2 : -_STEPS // 2] = [("left out", f"{extra:,} messages")]
    return Attempt(mean, rollout.status.value, steps)


def _steps(messages: Iterable[Message]) -> list[tuple[str, str]]:
    return [(who, _shortened(text)) for message in messages for who, text in _parts(message)]


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    if message.content or not message.tool_calls:
        yield "tool result" if message.role == "tool" else message.role, message.content
    for call in message.tool_calls:
        yield "tool call", f"{call.name}({call.arguments})"


def _shortened(text: str) -> str:
    extra = len(text) - _CHARACTERS
    return f"{text[:_CHARACTERS]} [{extra:,} more characters]" if extra > 40 else text
