"""Call a reward function, and accept nothing from it but a finite number."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pentagym.core.errors import RewardFailure
from pentagym.core.rollout import Rollout, Score
from pentagym.reward import waiting

Reward = Callable[[Rollout], Any]
"""Returns a number or a Score, directly or as an awaitable."""


async def score(reward: Reward, rollout: Rollout) -> Score:
    result = await waiting.call(reward, rollout)
    if not isinstance(result, Score):
        return Score(_number(result, reward))
    parts = {str(name): _number(value, reward) for name, value in result.parts.items()}
    reasons = {str(name): str(text) for name, text in result.reasons.items()}
    return Score(_number(result.value, reward), parts, reasons)


def uses_model(reward: object) -> bool:
    return bool(getattr(reward, "uses_model", False))


def named(name: str, function: Callable[..., Any], **settings: Any) -> Reward:
    """`function` with its settings filled in. Unlike a closure, it can be pickled."""
    reward = partial(function, **settings)
    vars(reward)["__name__"] = name
    return reward


def name_of(reward: Reward) -> str:
    if isinstance(reward, partial) and not hasattr(reward, "__name__"):
        return name_of(reward.func)
    return getattr(reward, "__name__", type(reward).__name__).strip("<>")


def _number(value: Any, reward: Reward) -> float:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise RewardFailure(
        f"The reward {name_of(reward)} returned {value!r:.80}, not a finite number."
    )
