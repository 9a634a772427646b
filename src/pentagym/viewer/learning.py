"""What training made of a task's samples: their advantages, and whether each was trained on."""

from collections import Counter
from dataclasses import dataclass

from pentagym.core.rollout import Rollout, Score
from pentagym.trainer.algorithms import GRPO, PRESETS
from pentagym.viewer.facts import algorithm_name
from pentagym.viewer.folders import Run
from pentagym.viewer.queries import Line


@dataclass(frozen=True)
class Lesson:
    advantages: dict[int, float]
    """By sample. An outage has none."""
    note: str


def lesson(run: Run, rollout: Rollout, lines: list[Line], floor: float) -> Lesson:
    """Advantages are not stored, so they are worked out again by the run's own algorithm."""
    lines = [line._replace(reward=floor) if line.crashed else line for line in lines]
    if not _is_training(run, rollout):
        note = "This was not trained on. The advantages are those that GRPO would give."
        return Lesson(_advantages(GRPO.name, run, rollout, lines), note)
    name, size = str(run.settings.get("algorithm", GRPO.name)), run.settings.get("samples")
    if own := run.settings.get("advantage"):
        function = str(own).partition(" ")[0]
        said = f"Your function {function} made this run's advantages."
        return Lesson({}, f"{said} They are not stored, and the viewer runs none of your code.")
    if name not in PRESETS:
        return Lesson({}, f"This version does not know how {name} makes advantages.")
    note = f"Advantages are by {algorithm_name(name)}, as in this run."
    if run.settings.get("teacher"):
        note += " The teacher's term for each token comes on top, and is not stored."
    sizes = Counter(_group(run, line.sample) for line in lines)
    if len(sizes) > 1:
        note += f" The task was drawn more than once: each {size} samples are a group."
    whole = [line for line in lines if size in (None, sizes[_group(run, line.sample)])]
    if len(whole) < len(lines):
        note += f" A group has none until all {size} of its samples are in."
    return Lesson(_advantages(name, run, rollout, whole), note)


def trained(run: Run, rollout: Rollout, advantages: dict[int, float]) -> tuple[bool | None, str]:
    """Whether its sampled tokens were, and why. None where the folder does not say."""
    settings, advantage = run.settings, advantages.get(rollout.sample)
    if not _is_training(run, rollout):
        return False, "No token was trained on: this rollout is not from a training step."
    if rollout.reward is None and not rollout.crashed:
        return False, "No token was trained on: a failed rollout is left out."
    if run.step < (rollout.step or 0) and not settings.get("max_staleness"):
        return False, "No token has been trained on yet: this step has not been taken."
    preset = PRESETS.get(str(settings.get("algorithm")), GRPO)
    # With these in the loss, a rollout with no advantage has a gradient too.
    terms = settings.get("kl") or settings.get("entropy")
    always = settings.get("teacher") or (terms and not preset.resamples)
    if advantage is None and not always:
        return None, "The sampled tokens were trained on unless the advantage was 0."
    if not always and not advantage and not (terms and _any_in_group(run, rollout, advantages)):
        return False, "No token was trained on: the advantage is 0."
    if settings.get("max_staleness"):
        unless = "unless this group went stale, or no step has taken it"
        return None, f"The sampled tokens were trained on, {unless}."
    return True, "The sampled tokens were trained on, and no others."


def _any_in_group(run: Run, rollout: Rollout, advantages: dict[int, float]) -> bool:
    own = _group(run, rollout.sample)
    return any(value for sample, value in advantages.items() if _group(run, sample) == own)


def _group(run: Run, sample: int) -> int:
    """A task that a step draws again numbers its samples on."""
    size = run.settings.get("samples")
    return sample // size if run.kind == "train" and isinstance(size, int) and size else 0


def _is_training(run: Run, rollout: Rollout) -> bool:
    return run.kind == "train" and rollout.phase == "train"


def _advantages(name: str, run: Run, like: Rollout, lines: list[Line]) -> dict[int, float]:
    """The presets read only rewards."""
    groups: dict[int, list[Rollout]] = {}
    for line in lines:
        score = None if line.reward is None else Score(line.reward)
        group = _group(run, line.sample)
        groups.setdefault(group, []).append(Rollout(like.task, line.sample, score=score))
    judged = (pair for group in groups.values() for pair in PRESETS[name].advantages(group))
    return {rollout.sample: advantage for rollout, advantage in judged}
