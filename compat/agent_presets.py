"""What the tests of ready-made agents share."""

import os

from bench.common import ROOT
from pentagym.envs import code_repair

os.environ.setdefault("PENTAGYM_CACHE", str(ROOT / ".cache" / "agents"))

TASK = next(iter(code_repair.env.eval_tasks))
FIXED = TASK.data["fixed"]


def tool_results(rollout):
    return [message.content for message in rollout.messages if message.role == "tool"]


def is_one_sequence(rollout):
    return [turn.parent for turn in rollout.turns] == [None, *range(len(rollout.turns) - 1)]
