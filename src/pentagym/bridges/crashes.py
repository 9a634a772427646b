"""What a crash is worth to a trainer or a client that is not ours."""

from collections import deque

from pentagym.core.errors import TooManyFailures
from pentagym.core.rollout import Rollout

CRASHED = "pentagym_crashed"
"""The flag by which our clients tell the floor that our servers give from a score."""

_WATCHED = 100


class Crashes:
    """Follows the rollouts of one process, as no run folder does."""

    def __init__(self, max_failures: float) -> None:
        self._limit = max_failures
        self.any_scored = False
        self._floor = 0.0
        self._recent: deque[bool] = deque(maxlen=_WATCHED)

    def note(self, rollout: Rollout) -> None:
        self._floor = min(self._floor, rollout.reward or 0.0)
        self.any_scored |= rollout.score is not None
        self._recent.append(rollout.crashed)

    def reward(self, rollout: Rollout) -> float | None:
        """For a crash, 0 or the lowest reward so far if that is less. None for an outage."""
        return self._floor if rollout.crashed else rollout.reward

    def check(self, advice: str) -> None:
        """A trainer cannot tell the floor from a score, so it would go on with a broken reward."""
        if (crashed := sum(self._recent)) > self._limit * _WATCHED:
            raise TooManyFailures(
                f"{crashed} of the last {len(self._recent)} rollouts crashed, over the limit of "
                f"{self._limit:.0%}. {advice}"
            )
