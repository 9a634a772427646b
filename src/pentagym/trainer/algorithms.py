"""GRPO's arithmetic, as pure functions."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

# Rewards that differ by less than this differ by rounding, which dividing by their spread would
# blow up into a full-size update.
_EQUAL = 1e-9


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """How much better than its group each sample did, in standard deviations.

    A failed sample (None) counts in no statistic and gets 0, as does all of a group of equals.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2 or max(scored) - min(scored) < _EQUAL:
        return [0.0] * len(rewards)
    mean, spread = fmean(scored), stdev(scored) + 1e-4
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def grpo_loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float = 0.2) -> Tensor:
    """The clipped policy-gradient loss of each token. All three arguments are [tokens].

    Unlike the GRPO paper, there is no KL term, and the caller averages over all of a step's
    tokens, not over each sample's first, which would favour long wrong answers.
    """
    ratio = torch.exp(logprobs - sampled)
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
