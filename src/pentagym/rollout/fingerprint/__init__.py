"""Digests of a harness or reward, to notice when a resumed run would mix two environments.

`walker` computes the current version. `format1` computes the one that Pentagym 0.1 stored.
"""

import re
from typing import Any

from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.models.scripted import ScriptedModel
from pentagym.reward.scoring import name_of
from pentagym.rollout.fingerprint.format1 import Format1Walker
from pentagym.rollout.fingerprint.walker import Walker
from pentagym.tasks.source import TaskSource

_MADE_BY_CODE = re.compile(r"(the \S+ side of )*(the task list|generate\()")


def digest(value: Any) -> str:
    """In every version, so that a new run can be compared with an old one from `run.json` alone.

    Compare stored digests through `core.description.Digest`.
    """
    return f"v2:{Walker().digest(value)} v1:{Format1Walker().digest(value)}"


def describe_environment(env: Environment) -> dict[str, str]:
    return {"harness_digest": digest(env.harness), "reward_digest": digest(env.reward)}


def describe_tasks(env: Environment) -> dict[str, str | None]:
    held_out = None if env.eval_tasks is None else env.eval_tasks.scan().digest
    return {"tasks_digest": env.tasks.scan().digest, "eval_tasks_digest": held_out}


def describe_script(model: ChatModel) -> dict[str, str]:
    """Every scripted model has the same name, so only the script tells them apart."""
    return {"script_digest": digest([model.script])} if isinstance(model, ScriptedModel) else {}


def name_stages(env: Environment, tasks: TaskSource) -> dict[str, str]:
    """Names for people to read. Unlike the digests, these may change when a run is resumed."""
    parts = list(env.parts.values()) or [env]
    # Tasks that code makes have no name but that of their environment's file.
    made = _MADE_BY_CODE.match(tasks.name)
    return {
        "tasks_name": ", ".join(env.parts) or (made and env.file_name) or tasks.name,
        "harness_name": ", ".join(dict.fromkeys(name_of(part.harness) for part in parts)),
        "reward_name": ", ".join(dict.fromkeys(name_of(part.reward) for part in parts)),
    }
