"""The reward that another framework's trainer or client gets for a crashed rollout."""

from collections import deque

from pentagym.core.errors import TooManyFailures
from pentagym.core.rollout import Rollout

CRASHED = "pentagym_crashed"
"""Set by our servers on a crash, so that our clients do not take the floor reward for a score."""

_WINDOW = 100


class Crashes:
    """Tracks this process's lowest reward and recent crash rate, as there is no run folder."""

    def __init__(self, max_failures: float) -> None:
        self._limit = max_failures
        self.any_scored = False
        self._floor = 0.0
        self._recent: deque[bool] = deque(maxlen=_WINDOW)

    def note(self, rollout: Rollout) -> None:
        self._floor = min(self._floor, rollout.reward or 0.0)
        self.any_scored |= rollout.score is not None
        self._recent.append(rollout.crashed)

    def reward(self, rollout: Rollout) -> float | None:
        """For a crash, 0 or the lowest reward so far if that is less. None for an outage."""
        return self._floor if rollout.crashed else rollout.reward

    def check(self, advice: str) -> None:
        """Raise if too many crash. A trainer takes the floor for a score, and would never stop."""
        if (crashed := sum(self._recent)) > self._limit * _WINDOW:
            raise TooManyFailures(
                f"{crashed} of the last {len(self._recent)} rollouts crashed, over the limit of "
                f"{self._limit:.0%}. {advice}"
            )
