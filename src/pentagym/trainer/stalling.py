"""When a run has no signal to learn from, going by its metrics. No torch is imported."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pentagym.core.errors import RunError

Rows = Sequence[Mapping[str, Any]]

# Steps in a row without signal that stop a run: from its start, and once it has had some.
_FIRST_PATIENCE, _LATER_PATIENCE = 10, 20


class NoSignal(RunError):
    """No task's samples differ in reward, and the tasks are not solved."""


def steps_without_signal(rows: Rows) -> int:
    """How many of the latest steps had no group with an advantage."""
    return next((i for i, row in enumerate(reversed(rows)) if row["useful_groups"]), len(rows))


def solved(rows: Rows) -> bool:
    return all(row.get("solved_groups") == 1 for row in rows)


def stalled(rows: Rows) -> bool:
    """Whether more steps would be wasted on tasks that are not solved."""
    patience = _LATER_PATIENCE if _had_signal(rows) else _FIRST_PATIENCE
    return steps_without_signal(rows) >= patience and not solved(rows[-patience:])


def check_any_signal(rows: Rows) -> None:
    """At a run's end, however short it was."""
    if _had_signal(rows) or solved(rows):
        return
    steps = "its one step" if len(rows) == 1 else f"any of its {len(rows)} steps"
    raise NoSignal(
        f"Training had no signal in {steps}: each task's samples all got the same reward (mean "
        f"{_mean_reward(rows):.3f}), so the model is unchanged. RL needs a model that sometimes "
        "succeeds. Read its replies with `pentagym view`, then try easier tasks, partial credit, "
        "more --samples or --max-tokens, a stronger model, or `pentagym sft` first."
    )


def check_improved(rows: Rows, held_out_rose: bool, model: str) -> None:
    """For a run that stalled later: it may have converged, or collapsed."""
    streak = steps_without_signal(rows)
    earlier, lately = _mean_reward(rows[:-streak]), _mean_reward(rows[-streak:])
    if not held_out_rose and lately <= earlier:
        raise NoSignal(
            f"Training had no signal in its last {streak} steps: each task's samples all got the "
            f"same reward (mean {lately:.3f}, against {earlier:.3f} before). If the model has "
            "collapsed onto one answer, start again with a lower --lr, more --tasks-per-step or "
            f"an --entropy bonus. The model to keep is {model}."
        )


def _had_signal(rows: Rows) -> bool:
    return steps_without_signal(rows) < len(rows)


def _mean_reward(rows: Rows) -> float:
    return fmean([row["reward"] for row in rows if row["reward"] is not None] or [0.0])
