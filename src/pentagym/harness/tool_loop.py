"""The standard harness: call the model, run its tool calls, and repeat until it makes none."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from pentagym.core.description import Description
from pentagym.core.dialects.base import NO_CONTROLS
from pentagym.core.errors import InputError, LimitReached
from pentagym.core.messages import Message, ToolCall
from pentagym.core.status import Status
from pentagym.harness.agents.calls import check_turns
from pentagym.harness.episode import Episode
from pentagym.harness.mcp.tools import MCP
from pentagym.harness.tools import Tool, Toolbox, tools_of
from pentagym.harness.user import SimulatedUser
from pentagym.system import threads

Tools = Iterable[Callable[..., Any] | MCP] | Callable[..., Any] | MCP


class ToolLoop:
    """With no tools, this is a single reply.

    `tools` are functions, sync or async, `pg.MCP` servers, and at most one class with methods
    marked `@pg.tool`. The class is made anew for each rollout, with the task if its constructor
    takes an argument. The reward finds it in `rollout.state`, and its `close` method, if any, is
    called after that.

    With a `user`, a reply that has no tool calls is answered by it, until it ends the conversation.
    `max_turns` counts only the policy's turns.
    """

    def __init__(
        self,
        tools: Tools = (),
        *,
        system: str | None = None,
        max_turns: int = 10,
        user: SimulatedUser | None = None,
    ) -> None:
        check_settings(system, max_turns)
        if not isinstance(user, SimulatedUser | None):
            raise InputError(f"user must be a pg.SimulatedUser(model), not {user!r}.")
        listed: list[Any] = [tools]
        if isinstance(tools, Iterable) and not isinstance(tools, str):
            listed = list(tools)
        given = [item for item in listed if not isinstance(item, MCP)]
        classes = [item for item in given if isinstance(item, type)]
        if len(classes) > 1:
            raise InputError("A ToolLoop takes one tool class, as a rollout has one state.")
        made = [t for i in given for t in (tools_of(i) if isinstance(i, type) else [Tool(i)])]
        self._listed = listed
        self._system = system
        self._max_turns = max_turns
        self._user = user
        self._toolbox = Toolbox(made, in_order=bool(classes))
        self._servers = [item for item in listed if isinstance(item, MCP)]
        self._state_class = classes[0] if classes else None
        self._takes_task = bool(classes) and _takes_task(classes[0])

    def __fingerprint__(self) -> Description:
        return Description(
            "ToolLoop",
            **self.describe_tools(),
            system=self._system,
            max_turns=self._max_turns,
            user=self._user,
        )

    def describe_tools(self) -> dict[str, Any]:
        """`tools` as given, and the specs of all but MCP's: these cover the parameters' types."""
        specs = [(spec.name, spec.description, spec.parameters) for spec in self._toolbox.specs]
        return {"tools": self._listed, "specs": specs}

    @property
    def uses_model(self) -> bool:
        """Whether it calls a model other than the policy."""
        return self._user is not None and not self._user._is_scripted

    async def close(self) -> None:
        """Called when a run ends."""
        users = [] if self._user is None else [self._user]
        await asyncio.gather(*(u._close() for u in users), *(s._close() for s in self._servers))

    async def __call__(self, episode: Episode) -> None:
        if self._user is not None:
            self._user._scenario(episode.task)  # a task without one fails before any model call
        toolbox = await self._open(episode)
        messages = self._opening(episode)
        results: list[Message] = []
        for _ in range(self._max_turns):
            # Not `chat`, which would check the whole conversation again for each turn.
            said = await episode.call(messages, toolbox.specs, episode.next_sampling(), NO_CONTROLS)
            # A reply that was cut off may hold half a call.
            if said.stop != "end":
                return
            messages.append(said.reply)
            if not (results := await self._respond(episode, toolbox, messages)):
                return
            messages += results
        episode.rollout.tail = tuple(results)
        raise LimitReached(Status.OUT_OF_TURNS)

    async def _open(self, episode: Episode) -> Toolbox:
        """Make this rollout's state and reach its servers. Both last until after the reward."""
        if self._state_class is not None:
            await self._make_state(episode, self._state_class)
        if not self._servers:
            return self._toolbox
        served = [tool for server in self._servers for tool in await server._open(episode)]
        return Toolbox([*self._toolbox.tools.values(), *served], in_order=True)

    async def _respond(
        self, episode: Episode, toolbox: Toolbox, messages: list[Message]
    ) -> list[Message]:
        """Tool results, the user's next message, or nothing if the conversation is over."""
        if messages[-1].tool_calls and toolbox.tools:
            return await _run_all(episode, toolbox, messages[-1].tool_calls)
        if self._user is None:
            return []
        said = await self._user._respond(episode.task, messages, episode.sampling.seed)
        return [] if said is None else [said]

    def _opening(self, episode: Episode) -> list[Message]:
        messages = episode.task.messages
        if self._system is None:
            return messages
        # Many chat templates take only one system message.
        if messages and messages[0].role == "system":
            return [Message("system", f"{self._system}\n\n{messages[0].content}"), *messages[1:]]
        return [Message("system", self._system), *messages]

    async def _make_state(self, episode: Episode, kind: type) -> None:
        episode.resources.enter_context(threads.one_thread())
        episode.state = await threads.call(kind, *([episode.task] if self._takes_task else []))
        close = getattr(episode.state, "close", None)
        if callable(close) and "close" not in self._toolbox.tools:
            episode.resources.push_async_callback(threads.call, close)


def check_settings(system: str | None, max_turns: int) -> None:
    if not isinstance(system, str | None):
        raise InputError(f"system must be text, not {system!r:.80}.")
    check_turns(max_turns)


async def _run_all(
    episode: Episode, toolbox: Toolbox, calls: tuple[ToolCall, ...]
) -> list[Message]:
    if len(calls) == 1 or toolbox.in_order:
        texts = [await toolbox.run(episode, call.name, call.arguments) for call in calls]
    else:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(toolbox.run(episode, c.name, c.arguments)) for c in calls]
        texts = [task.result() for task in running]
    return [Message("tool", t, tool_call_id=c.id) for c, t in zip(calls, texts, strict=True)]


def _takes_task(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(needed) > 1:
        raise InputError(
            f"{kind.__name__}() must take the task or nothing, not {len(needed)} values."
        )
    return bool(needed) or next((p.name == "task" for p in parameters), False)
