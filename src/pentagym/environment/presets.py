"""Run an environment's tasks and reward under a ready-made agent: `--harness NAME`."""

import copy
from typing import Protocol, runtime_checkable

from pentagym.core.errors import InputError
from pentagym.environment.environment import Environment
from pentagym.environment.mixture import MixedHarness
from pentagym.harness.agents.command import Command
from pentagym.harness.agents.presets import find_preset
from pentagym.harness.agents.presets.preset import Preset
from pentagym.harness.episode import Harness


@runtime_checkable
class HostsPreset(Protocol):
    """A bridge's harness that brings its own sandbox and steps, and runs an agent in them."""

    def with_preset(self, name: str) -> Harness: ...


def with_harness(env: Environment, name: str) -> Environment:
    """A copy that keeps the old harness's system text, tools, sandbox and budgets."""
    return _swap(env, find_preset(name), "this environment")


def _swap(env: Environment, preset: Preset, label: str) -> Environment:
    swapped = copy.copy(env)
    swapped.reference = None  # it calls the old harness's tools
    if env.parts:
        swapped.parts = {name: _swap(part, preset, name) for name, part in env.parts.items()}
        swapped.harness = MixedHarness(swapped.parts)
        return swapped
    try:
        if isinstance(env.harness, HostsPreset):
            swapped.harness = env.harness.with_preset(preset.name)
        else:
            swapped.harness = Command.replacing(env.harness, preset)
    except InputError as reason:
        raise InputError(f"{preset.name} cannot be the harness of {label}: {reason}") from None
    return swapped
