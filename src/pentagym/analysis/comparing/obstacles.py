"""Why two runs allow no verdict, and what is in doubt when they do. Each names its cure."""

from collections.abc import Iterator
from itertools import chain

from pentagym.analysis.comparing.figures import counted
from pentagym.analysis.comparing.gaps import Gap, Side

# A reward may pay a little for the format alone.
_NO_SUCCESS = 0.25
_OTHER_SCALE = 2
_MANY_STOPPED = 0.2


def obstacles(gap: Gap) -> list[str]:
    return [*_unfinished(gap), *_other_rewards(gap.baseline, gap.candidate)]


def baseline_fault(gap: Gap, margin: float) -> str | None:
    return next(chain(_cut_off(gap, margin), _stopped(gap), _never_succeeds(gap)), None)


def wrong_tasks(gap: Gap) -> Iterator[str]:
    """Why doing well on these tasks says little about the others."""
    for side in (gap.candidate, gap.baseline):
        if side.arm.training_side:
            yield (
                f"{side.name} was run on the training tasks, which a model may know by heart, so "
                'it cannot give "switch". Evaluate on the held-out ones.'
            )
        if side.arm.limit:
            yield (
                f"{side.name} was run on only the first {side.arm.limit:,} tasks, which are no "
                'random sample, so it cannot give "switch". Evaluate without a limit.'
            )


def doubts(gap: Gap, task: str) -> Iterator[str]:
    """All that counts one way for "switch" and the other way for "do not switch"."""
    for side, outcomes in ((gap.candidate, gap.new), (gap.baseline, gap.old)):
        if outages := gap.count(outcomes, lambda each: each.outages):
            total = outages + gap.count(outcomes, lambda each: each.counted)
            cure = "" if side.arm.logged else " Resuming the evaluation tries them again."
            yield f"{outages:,} of {total:,} rollouts of {side.name} failed in outages.{cure}"
        if missing := sum(id not in outcomes for id in gap.tasks):
            yield f"{side.name} lacks {counted(missing, task)}. Evaluate both on the same ones."
    if unscored := gap.count(gap.new, lambda each: each.unscored):
        yield f"{gap.candidate.name} has {counted(unscored, 'rollout')} without a score."
    if cut := gap.count(gap.old, lambda each: each.cut_off):
        yield f"{gap.baseline.name} was cut off in {counted(cut, 'rollout')}. {_more_room(gap)}"
    if partial := sum(unit.partial for unit in gap.units):
        yield (
            f"Only some turns were evaluated in {counted(partial, 'conversation')}. Evaluate "
            "whole conversations."
        )


def has_logged_scores(side: Side) -> bool:
    return side.arm.logged and side.arm.reward is None and not side.by_definition


def _unfinished(gap: Gap) -> Iterator[str]:
    for side, other in ((gap.baseline, gap.candidate), (gap.candidate, gap.baseline)):
        if side.arm.unfinished:
            yield (
                f"{side.name} is unfinished, and the tasks that it lacks may be the hard ones. "
                f"{side.arm.unfinished}"
            )
        elif side.arm.limit and not other.arm.logged and len(side.outcomes) < len(other.outcomes):
            yield (
                f"{side.name} was run with --limit {side.arm.limit}, and {other.name} on "
                f"{len(other.outcomes):,} tasks. Resume {side.name} on as many."
            )


def _other_rewards(old: Side, new: Side) -> Iterator[str]:
    cure = "`pentagym rescore` can give them one reward."
    if len({old.arm.reward, new.arm.reward} - {None}) > 1:
        yield f"{old.name} and {new.name} were scored by different rewards. {cure}"
    elif len({old.arm.logged_score, new.arm.logged_score} - {None}) > 1:
        names = f"{old.arm.logged_score} and {new.arm.logged_score}"
        yield f"The logs have different scores, {names}. {cure}"
    elif (has_logged_scores(old) or has_logged_scores(new)) and _scales_differ(old, new):
        ranges = (f"{s.name} {s.limits[0]:g} to {s.limits[1]:g}" for s in (old, new))
        yield f"The logged scores are on another scale ({', '.join(ranges)}). {cure}"


def _scales_differ(old: Side, new: Side) -> bool:
    narrow, wide = sorted(side.limits[1] - side.limits[0] for side in (old, new))
    return narrow == 1 < wide or wide > _OTHER_SCALE * narrow


def _cut_off(gap: Gap, margin: float) -> Iterator[str]:
    cut, total = gap.count(gap.old, lambda t: t.cut_off), gap.count(gap.old, lambda t: t.counted)
    if cut > margin / (gap.limits[1] - gap.limits[0]) * total:
        yield (
            f"{cut:,} of {total:,} rollouts of {gap.baseline.name} were cut off at a limit or the "
            f"end of the context, so the baseline was not measured. {_more_room(gap)}"
        )


def _more_room(gap: Gap) -> str:
    if gap.count(gap.old, lambda task: sum(s.stopped and s.cut_off for s in task.scored)):
        return "It ran out of turns or time. Evaluate both with one harness, and higher limits."
    return "Evaluate it with a higher --max-tokens."


def _stopped(gap: Gap) -> Iterator[str]:
    """A few failures at a limit that both sides have are normal, and so is success at it."""
    low, high = gap.limits
    poor = low + _NO_SUCCESS * (high - low)
    failed = gap.count(gap.old, lambda t: sum(s.stopped and s.reward <= poor for s in t.scored))
    total = gap.count(gap.old, lambda task: task.counted)
    if failed > _MANY_STOPPED * total and not gap.baseline.arm.logged:
        yield (
            f"{failed:,} of {total:,} rollouts of {gap.baseline.name} were cut off when they ran "
            "out of turns or time, so the baseline was not measured. Raise the harness's limits."
        )


def _never_succeeds(gap: Gap) -> Iterator[str]:
    (low, high), tasks = gap.limits, [gap.old[id] for id in gap.tasks if id in gap.old]
    best = max((each.reward for task in tasks for each in task.scored), default=low)
    if best < 1 and best - low <= _NO_SUCCESS * (high - low) and any(t.counted for t in tasks):
        yield (
            f"{gap.baseline.name} never succeeds (its best reward is {best:g}), so matching it "
            "shows nothing. Check the reward with `pentagym check`, or choose another baseline."
        )
