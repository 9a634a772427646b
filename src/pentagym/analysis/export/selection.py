"""Which of a run's rollouts an export takes, and why it leaves out the others."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Rollout
from pentagym.runs.curation import Curation, Split, current_tools, is_training_evaluation
from pentagym.runs.index import RolloutIndex, read_run
from pentagym.runs.logs import conversations, targets
from pentagym.runs.records import RunRecord
from pentagym.runs.training_side import TrainingSide
from pentagym.system.progress import counting

HELD_OUT = "held out from training"


@dataclass(frozen=True)
class Selection:
    folder: Path
    index: RolloutIndex
    min_reward: float | None
    include_held_out: bool = False
    training_side: TrainingSide | None = None
    """A `distill` run's, which replaces the usual split."""
    left_out: Counter[str] = field(default_factory=Counter)
    turns_left_out: Counter[str] = field(default_factory=Counter)

    def rollouts(self, label: str = "Exporting") -> Iterator[Rollout]:
        """Every rollout, grouped by task."""
        return counting(self.index, label, len(self.index), "rollouts")

    def trainable(self) -> Iterator[Rollout]:
        for rollout in self.rollouts():
            if rollout.status.failed:
                self.left_out["failed"] += 1
            elif not self.include_held_out and self._is_held_out(rollout):
                self.left_out[HELD_OUT] += 1
            else:
                yield rollout

    def not_a_target(self, rollout: Rollout) -> str | None:
        """Why its score rules it out as a training target, or None."""
        if self.min_reward is None:
            return self._split.scores.failure(rollout.reward)
        return self._below_min_reward(rollout)

    def objections(self, rollout: Rollout) -> list[str | None]:
        rule = Curation(self.min_reward)
        return targets.objections(
            rollout, self._tools, lambda score: rule.failure(score, self._split.turn_scores)
        )

    def above_min_reward(self) -> Iterator[Rollout]:
        for rollout in self.rollouts():
            if reason := self._below_min_reward(rollout):
                self.left_out[reason] += 1
            else:
                yield rollout

    def _below_min_reward(self, rollout: Rollout) -> str | None:
        if self.min_reward is None:
            return None
        if rollout.reward is None:
            return "failed" if rollout.status.failed else "not scored"
        return f"reward below {self.min_reward:g}" if rollout.reward < self.min_reward else None

    def _is_held_out(self, rollout: Rollout) -> bool:
        """Logs have no environment to hold tasks out, so they get the split of `traces:`."""
        if self.training_side is not None:
            return not self.training_side.holds(rollout)
        if conversations.holds_logs(self._run):
            named = self._split.named(rollout)
            return named is None or self._split.side_of(named) != "train"
        return is_training_evaluation(rollout) or bool(self._run.settings.get("held_out"))

    @cached_property
    def _run(self) -> RunRecord:
        return read_run(self.folder)

    @cached_property
    def _split(self) -> Split:
        return Split(self.folder)

    @cached_property
    def _tools(self) -> tuple[ToolSpec, ...]:
        return current_tools(self.folder)


def every_message(rollout: Rollout) -> list[Message]:
    """Of all its branches."""
    return [*(m for turn in rollout.turns for m in (*turn.inputs, turn.reply)), *rollout.tail]
