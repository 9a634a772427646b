"""How much better than its group each rollout did. A group holds only scored rollouts."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, stdev

from pentagym.core.rollout import Rollout, Score

Advantage = Callable[[list[Rollout]], list[float]]

# Rewards that differ by less than this differ by rounding, which dividing by their spread would
# blow up into a full-size update.
_EQUAL = 1e-9


def with_crashes_scored(groups: list[list[Rollout]]) -> list[list[Rollout]]:
    """A step's groups, with a copy of each crashed rollout that has the reward's floor."""
    floor = Score(min([0.0, *(r.reward or 0.0 for group in groups for r in group)]))
    return [[replace(r, score=floor) if r.crashed else r for r in group] for group in groups]


def centred(group: list[Rollout]) -> list[float]:
    """The reward, less the group's mean."""
    rewards = [rollout.reward for rollout in group if rollout.reward is not None]
    if max(rewards) - min(rewards) < _EQUAL:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def standardized(group: list[Rollout]) -> list[float]:
    """The same, in standard deviations."""
    values = centred(group)
    spread = stdev(values) + 1e-4 if any(values) else 1.0
    return [value / spread for value in values]


def leave_one_out(group: list[Rollout]) -> list[float]:
    """The reward, less the mean of the others."""
    return [value * len(group) / max(1, len(group) - 1) for value in centred(group)]


def no_advantage(group: list[Rollout]) -> list[float]:
    return [0.0] * len(group)
