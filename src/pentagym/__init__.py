"""Reinforcement learning for LLM agents: tasks, harness, rollout, reward, trainer."""

import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pentagym.core.version import __version__ as __version__

# Hugging Face's libraries read this when they are first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from pentagym import reward, tasks
    from pentagym.analysis.check import check
    from pentagym.analysis.compare import compare
    from pentagym.analysis.export import export
    from pentagym.analysis.rescore import rescore
    from pentagym.core.errors import Failure, InputError, RunError
    from pentagym.core.media import Audio, Image, Pdf
    from pentagym.core.messages import Message, ToolCall
    from pentagym.core.rollout import Rollout, Score
    from pentagym.core.settings import Limits
    from pentagym.core.task import Task
    from pentagym.distill.candidates import Candidate
    from pentagym.distill.handover.router import Router
    from pentagym.distill.pipeline import distill
    from pentagym.environment.environment import Environment
    from pentagym.environment.loading import load_environment
    from pentagym.environment.mixture import mix
    from pentagym.harness import (
        MCP,
        Command,
        Done,
        DynamicTools,
        Episode,
        SchemaTool,
        SimulatedUser,
        ToolLoop,
        Workspace,
        tool,
    )
    from pentagym.models.endpoint.model import Endpoint
    from pentagym.models.scripted import ScriptedModel
    from pentagym.reward import Rubric
    from pentagym.rollout import evaluate, read_rollouts
    from pentagym.sandbox import Sandbox
    from pentagym.traces import import_traces
    from pentagym.trainer.rl import train
    from pentagym.trainer.sft import sft

__all__ = [
    "MCP",
    "Audio",
    "Candidate",
    "Command",
    "Done",
    "DynamicTools",
    "Endpoint",
    "Environment",
    "Episode",
    "Failure",
    "Image",
    "InputError",
    "Limits",
    "Message",
    "Pdf",
    "Rollout",
    "Router",
    "Rubric",
    "RunError",
    "Sandbox",
    "SchemaTool",
    "Score",
    "ScriptedModel",
    "SimulatedUser",
    "Task",
    "ToolCall",
    "ToolLoop",
    "Workspace",
    "check",
    "compare",
    "distill",
    "evaluate",
    "export",
    "import_traces",
    "load_environment",
    "mix",
    "read_rollouts",
    "rescore",
    "reward",
    "sft",
    "tasks",
    "tool",
    "train",
]

# Names load on first use, so that `pentagym --help` imports next to nothing.
_HOMES = {
    "analysis.check": ("check",),
    "analysis.compare": ("compare",),
    "analysis.export": ("export",),
    "analysis.rescore": ("rescore",),
    "core.errors": ("Failure", "InputError", "RunError"),
    "core.settings": ("Limits",),
    "core.media": ("Audio", "Image", "Pdf"),
    "core.messages": ("Message", "ToolCall"),
    "core.rollout": ("Rollout", "Score"),
    "core.task": ("Task",),
    "environment.environment": ("Environment",),
    "harness": (
        *("MCP", "Command", "Done", "DynamicTools", "Episode", "SchemaTool", "SimulatedUser"),
        *("ToolLoop", "Workspace", "tool"),
    ),
    "environment.mixture": ("mix",),
    "environment.loading": ("load_environment",),
    "models.endpoint.model": ("Endpoint",),
    "models.scripted": ("ScriptedModel",),
    "reward": ("Rubric",),
    "rollout": ("evaluate", "read_rollouts"),
    "sandbox": ("Sandbox",),
    "traces": ("import_traces",),
    "distill.candidates": ("Candidate",),
    "distill.pipeline": ("distill",),
    "distill.handover.router": ("Router",),
    "trainer": ("sft", "train"),
}


def _load(name: str) -> Any:
    if name in ("reward", "tasks"):
        return importlib.import_module(f"pentagym.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"pentagym.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'pentagym' has no attribute {name!r}")


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `distill` would otherwise hide the function of that name.
        if not (name == "distill" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle sends only plain modules by name.
        return importlib.import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Package

if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
