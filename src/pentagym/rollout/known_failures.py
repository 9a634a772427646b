"""Which scores say that a conversation went wrong."""

import math
from dataclasses import dataclass

from pentagym.core.rollout import Rollout

SCORES_KEY = "call_scores"
"""In a task's data, for each turn. They are stored only where they differ from the reward."""

_SCALES = (5, 10, 100)


def turn_scores(rollout: Rollout) -> list[float | None]:
    """Each reply's own score, in a conversation whose calls or traces were scored apart."""
    stored = rollout.task.data.get(SCORES_KEY)
    if isinstance(stored, list) and len(stored) == len(rollout.turns):
        return [score if isinstance(score, int | float) else None for score in stored]
    return [None] * len(rollout.turns)


@dataclass
class ScoreRange:
    """The scores of a run. Logs do not state their scale, so it is taken from these."""

    low: float = math.inf
    high: float = -math.inf

    def add(self, *scores: float | None) -> None:
        for score in scores:
            if score is not None:
                self.low, self.high = min(self.low, score), max(self.high, score)

    def failure(self, reward: float | None) -> str | None:
        """Why a conversation with this score is a known failure, if it is one."""
        if reward is None:
            return None
        if self.low == self.high:  # nothing to compare with, so the scale is taken for 0 to 1
            return f"a known failure (score {reward:g})" if reward < 0.5 else None
        middle = self._middle()
        return f"a known failure (score below {middle:g})" if reward < middle else None

    def _middle(self) -> float:
        low, high = self.low, self.high
        if high <= 0:
            return (low + high) / 2
        if high <= 1:
            return max(0, (min(low, 0) + 1) / 2)
        if high > _SCALES[-1]:  # points or money, with no top
            return 1
        if low < 0 or high < 3:  # sums of rewards, on no usual scale
            return max(0, (min(low, 1) + high) / 2)
        top = next(top for top in _SCALES if high <= top)
        return 3 if top == 5 and low >= 1 else top / 2
