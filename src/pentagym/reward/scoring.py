"""Call a reward function, and accept nothing from it but a finite number."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pentagym.core import threads
from pentagym.core.errors import RewardFailure
from pentagym.core.rollout import Rollout, Score

Reward = Callable[[Rollout], Any]
"""Returns a number or a Score, directly or as an awaitable."""


async def score(reward: Reward, rollout: Rollout) -> Score:
    result = await threads.call(reward, rollout)
    if not isinstance(result, Score):
        return Score(_number(result, reward))
    parts = {str(name): _number(value, reward) for name, value in result.parts.items()}
    return Score(_number(result.value, reward), parts, result.reasons)


def name_of(reward: Reward) -> str:
    named = reward.func if isinstance(reward, partial) else reward
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def _number(value: Any, reward: Reward) -> float:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise RewardFailure(
        f"The reward {name_of(reward)} returned {value!r:.80}, not a finite number."
    )
