"""The standard harness: call the model, run its tool calls, and repeat until it makes none."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from pentagym.core import threads
from pentagym.core.clock import TimeLimit
from pentagym.core.errors import Failure, InputError, LimitReached
from pentagym.core.limits import check_positive
from pentagym.core.messages import Message, ToolCall
from pentagym.core.status import Status
from pentagym.harness.episode import Episode
from pentagym.harness.simulated_user import SimulatedUser
from pentagym.harness.tools import Tool, tools_of


class ToolLoop:
    """With no tools, this is a single reply.

    `tools` are functions, sync or async, and at most one class with methods marked `@pg.tool`.
    The class is made anew for each rollout, with the task if its constructor takes an argument.
    The reward finds it in `rollout.state`, and its `close` method, if any, is called after that.

    With a `user`, a reply that has no tool calls is answered by it, until it ends the conversation.
    `max_turns` counts only the policy's turns.
    """

    def __init__(
        self,
        tools: Iterable[Callable[..., Any]] | Callable[..., Any] = (),
        *,
        system: str | None = None,
        max_turns: int = 10,
        user: SimulatedUser | None = None,
    ) -> None:
        check_positive(max_turns=max_turns)
        if not isinstance(user, SimulatedUser | None):
            raise InputError(f"user must be a pg.SimulatedUser(model), not {user!r}.")
        given = [tools] if callable(tools) else list(tools)
        classes = [item for item in given if isinstance(item, type)]
        if len(classes) > 1:
            raise InputError("A ToolLoop takes one tool class, as a rollout has one state.")
        made = [t for i in given for t in (tools_of(i) if isinstance(i, type) else [Tool(i)])]
        if twice := [n for n, count in Counter(t.spec.name for t in made).items() if count > 1]:
            raise InputError(f"Two tools are named {twice[0]}.")
        self._system = system
        self._max_turns = max_turns
        self._user = user
        self._tools = {item.spec.name: item for item in made}
        self._specs = tuple(item.spec for item in made)
        self._state_class = classes[0] if classes else None
        self._takes_task = bool(classes) and _takes_task(classes[0])

    @property
    def uses_model(self) -> bool:
        """Whether it calls a model other than the policy."""
        return self._user is not None and self._user.uses_model

    async def close(self) -> None:
        if self._user is not None:
            await self._user.close()

    async def __call__(self, episode: Episode) -> None:
        if self._user is not None:
            self._user.scenario(episode.task)  # a task without one fails before any model call
        if self._state_class is not None:
            await self._make_state(episode, self._state_class)
        messages = self._opening(episode)
        results: list[Message] = []
        for _ in range(self._max_turns):
            reply = await episode.chat(messages, self._specs)
            # A reply that was cut off may hold half a call.
            if episode._rollout.turns[-1].stop != "end":
                return
            messages.append(reply)
            if not (results := await self._respond(episode, messages)):
                return
            messages += results
        episode._rollout.tail = tuple(results)
        raise LimitReached(Status.OUT_OF_TURNS)

    async def _respond(self, episode: Episode, messages: list[Message]) -> list[Message]:
        """Tool results, the user's next message, or nothing if the conversation is over."""
        if messages[-1].tool_calls and self._tools:
            return await self._run_all(episode, messages[-1].tool_calls)
        if self._user is None:
            return []
        said = await self._user.respond(episode.task, messages, episode._sampling.seed)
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
        if callable(close) and "close" not in self._tools:
            episode.resources.push_async_callback(threads.call, close)

    async def _run_all(self, episode: Episode, calls: tuple[ToolCall, ...]) -> list[Message]:
        # Calls on shared state run in the order written, so that the outcome can be repeated.
        if len(calls) == 1 or self._state_class is not None:
            return [await self._run(episode, call) for call in calls]
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(self._run(episode, call)) for call in calls]
        return [task.result() for task in running]

    async def _run(self, episode: Episode, call: ToolCall) -> Message:
        if call.name not in self._tools:
            return Message("tool", self._refusal(call), tool_call_id=call.id)
        seconds = episode._limits.tool_timeout
        try:
            async with TimeLimit(seconds):
                text = await self._tools[call.name].run(call.arguments, episode.state)
        except TimeoutError:
            # It may still be running and changing the state, so nothing after this can be trusted.
            raise Failure(
                f"The tool {call.name} took over {seconds:g} s (--tool-timeout)."
            ) from None
        return Message("tool", text, tool_call_id=call.id)

    def _refusal(self, call: ToolCall) -> str:
        problem = (
            f"unknown tool {call.name!r}" if call.name else "the call is not valid JSON with a name"
        )
        return f"Error: {problem}. The tools are: {', '.join(self._tools)}."


def _takes_task(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(needed) > 1:
        raise InputError(
            f"{kind.__name__}() must take the task or nothing, not {len(needed)} values."
        )
    return bool(needed) or next((p.name == "task" for p in parameters), False)
