"""Reinforcement learning for LLM agents: tasks, harness, rollout, reward, trainer."""

import importlib
from typing import TYPE_CHECKING, Any

from pentagym.core.version import __version__ as __version__

if TYPE_CHECKING:
    from pentagym import reward, tasks
    from pentagym.analysis import export, rescore
    from pentagym.core.errors import Failure, InputError, RunError
    from pentagym.core.limits import Limits
    from pentagym.core.messages import Message, ToolCall
    from pentagym.core.rollout import Rollout, Score
    from pentagym.core.task import Task
    from pentagym.environment import Environment
    from pentagym.harness import Episode, ToolLoop, tool
    from pentagym.harness.workspace import Workspace
    from pentagym.loading import load_environment
    from pentagym.mixture import mix
    from pentagym.models.endpoint import Endpoint
    from pentagym.models.scripted import ScriptedModel
    from pentagym.reward import Rubric
    from pentagym.rollout import evaluate, read_rollouts
    from pentagym.sandbox import Sandbox
    from pentagym.trainer import train

__all__ = [
    "Endpoint",
    "Environment",
    "Episode",
    "Failure",
    "InputError",
    "Limits",
    "Message",
    "Rollout",
    "Rubric",
    "RunError",
    "Sandbox",
    "Score",
    "ScriptedModel",
    "Task",
    "ToolCall",
    "ToolLoop",
    "Workspace",
    "evaluate",
    "export",
    "load_environment",
    "mix",
    "read_rollouts",
    "rescore",
    "reward",
    "tasks",
    "tool",
    "train",
]

# Names load on first use, so that `pentagym --help` imports next to nothing.
_HOMES = {
    "analysis": ("export", "rescore"),
    "core.errors": ("Failure", "InputError", "RunError"),
    "core.limits": ("Limits",),
    "core.messages": ("Message", "ToolCall"),
    "core.rollout": ("Rollout", "Score"),
    "core.task": ("Task",),
    "environment": ("Environment",),
    "harness": ("Episode", "ToolLoop", "tool"),
    "harness.workspace": ("Workspace",),
    "mixture": ("mix",),
    "loading": ("load_environment",),
    "models.endpoint": ("Endpoint",),
    "models.scripted": ("ScriptedModel",),
    "reward": ("Rubric",),
    "rollout": ("evaluate", "read_rollouts"),
    "sandbox": ("Sandbox",),
    "trainer": ("train",),
}


def _load(name: str) -> Any:
    if name in ("reward", "tasks"):
        return importlib.import_module(f"pentagym.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"pentagym.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'pentagym' has no attribute {name!r}")


if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
