"""The standard harness: call the model, run its tool calls, and repeat until it makes none."""

import asyncio
from collections.abc import Callable, Sequence

from pentagym.core.description import Description
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.errors import InputError, LimitReached
from pentagym.core.messages import Message
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.episode import Episode, check_turns
from pentagym.harness.system_prompt import System, check_system, with_system
from pentagym.harness.tools import Tools, ToolSet, ToolSource
from pentagym.harness.user import User
from pentagym.models.protocols import Sampling


class ToolLoop:
    """Calls the model and its tools in turn. With no tools, this is a single reply.

    `tools` are functions, sync or async, `pg.MCP` servers, and at most one class with methods
    marked `@pg.tool`. The class is constructed for each rollout, with the task if its constructor
    takes an argument. The reward finds it in `rollout.state`, and its `close` method, if any, is
    called after that.

    `system` is text, or a function from the task to text.

    With a `user`, a reply that has no tool calls is answered by it, until it ends the conversation.
    `max_turns` counts only the policy's turns.
    """

    def __init__(
        self,
        tools: Tools = (),
        *,
        system: System = None,
        max_turns: int = 10,
        user: User | None = None,
    ) -> None:
        check_system(system)
        check_turns(max_turns)
        if user is not None and User not in type(user).__mro__:
            raise InputError(f"user must be a pg.SimulatedUser(model), not {user!r}.")
        self.tools = ToolSet(tools)
        self.system = system
        self.max_turns = max_turns
        self.user = user

    def __fingerprint__(self) -> Description:
        return Description(
            "ToolLoop",
            **self.tools.describe_tools(),
            system=self.system,
            max_turns=self.max_turns,
            user=self.user,
        )

    @property
    def uses_model(self) -> bool:
        """Whether it calls a model other than the policy."""
        return self.user is not None and self.user.uses_model

    async def __call__(self, episode: Episode) -> None:
        if self.user is not None:
            self.user.check_task(episode.task)
        await run_loop(episode, self.opening(episode.task), self.tools, self.user, self.max_turns)

    def opening(self, task: Task) -> list[Message]:
        return with_system(self.system, task)

    async def close(self) -> None:
        """Called when a run ends."""
        await asyncio.gather(*(part.close() for part in (self.user, self.tools) if part))


async def run_loop(
    episode: Episode,
    opening: Sequence[Message],
    tools: ToolSource,
    user: User | None,
    max_turns: int,
    *,
    requested: Sampling | None = None,
    controls: Controls = NO_CONTROLS,
    prompt: Callable[[Sequence[Message]], Sequence[Message]] = lambda messages: messages,
) -> None:
    """The loop itself, which the bridges use too.

    `prompt` makes each call's messages from the conversation. The other keywords are those of
    `Episode.call`.
    """
    toolbox, messages = await tools.open(episode), list(opening)
    if user is not None:
        messages += await user.begin(episode, messages)
    if not episode.task.prompt and all(message.role == "system" for message in messages):
        raise InputError(
            f"Task {episode.task.id!r} has no prompt. Give it one, or give the ToolLoop a "
            "pg.SimulatedUser(..., speaks_first=True)."
        )
    for _ in range(max_turns):
        completion = await episode.call(prompt(messages), toolbox.specs, requested, controls)
        reply, cut_off = completion.reply, completion.stop != "end"
        messages.append(reply)
        if toolbox.handles(reply):
            if cut_off:  # it may hold half a call
                return
            observation = await toolbox.respond(episode, reply.tool_calls)
        elif user is not None:
            observation = await user.respond(episode, messages, cut_off=cut_off)
        else:
            return
        episode.rollout.tail = tuple(observation.messages)
        if observation.done:
            return
        messages += observation.messages
    raise LimitReached(Status.OUT_OF_TURNS)
