"""Losses, as pure functions. Every argument and result is [tokens], of one sequence.

`logprobs` carries the gradient, and ratios are measured from `old`. Only tensors' own methods are
used, so that an algorithm can be chosen and checked before torch is imported.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

TokenLoss = Callable[["Tensor", "Tensor", "Tensor"], "Tensor"]

MAX_WEIGHT = 3.0
"""Where importance weights are truncated."""


def clipped(
    logprobs: Tensor, old: Tensor, advantages: Tensor, low: float = 0.2, high: float = 0.2
) -> Tensor:
    """PPO's: a token has no gradient once its ratio has moved far enough the way it is pushed."""
    return _clip((logprobs - old).exp(), advantages, low, high)


def gspo(logprobs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    """One ratio for the sequence: the geometric mean of its tokens'."""
    return _clip((logprobs - old).mean().exp(), advantages, 3e-4, 4e-4)


def rloo(logprobs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    """The sequence is one action. Its ratio is a product of many, so it is truncated again."""
    log_ratio = (logprobs - old).sum()
    excess = (log_ratio.detach() - math.log(MAX_WEIGHT)).clamp(min=0)
    return _clip((log_ratio - excess).exp(), advantages, 0.2, 0.2)


def cispo(logprobs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    """The ratio is only a weight, which `importance` has truncated: no token loses its gradient."""
    return -(logprobs.detach() - old).exp() * advantages * logprobs


def importance(logprobs: Tensor, sampled: Tensor, stale: Tensor) -> tuple[Tensor, Tensor]:
    """`old`, and a weight for the loss. Ratio times weight is min(trainer / sampler, MAX_WEIGHT).

    Where earlier weights sampled a token, that is its ratio, which a loss may clip. Where today's
    did, any difference is the sampler's rounding. It must not set off a clip, so it is a weight.
    """
    now = logprobs.detach()
    floor = sampled.maximum(now - math.log(MAX_WEIGHT))
    old = floor.where(stale, now)
    return old, (old - floor).exp()


def divergence(logprobs: Tensor, old: Tensor, base: Tensor) -> Tensor:
    """An estimate of KL(policy || base). Without the ratio, its gradient would be another KL's."""
    return ((base - logprobs).exp() - (base - logprobs) - 1) * (logprobs - old).exp()


def _clip(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -(ratio * advantages).minimum(ratio.clamp(1 - low, 1 + high) * advantages)
