"""Read the verifier's reward files, and combine the steps' rewards as Harbor does."""

import json
import math
from dataclasses import dataclass
from statistics import fmean

from pentagym.core.errors import RewardCrash, RewardFailure
from pentagym.core.rollout import Score
from pentagym.core.suggest import did_you_mean

Rewards = dict[str, float]


@dataclass(frozen=True)
class Verdict:
    rewards: Rewards
    said: str = ""
    """The end of what the tests printed, or why they were not run."""
    final: bool = False
    """No later step is to run."""


def parse(name: str, content: bytes) -> Rewards:
    try:
        text = content.decode("utf-8-sig")
        found = json.loads(text) if name.endswith(".json") else {"reward": float(text)}
        if isinstance(found, dict) and found and all(map(math.isfinite, found.values())):
            return {key: float(value) for key, value in found.items()}
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    wanted = "names with finite numbers" if name.endswith(".json") else "a finite number"
    raise RewardCrash(f"/logs/verifier/{name} holds {content[:80]!r}, not {wanted}.")


def reaches(rewards: Rewards, least: Rewards) -> bool:
    return all(rewards.get(name, -math.inf) >= value for name, value in least.items())


def combine(verdicts: dict[str, Verdict], strategy: str, chosen: str | None) -> Score:
    """Over the steps that ran, by name. In a mean, a step that lacks a key has 0 for it."""
    counted = [verdict.rewards for verdict in verdicts.values()]
    counted = counted[-1:] if strategy == "final" else counted
    keys = dict.fromkeys(key for rewards in counted for key in rewards)
    whole = {key: fmean(rewards.get(key, 0) for rewards in counted) for key in keys}
    key = chosen or (next(iter(whole)) if len(whole) == 1 else "reward")
    if whole and key not in whole:
        raise RewardFailure(
            f"The tests gave no reward named {key!r}, only {', '.join(whole):.200}. Choose one "
            f"with --arg reward=NAME. {did_you_mean(key, whole):.200}".rstrip()
        )
    parts = {name: value for name, value in whole.items() if name != key}
    parts |= {f"step {name}": v.rewards.get(key, 0.0) for name, v in verdicts.items() if name}
    reasons = {
        f"step {name}" if name else "tests": v.said for name, v in verdicts.items() if v.said
    }
    return Score(whole.get(key, 0.0), parts, reasons)
