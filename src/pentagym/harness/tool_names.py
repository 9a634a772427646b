"""Undo the prefix that an agent puts on the names of an MCP server's tools.

A reward that looks at calls knows only the environment's names, and so should the trained model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pentagym.core.dialect import NO_CONTROLS, Controls
from pentagym.core.messages import Message
from pentagym.harness.agent_calls import AgentCalls
from pentagym.models.protocols import Completion, Request


@dataclass(frozen=True)
class Unprefixed:
    calls: AgentCalls
    prefix: str

    def describe(self) -> dict[str, str]:
        return self.calls.describe()

    def note_unread(self, reason: str) -> None:
        self.calls.note_unread(reason)

    async def count_tokens(self, request: Request) -> int:
        return await self.calls.count_tokens(request)

    async def complete(self, request: Request) -> Completion:
        return await self.complete_with(request, NO_CONTROLS)

    async def complete_with(self, request: Request, controls: Controls) -> Completion:
        """An environment's tool hides the agent's own of the same name."""
        names = [tool.name for tool in request.tools if tool.name.startswith(self.prefix)]
        ours = {name: name.removeprefix(self.prefix) for name in names}
        theirs = {short: name for name, short in ours.items()}
        tools = [
            replace(t, name=ours.get(t.name, t.name)) for t in request.tools if t.name not in theirs
        ]
        messages = [_renamed(message, ours) for message in request.messages]
        request = replace(request, messages=messages, tools=tools)
        result = await self.calls.complete_with(request, controls)
        return replace(result, reply=_renamed(result.reply, theirs))

    async def close(self) -> None:
        await self.calls.close()


def _renamed(message: Message, names: Mapping[str, str]) -> Message:
    calls = tuple(replace(c, name=names.get(c.name, c.name)) for c in message.tool_calls)
    return replace(message, tool_calls=calls)
