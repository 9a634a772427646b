"""Which of a run's rollouts an export takes, and why it leaves out the others."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pentagym.core.rollout import Rollout
from pentagym.rollout.progress import counting
from pentagym.rollout.stored import RolloutIndex


@dataclass(frozen=True)
class Selection:
    index: RolloutIndex
    min_reward: float | None
    left_out: Counter[str] = field(default_factory=Counter)

    def rollouts(self, label: str = "Exporting") -> Iterator[Rollout]:
        """All of them, a task's samples together."""
        return counting(self.index, label, len(self.index), "rollouts")

    def trainable(self) -> Iterator[Rollout]:
        for rollout in self.rollouts():
            if rollout.status.failed:
                self.left_out["failed"] += 1
            elif rollout.phase == "eval" and rollout.step is not None:
                self.left_out["held out from training"] += 1
            else:
                yield rollout

    def good_enough(self, rollouts: Iterable[Rollout]) -> Iterator[Rollout]:
        for rollout in rollouts:
            if reason := self.shortfall(rollout):
                self.left_out[reason] += 1
            else:
                yield rollout

    def shortfall(self, rollout: Rollout) -> str | None:
        if self.min_reward is None:
            return None
        if rollout.reward is None:
            return "failed" if rollout.status.failed else "not scored"
        return f"reward below {self.min_reward:g}" if rollout.reward < self.min_reward else None
