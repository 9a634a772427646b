"""Run an environment's tasks and reward under a ready-made agent: `--harness NAME`."""

import copy

from pentagym.core.errors import InputError
from pentagym.environment import mixture
from pentagym.environment.environment import Environment
from pentagym.harness.agents.command import Command
from pentagym.harness.agents.presets import find_preset
from pentagym.harness.agents.presets.preset import Preset
from pentagym.harness.episode import Harness
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.tools import Toolbox, tools_of
from pentagym.harness.workspace import Workspace


def with_harness(env: Environment, name: str) -> Environment:
    """A copy that keeps the old harness's system text, tools, sandbox and budgets."""
    return _swap(env, find_preset(name), "this environment")


def _swap(env: Environment, preset: Preset, label: str) -> Environment:
    swapped = copy.copy(env)
    swapped.reference = None  # it calls the old harness's tools
    if env._parts:
        swapped._parts = {name: _swap(part, preset, name) for name, part in env._parts.items()}
        swapped.harness = mixture.MixedHarness(swapped._parts)
        return swapped
    try:
        swapped.harness = _replacement(env.harness, preset)
    except InputError as reason:
        raise InputError(f"{preset.name} cannot be the harness of {label}: {reason}") from None
    return swapped


def _replacement(old: Harness, preset: Preset) -> Harness:
    if hasattr(old, "_with_preset"):  # a bridge's, which brings its own sandbox and steps
        hosted: Harness = old._with_preset(preset.name)
        return hosted
    if type(old) is ToolLoop:
        new = _for_loop(old, preset)
    elif type(old) is Command and old._sandbox:
        new = copy.copy(old)
        new._command, new._preset = (preset.name,), preset
    else:
        raise InputError("it has a harness of its own, whose work its reward may depend on.")
    if new._tools is not None and not preset.takes_tools:
        raise InputError(f"it has tools, and {preset.name} can use only a shell.")
    return new


def _for_loop(loop: ToolLoop, preset: Preset) -> Command:
    if loop._user is not None:
        raise InputError("it has a simulated user, and the agent takes only one prompt.")
    kind = loop._state_class
    workspace = kind if kind is not None and issubclass(kind, Workspace) else None
    if workspace is None and not preset.takes_tools:
        raise InputError(f"it has no pg.Workspace, and {preset.name} can use only a shell.")
    new = Command.preset(
        preset.name, sandbox=workspace or True, system=loop._system, max_turns=loop._max_turns
    )
    rest = loop if workspace is None else _without(loop, workspace)
    new._tools = rest if rest._toolbox.tools or rest._servers or rest._state_class else None
    new._scratch = workspace is None
    return new


def _without(loop: ToolLoop, workspace: type[Workspace]) -> ToolLoop:
    """The agent works in the workspace's sandbox, with its own shell and file tools."""
    names = [tool.spec.name for tool in tools_of(workspace)]
    if own := [n for n in names if getattr(workspace, n, None) is not vars(Workspace).get(n, n)]:
        raise InputError(f"its workspace's tool {own[0]} cannot share a sandbox with the agent.")
    rest = copy.copy(loop)
    others = [tool for name, tool in loop._toolbox.tools.items() if name not in names]
    rest._toolbox, rest._state_class = Toolbox(others, in_order=False), None
    return rest
