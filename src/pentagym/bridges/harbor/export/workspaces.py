"""An environment's workspace and reward, apart from its harness, which Harbor's agent replaces."""

from types import SimpleNamespace
from typing import Any

from pentagym.core.errors import InputError, RewardFailure
from pentagym.core.rollout import Rollout, Score, Turn
from pentagym.core.task import Task
from pentagym.harness.agents.command import Command
from pentagym.harness.episode import Harness
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.workspace import Workspace
from pentagym.reward.group import needs_group
from pentagym.reward.scoring import Reward, score, uses_model
from pentagym.sandbox import Sandbox
from pentagym.system import threads


class _WorkOnly(Rollout):
    """An empty conversation would be scored as if the agent had said nothing."""

    @property
    def turns(self) -> list[Turn]:
        raise RewardFailure("It reads the conversation, and Harbor's verifier gets only files.")

    @turns.setter
    def turns(self, value: list[Turn]) -> None:
        """The constructor sets it."""


def check_exportable(harness: Harness, reward: Reward) -> None:
    if type(harness) is ToolLoop and issubclass(harness._state_class or object, Workspace):
        tools = harness._toolbox.tools.items()
        own = [n for n, t in tools if getattr(t, "function", None) is not vars(Workspace).get(n)]
        if harness._user is not None:
            raise InputError("it has a simulated user, and Harbor's agents take one prompt.")
        if own or harness._servers:
            name = f"the tool {own[0]}" if own else "its MCP tools"
            raise InputError(f"Harbor's agents bring their own tools, and would lack {name}.")
    elif type(harness) is not Command or not harness._sandbox:
        raise InputError(
            "it has no sandbox. Harbor's agents work on files, so it needs a ToolLoop with a "
            "pg.Workspace, or a sandboxed pg.Command. Try --format verifiers, or `pentagym serve`."
        )
    elif harness._tools is not None:
        raise InputError("Harbor's agents bring their own tools, and would lack the Command's.")
    if needs_group(reward) or uses_model(reward):
        raise InputError("its reward calls a model or compares samples, which a verifier cannot.")


async def make_state(harness: Any, task: Task) -> Any:
    """What the reward finds in `rollout.state`. Its sandbox has yet to start."""
    if isinstance(harness, ToolLoop):
        assert harness._state_class is not None
        return await threads.call(harness._state_class, *([task] if harness._takes_task else []))
    made = await threads.call(harness._sandbox if callable(harness._sandbox) else Workspace, task)
    if not isinstance(made, Sandbox | Workspace):
        raise InputError(f"The sandbox function must return a pg.Sandbox, not {made!r:.60}.")
    return SimpleNamespace(sandbox=made) if isinstance(made, Sandbox) else made


async def score_work(reward: Reward, task: Task, state: Any) -> Score:
    return await score(reward, _WorkOnly(task, _state=state))
