"""Serve tools to an outside agent over MCP, for the length of one rollout."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any, NoReturn

from pentagym.core.errors import LimitReached, first_error
from pentagym.core.messages import from_text
from pentagym.core.status import Status
from pentagym.core.version import __version__
from pentagym.harness.episode import Episode
from pentagym.harness.mcp.tools import require_sdk
from pentagym.harness.tools import Done, Toolbox, ToolSource
from pentagym.system.listener import Access, listen

if TYPE_CHECKING:
    from mcp.server import Server


@dataclass(frozen=True)
class Offer:
    url: str
    """On a Unix socket this is http://localhost/mcp. Any loopback host and port will also do."""
    token: str = field(repr=False)


@asynccontextmanager
async def offer(
    episode: Episode, tools: ToolSource, *, unix_socket: str | Path | None = None
) -> AsyncIterator[Offer]:
    """Serve `tools` over streamable HTTP, on loopback or else on `unix_socket`.

    The tools' state is in `episode.state`, and is closed after the reward. Leaving the block waits
    for calls under way. A tool that fails the rollout cancels the block and raises from it, so use
    `async with` around the agent's run, not `episode.resources`. Whoever owns `tools` calls its
    `close` when the run ends.
    """
    require_sdk()
    from pentagym.harness.mcp.http import PATH, responding

    toolbox, token = await tools.open(episode), f"pg-{token_hex(24)}"
    with first_error():
        async with (
            asyncio.TaskGroup() as calls,
            responding(_server(_Caller(episode, toolbox, calls))) as responder,
            listen({PATH: responder.respond}, Access(token=token, unix_socket=unix_socket)) as url,
        ):
            yield Offer(url + PATH, token)


class _Caller:
    def __init__(self, episode: Episode, toolbox: Toolbox, calls: asyncio.TaskGroup) -> None:
        self.toolbox = toolbox
        self._episode = episode
        self._calls = calls
        self._context = copy_context()  # which names the thread that the state lives on
        self._lock = asyncio.Lock() if toolbox.in_order else nullcontext()
        self._ended = False

    async def call(self, name: str, arguments: str) -> str:
        """A call outlives its request, or a client that hangs up would leave it half done."""
        task = self._calls.create_task(self._run(name, arguments), context=self._context.copy())
        await asyncio.wait([task])
        if task.cancelled() or task.exception() is not None:
            return "Error: the rollout has ended."
        return task.result()

    async def _run(self, name: str, arguments: str) -> str:
        try:
            async with self._lock:
                if self._ended:  # a call that was waiting for its turn
                    raise LimitReached(Status.FINISHED)
                text = await self.toolbox.run(self._episode, name, arguments)
                if isinstance(text, Done):
                    self._end(name, text)
                return text
        except LimitReached:
            raise
        except Exception as error:
            # In case the harness catches it and continues.
            self._episode.failure = self._episode.failure or error
            raise

    def _end(self, name: str, result: Done) -> NoReturn:
        """Stop the agent, which never sees the result."""
        self._ended, rollout = True, self._episode.rollout
        calls = rollout.turns[-1].reply.tool_calls if rollout.turns else ()
        ids = [call.id for call in calls if call.name.endswith(name)]  # an agent may add a prefix
        self._episode.end([from_text("tool", result, id_) for id_ in ids[:1]])
        raise LimitReached(Status.FINISHED)


def _server(caller: _Caller) -> "Server[Any]":
    from mcp.server import Server

    from pentagym.harness.mcp.http import arguments_of, tool_list, tool_result

    async def list_tools(context: Any, params: Any) -> Any:
        return tool_list(caller.toolbox.specs)

    async def call_tool(context: Any, params: Any) -> Any:
        return tool_result(await caller.call(params.name, arguments_of(params)))

    return Server("pentagym", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)
