"""What /run, /verify and /aggregate_metrics reply."""

import sys
from collections import defaultdict
from statistics import mean
from typing import Any

from pentagym.bridges.crashes import CRASHED
from pentagym.bridges.nemo_gym.transcript import token_fields, write_response
from pentagym.core import dialect
from pentagym.core.dialect import Json
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.status import Status
from pentagym.tasks.columns import NEMO_GYM_REQUEST

_KINDS = {Status.REWARD_FAILED: "verifier_error", Status.TIMED_OUT: "agent_timeout"}


def result(rollout: Rollout, reward: float | None, request: Json, response: Json) -> Json:
    """Of the score, only numbers go out. Reasons and errors may quote the expected answer."""
    if reward is None:
        reason = f"The rollout ended as {rollout.status}. The Pentagym server's output says why."
        failure = masked(request, _KINDS.get(rollout.status, "agent_run_error"), reason)
        return failure | {"task_id": rollout.task.id}
    return {
        "task_id": rollout.task.id,
        NEMO_GYM_REQUEST: request,
        "response": response,
        "reward": reward,
        # Not reward_components, which NeMo RL demands add up to the reward.
        "reward_parts": rollout.score.parts if rollout.score else {},
        "rollout_status": rollout.status.value,
        "mask_sample": False,
    } | ({CRASHED: True} if rollout.crashed else {})


def masked(request: Json, kind: str, reason: str) -> Json:
    """An outage. Gym's schema demands a number as the reward, and the flags say to ignore it.

    NeMo RL raises for a result with no tokens. It also keeps a masked reward in the baseline of the
    rollouts that have the same prompt ids. Stand-in ids see to both.
    """
    response = write_response([Turn(None, (), Message("assistant"))], (), tokens=False)
    response["output"][0] |= token_fields([0], [0], [0.0])
    return {
        NEMO_GYM_REQUEST: request,
        "response": response,
        "reward": 0.0,
        "mask_sample": True,
        "instance_config": {"mask_sample": True},  # where NeMo RL 0.6 looks
        "failure_kind": kind,
        "failure_reason": reason,
        # With these, `gym eval run` files it as a failure, and --resume tries it again.
        "_ng_failure_class": kind,
        "_ng_failure_message": reason,
    }


def aggregate(body: Json) -> Json:
    dialect.required(body, "verify_responses", list)
    by_task: dict[int | None, list[float]] = defaultdict(list)
    results = dialect.objects(body, "verify_responses")
    for found in results:
        if not found.get("mask_sample"):
            by_task[dialect.optional(found, "_ng_task_index", int)].append(_reward(found))
    rewards = [reward for group in by_task.values() for reward in group]
    figures = _figures(rewards) if rewards else {}
    return {
        "agent_metrics": figures | {"scored": len(rewards), "masked": len(results) - len(rewards)},
        "key_metrics": {"mean/reward": figures["mean/reward"]} if rewards else {},
        "group_level_metrics": [
            {"_ng_task_index": index} | _figures(group) for index, group in by_task.items()
        ],
    }


def _reward(found: Json) -> float:
    reward = found.get("reward")
    if not (isinstance(reward, int | float) and abs(reward) <= sys.float_info.max):
        raise ValueError("each of verify_responses needs a finite number as its reward")
    return reward


def _figures(rewards: list[float]) -> dict[str, Any]:
    return {
        "mean/reward": float(mean(rewards)),
        "min/reward": min(rewards),
        "max/reward": max(rewards),
    }
