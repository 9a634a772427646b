"""Digests of an environment, to notice when a resumed run would mix two of them.

`files` hashes its local files, among them the `data` that it names, and `values` what its harness
and reward were set up with. `format1` computes what Pentagym 0.1 stored. Those two are built on
`walker`.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from pentagym.core.description import SOURCE_FILES
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.models.scripted import ScriptedModel
from pentagym.reward.scoring import Reward, name_of
from pentagym.rollout.fingerprint.files import Uses, hash_files, is_local
from pentagym.rollout.fingerprint.format1 import Format1Walker
from pentagym.rollout.fingerprint.values import ValueWalker
from pentagym.rollout.fingerprint.walker import description_of, names_in
from pentagym.tasks.source import TaskSource

_MADE_BY_CODE = re.compile(r"(the \S+ side of )*(the task list|generate\()")


def digest(value: Any) -> str:
    """In every version, so that a new run can be compared with an old one from `run.json` alone.

    Compare stored digests through `core.description.Digest`.
    """
    return _digest(value, ValueWalker())


def describe_environment(env: Environment) -> dict[str, Any]:
    return _describe(env, harness_digest=env.harness, reward_digest=env.reward)


def describe_reward(reward: Reward, env: Environment | None) -> dict[str, Any]:
    return _describe(env, reward_digest=reward)


def describe_tasks(env: Environment, media: list[Task] | None = None) -> dict[str, str | None]:
    """The tasks that `Scan.media` names are added to `media`."""
    held_out = None if env.eval_tasks is None else env.eval_tasks.scan()
    scan = env.tasks.scan()
    if media is not None:
        media += scan.media + (held_out.media if held_out else ())
    return {"tasks_digest": scan.digest, "eval_tasks_digest": held_out.digest if held_out else None}


def describe_script(model: ChatModel) -> dict[str, str]:
    """Every scripted model has the same name, so only the script tells them apart."""
    if not isinstance(model, ScriptedModel):
        return {}
    # Not by every value: a script's lists are how a test plays an outage and then its end.
    return {"script_digest": Format1Walker().digest([model.script])}


def name_stages(env: Environment, tasks: TaskSource) -> dict[str, str]:
    """Names for people to read. Unlike the digests, these may change when a run is resumed."""
    parts = list(env.parts.values()) or [env]
    # Tasks that code makes have no name but that of their environment's file.
    made = _MADE_BY_CODE.match(tasks.name)
    return {
        "tasks_name": ", ".join(env.parts) or (made and env.file and env.file.stem) or tasks.name,
        "harness_name": ", ".join(dict.fromkeys(name_of(part.harness) for part in parts)),
        "reward_name": ", ".join(dict.fromkeys(name_of(part.reward) for part in parts)),
    }


def names_used(reward: Reward) -> set[str]:
    """Those of the functions, globals and attributes that its code uses, as far as can be seen."""
    (walker := _NameWalker()).digest(reward)
    return walker.names


class _NameWalker(Format1Walker):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def function_parts(self, function: Any) -> list[Any]:
        self.names |= {function.__name__, *names_in(function.__code__)}
        return super().function_parts(function)

    def substitute(self, value: Any) -> Any:
        if description := description_of(value):
            self.names.add(description.name)
        return super().substitute(value)


def _describe(env: Environment | None, **stages: Any) -> dict[str, Any]:
    files = [each.file for each in (env, *env.parts.values()) if each.file] if env else []
    uses: Uses = defaultdict(set, {file: set() for file in files})
    folder = files[0].parent if files else None
    described: dict[str, Any] = {}
    for name, value in stages.items():
        # A reward must come out the same in `rescore`, where it may have no environment.
        walker = ValueWalker(folder if name == "harness_digest" else None)
        walker.uses = uses
        described[name] = _digest(value, walker)
    named_from = folder if folder and is_local(folder) else Path.cwd()
    return described | {SOURCE_FILES: hash_files(uses, named_from)}


def _digest(value: Any, walker: ValueWalker) -> str:
    return f"v2:{walker.digest(value)} v1:{Format1Walker().digest(value)}"
