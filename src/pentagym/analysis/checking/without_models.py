"""An environment's harness and reward, less the parts that would call a model."""

from copy import copy
from functools import partial

from pentagym.core.rollout import Rollout
from pentagym.harness.episode import Harness
from pentagym.harness.tool_loop import ToolLoop
from pentagym.reward.group import needs_group
from pentagym.reward.rubric import Rubric
from pentagym.reward.scoring import Reward, name_of, uses_model


def model_parts(harness: Harness, reward: Reward) -> list[str]:
    user = "the simulated user" if isinstance(harness, ToolLoop) else "the harness"
    return [user] * uses_model(harness) + [f"the reward {name}" for name in _judges(reward)]


def plain_harness(harness: Harness) -> Harness | None:
    """A conversation without its user ends at the first reply. None if nothing can be left out."""
    if not uses_model(harness):
        return harness
    if not isinstance(harness, ToolLoop):
        return None
    alone = copy(harness)
    alone._user = None
    return alone


def plain_reward(reward: Reward, stand_in: float = 0.0) -> Reward:
    """A judge adds nothing to a rubric's sum, and as a gate it stands open."""
    if not uses_model(reward):
        return reward
    if not isinstance(reward, Rubric):
        return partial(_fixed, stand_in)
    plain = copy(reward)
    plain._parts = {
        name: plain_reward(part, 1.0 if name in reward._gates else stand_in)
        for name, part in reward._parts.items()
    }
    plain.uses_model, plain._needs_group = False, any(map(needs_group, plain._parts.values()))
    return plain


def _fixed(value: float, rollout: Rollout) -> float:
    return value


def _judges(reward: Reward) -> list[str]:
    if isinstance(reward, Rubric):
        return [name for part in reward._parts.values() for name in _judges(part)]
    return [name_of(reward)] if uses_model(reward) else []
