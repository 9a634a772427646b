"""What training made of a task's samples: their advantages, and whether each was trained on."""

from dataclasses import dataclass

from pentagym.core.rollout import Rollout, Score
from pentagym.trainer.algorithms import GRPO, PRESETS
from pentagym.viewer.facts import algorithm_name
from pentagym.viewer.folders import Run
from pentagym.viewer.queries import Line


@dataclass(frozen=True)
class Lesson:
    advantages: dict[int, float]
    """By sample. A failed one has none."""
    note: str


def lesson(run: Run, rollout: Rollout, lines: list[Line]) -> Lesson:
    """Advantages are not stored, so they are worked out again by the run's own algorithm."""
    if not _is_training(run, rollout):
        note = "This was not trained on. The advantages are those that GRPO would give."
        return Lesson(_advantages(GRPO.name, rollout, lines, None), note)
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
    if isinstance(size, int) and len(lines) > size:
        note += f" The task was drawn more than once: each {size} samples are a group."
    elif isinstance(size, int) and len(lines) < size:
        return Lesson({}, f"Only {len(lines)} of this group's {size} samples are here.")
    return Lesson(_advantages(name, rollout, lines, size), note)


def trained(run: Run, rollout: Rollout, advantage: float | None) -> tuple[bool | None, str]:
    """Whether its sampled tokens were, and why. None where the folder does not say."""
    settings = run.settings
    if not _is_training(run, rollout):
        return False, "No token was trained on: this rollout is not from a training step."
    if rollout.reward is None:
        return False, "No token was trained on: a failed rollout is left out."
    if run.step < (rollout.step or 0):
        return False, "No token has been trained on yet: this step has not been taken."
    always = any(settings.get(term) for term in ("teacher", "kl", "entropy"))
    if advantage is None and not always:
        return None, "The sampled tokens were trained on unless the advantage was 0."
    if not advantage and not always:
        return False, "No token was trained on: the advantage is 0."
    said = "The sampled tokens were trained on, and no others"
    stale = any(row.get("stale_groups") for row in run.metrics if row["step"] >= rollout.step)
    if stale:
        return None, f"{said}, unless this is one of the groups that were given up as stale."
    return True, f"{said}."


def _is_training(run: Run, rollout: Rollout) -> bool:
    return run.kind == "train" and rollout.phase == "train"


def _advantages(name: str, like: Rollout, lines: list[Line], size: object) -> dict[int, float]:
    """The presets read only rewards."""
    groups: dict[int, list[Rollout]] = {}
    for line in lines:
        score = None if line.reward is None else Score(line.reward)
        group = line.sample // size if isinstance(size, int) and size else 0
        groups.setdefault(group, []).append(Rollout(like.task, line.sample, score=score))
    judged = (pair for group in groups.values() for pair in PRESETS[name].advantages(group))
    return {rollout.sample: advantage for rollout, advantage in judged}
