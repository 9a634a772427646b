"""Use an environment's workspace and reward without its harness, which Harbor's agent replaces."""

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


def exportable_harness(harness: Harness, reward: Reward) -> ToolLoop | Command:
    """Return the harness. Raise InputError with the reason if Harbor cannot stand in for it."""
    if type(harness) is ToolLoop and issubclass(harness.tools.state_class or object, Workspace):
        tools = harness.tools.toolbox.tools.items()
        own = [n for n, t in tools if getattr(t, "function", None) is not vars(Workspace).get(n)]
        if harness.user is not None:
            raise InputError("it has a simulated user, and Harbor's agents take one prompt.")
        if own or harness.tools.sources:
            name = f"the tool {own[0]}" if own else "its MCP tools"
            raise InputError(f"Harbor's agents bring their own tools, and would lack {name}.")
    elif type(harness) is not Command or not harness.sandbox:
        raise InputError(
            "it has no sandbox. Harbor's agents work on files, so it needs a ToolLoop with a "
            "pg.Workspace, or a sandboxed pg.Command. Try --format verifiers, or `pentagym serve`."
        )
    elif harness.tools is not None:
        raise InputError("Harbor's agents bring their own tools, and would lack the Command's.")
    if needs_group(reward) or uses_model(reward):
        raise InputError("its reward calls a model or compares samples, which a verifier cannot.")
    return harness


async def make_state(harness: ToolLoop | Command, task: Task) -> Any:
    """Make what the reward finds in `rollout.state`. Its sandbox is not started yet."""
    if isinstance(harness, ToolLoop):
        return await harness.tools.make_state(task)
    made = await threads.call(harness.sandbox if callable(harness.sandbox) else Workspace, task)
    if not isinstance(made, Sandbox | Workspace):
        raise InputError(f"The sandbox function must return a pg.Sandbox, not {made!r:.60}.")
    return SimpleNamespace(sandbox=made) if isinstance(made, Sandbox) else made


async def score_work(reward: Reward, task: Task, state: Any) -> Score:
    return await score(reward, _FilesOnlyRollout(task, _state=state))


class _FilesOnlyRollout(Rollout):
    """Reading its turns raises, or the reward would score an agent that had said nothing."""

    @property
    def turns(self) -> list[Turn]:
        raise RewardFailure("It reads the conversation, and Harbor's verifier gets only files.")

    @turns.setter
    def turns(self, value: list[Turn]) -> None:
        """The constructor sets it."""
