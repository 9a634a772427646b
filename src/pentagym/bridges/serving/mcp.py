"""An environment as an MCP server: its tools, and two more to get the task and to reply."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TextIO, cast

from aiohttp import web

from pentagym.bridges.serving.attempt import FAILED, REPLY, Attempt, transcript
from pentagym.bridges.serving.bodies import read_object
from pentagym.bridges.serving.sessions import FULL, Session, Sessions
from pentagym.core.dialects.base import Json, new_id
from pentagym.core.messages import Message, ToolCall, ToolSpec, as_text
from pentagym.core.version import __version__
from pentagym.harness.mcp.tools import require_sdk
from pentagym.harness.tools import refusal
from pentagym.system import threads
from pentagym.system.listener import Handler

require_sdk()

import anyio  # noqa: E402
from mcp import MCPError, stdio_server, types  # noqa: E402
from mcp.server import Server  # noqa: E402
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS  # noqa: E402

from pentagym.harness.mcp import http  # noqa: E402

PATH = http.PATH

_TASK = ToolSpec(
    "pentagym_task", "Get your task. Call this first.", {"type": "object", "properties": {}}
)
_INSTRUCTIONS = (
    f"Call {_TASK.name}, do the task with the other tools, and answer with {REPLY.name}."
)
_SESSION_HEADER = "Mcp-Session-Id"


@asynccontextmanager
async def routes(sessions: Sessions) -> AsyncIterator[dict[str, Handler]]:
    server = _server(lambda context: context.request.state.owner)
    async with http.responding(server) as responder:
        yield {PATH: partial(_handle, sessions, responder)}


async def over_stdio(sessions: Sessions, stdin: TextIO, stdout: TextIO) -> None:
    """The process is one session, which ends with its input."""
    session = sessions.open()
    server = _server(lambda context: session)

    async def lines() -> AsyncIterator[str]:
        # The SDK's own reader cannot be interrupted, so Ctrl-C would wait for another line.
        while line := await threads.call(stdin.readline):
            yield line

    async with stdio_server(cast(Any, lines()), anyio.wrap_file(stdout)) as (read, write):
        await server.run(read, write, server.create_initialization_options())


async def _handle(
    sessions: Sessions, responder: http.Responder, request: web.Request
) -> web.Response:
    """Sessions are kept here, as the SDK does not say when one of its own has ended."""
    if _SESSION_HEADER not in request.headers:
        return await _open(sessions, responder, request)
    if (session := sessions.find(request.headers[_SESSION_HEADER])) is None:
        return _error(404, "This session has ended. Connect again for a new one.")
    if request.method == "DELETE":
        sessions.end(session)
        return web.Response()
    with sessions.in_use(session):
        return await responder.respond(request, session)


async def _open(
    sessions: Sessions, responder: http.Responder, request: web.Request
) -> web.Response:
    if request.method != "POST":
        return await responder.respond(request)
    if _parsed(await request.read()).get("method") != "initialize":
        return _not_initialized(request.headers.get("MCP-Protocol-Version"))
    response = await responder.respond(request)
    if not isinstance(response.body, bytes) or "result" not in _parsed(response.body):
        return response
    if sessions.full:
        return _error(503, FULL)
    with sessions.in_use(session := sessions.open()):
        response.headers[_SESSION_HEADER] = session.id
    return response


def _not_initialized(requested: str | None) -> web.Response:
    supported = list(HANDSHAKE_PROTOCOL_VERSIONS)
    if requested is None or requested in supported:
        return _error(400, f"Send initialize first, and then its {_SESSION_HEADER} header.")
    # Later versions have no sessions. Clients that speak both fall back on this answer.
    text = f"This server needs sessions: use protocol {supported[-1]} or --stdio."
    versions = {"supported": supported, "requested": requested}
    return _error(400, text, types.UNSUPPORTED_PROTOCOL_VERSION, versions)


def _parsed(body: bytes) -> Json:
    try:
        return read_object(body)
    except ValueError:
        return {}


def _error(
    status: int, text: str, code: int = types.INVALID_REQUEST, data: Any = None
) -> web.Response:
    error = {"code": code, "message": text, "data": data}
    return web.json_response({"jsonrpc": "2.0", "id": None, "error": error}, status=status)


def _server(session_of: Callable[[Any], Session]) -> Server[Any]:
    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return http.tool_list(_tools(await session_of(context).attempt()))

    async def call_tool(context: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        return await _call(await session_of(context).attempt(), call)

    return Server(
        "pentagym",
        version=__version__,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _tools(attempt: Attempt) -> list[ToolSpec]:
    if not attempt.opening:
        raise MCPError(types.INTERNAL_ERROR, FAILED)
    if taken := {_TASK.name, REPLY.name} & {spec.name for spec in attempt.tools}:
        raise MCPError(types.INTERNAL_ERROR, f"The environment may not name a tool {min(taken)}.")
    return [_TASK, *attempt.tools, REPLY]


async def _call(attempt: Attempt, call: types.CallToolRequestParams) -> types.CallToolResult:
    names = [spec.name for spec in _tools(attempt)]
    if call.name not in names:
        return http.tool_result(refusal(call.name, names))
    if call.name == _TASK.name:
        return types.CallToolResult(content=http.content(transcript(attempt.opening, as_text)))
    if call.name != REPLY.name:
        tool_call = ToolCall(new_id("call_"), call.name, http.arguments_of(call))
        reply = Message("assistant", tool_calls=(tool_call,))
    elif isinstance(text := (call.arguments or {}).get("text"), str):
        reply = Message("assistant", text)
    else:
        return http.tool_result(f"Error: {REPLY.name} takes one string, named text.")
    if (following := await attempt.step(reply)) is None:
        return http.tool_result("Error: this task is over. Connect again for another.")
    if not attempt.done:
        return http.tool_result(transcript(following, as_text))
    return _final_result(attempt, following)


def _final_result(attempt: Attempt, last: Sequence[Message]) -> types.CallToolResult:
    status, reward = attempt.rollout.status, attempt.reward
    verdict = FAILED if reward is None else f"The task is over ({status}). Reward: {reward:g}"
    texts = [transcript(last, as_text), verdict] if last else [verdict]
    return types.CallToolResult(
        content=http.content(*texts),
        structured_content={"status": status.value, "reward": reward},
        is_error=reward is None,
    )
