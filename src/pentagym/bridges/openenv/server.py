"""An environment as an OpenEnv server.

Episodes run over /ws, JSON-RPC over /ws and /mcp, and HTTP pages give the schema and the tasks.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import web

from pentagym.bridges.openenv.client import Frames
from pentagym.bridges.openenv.session import EnvSession, Refused, check_split, split_of, task_at
from pentagym.bridges.serving.attempt import REPLY
from pentagym.bridges.serving.bodies import encoded, read_body, read_object, response
from pentagym.bridges.serving.sessions import FULL, MAX_SESSIONS, Sessions
from pentagym.core.dialects.base import Json, optional, required
from pentagym.core.version import __version__
from pentagym.system.listener import MAX_BODY_BYTES, Handler

PATH = ""

_CLOSING_SECONDS = 1.0
_ENDED = "session_id names no open session"
_PARSE_ERROR, _NO_METHOD, _INVALID, _SERVER_ERROR = -32700, -32601, -32602, -32000
_NAME = "pentagym"
_API_VERSION = "1.0.0"  # of OpenEnv's HTTP standard
_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_FIELDS = {
    "action": {
        "type": {"enum": ["call_tool", "list_tools"]},
        "tool_name": _TEXT,
        "arguments": _OBJECT,
    },
    "observation": {
        "tool_name": _TEXT,
        "result": _OBJECT,
        "error": {"type": ["object", "null"]},
        "metadata": _OBJECT,
    },
    "reset_observation": {"messages": {"type": "array", "items": _OBJECT}, "metadata": _OBJECT},
    "state": {
        "episode_id": {"type": ["string", "null"]},
        "step_count": {"type": "integer"},
        "task_id": _TEXT,
    },
}
_ABOUT = (
    "A Pentagym environment. Connect to /ws and reset for the task's messages. Do it with the "
    f"tools, and answer with {REPLY.name}."
)


@asynccontextmanager
async def routes(sessions: Sessions) -> AsyncIterator[dict[str, Handler]]:
    server = _Server(sessions)
    yield _pages(sessions) | {"/ws": server.websocket, "/mcp": server.post}


class _Server:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._created: dict[str, EnvSession] = {}
        """Sessions made over JSON-RPC, as MCPToolClient makes them. They outlive a socket."""

    async def websocket(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES, timeout=_CLOSING_SECONDS)
        await socket.prepare(request)
        with suppress(ConnectionError):
            if last := await self._serve(socket, request.query.get("session_id")):
                await socket.send_str(encoded(last))
            await socket.close()
        return socket

    async def post(self, request: web.Request) -> web.Response:
        """Errors have status 200 too, which `openenv validate` and their client insist on."""
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        try:
            body = await read_body(request)
        except ValueError as error:
            return response(_rpc_error(None, _PARSE_ERROR, error))
        return response(await self._rpc(body, None))

    async def _serve(self, socket: web.WebSocketResponse, session_id: str | None) -> Json | None:
        """Returns why the server is hanging up, if it is the server that does."""
        if session_id is None and self._sessions.full:
            counts = {"active_sessions": MAX_SESSIONS, "max_sessions": MAX_SESSIONS}
            return _error("CAPACITY_REACHED", FULL, **counts)
        client = EnvSession(self._sessions) if session_id is None else self._find(session_id)
        if client is None:
            return _error("SESSION_ERROR", _ENDED)
        frames = Frames(socket)
        responding = asyncio.create_task(self._respond(socket, frames, client))
        tasks = [responding, frames.reading, asyncio.create_task(client.session.ended.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                return responding.result()
            expired = client.session.ended.is_set()
            return _error("SESSION_ERROR", "This session has ended.") if expired else None
        finally:
            for task in tasks:
                task.cancel()
            if session_id is None:
                self._sessions.end(client.session)

    async def _respond(
        self, socket: web.WebSocketResponse, frames: Frames, client: EnvSession
    ) -> None:
        self._touch(client)
        while (frame := await frames.next()) is not None:
            with self._sessions.in_use(client.session):
                answer = await self._answer(frame, client)
            if answer is None:
                return
            await socket.send_str(encoded(answer))

    async def _answer(self, frame: str | bytes, client: EnvSession) -> Json | None:
        try:
            message = read_object(frame)
        except ValueError as error:
            return _error("INVALID_JSON", error)
        try:
            match message.get("type"):
                case "reset":
                    data = await client.reset(optional(message, "data", dict) or {})
                    return {"type": "observation", "data": data}
                case "step":
                    data = await client.step(required(message, "data", dict))
                    return {"type": "observation", "data": data}
                case "state":
                    return {"type": "state", "data": client.state()}
                case "mcp":
                    data = await self._rpc(required(message, "data", dict), client)
                    return {"type": "mcp", "data": data}
                case "close":
                    return None
        except ValueError as error:
            field, _, problem = str(error).partition(" ")  # each begins with the field's name
            return _error("VALIDATION_ERROR", error, errors=[{"loc": [field], "msg": problem}])
        except Refused as error:
            return _error("EXECUTION_ERROR", error)
        return _error("UNKNOWN_TYPE", "type must be one of: reset, step, state, mcp, close")

    async def _rpc(self, request: Json, own: EnvSession | None) -> Json:
        """`own` is the session of the socket that the request came over."""
        number = request.get("id") if isinstance(request.get("id"), int | str) else None
        try:
            method, params = required(request, "method", str), optional(request, "params", dict)
            result = await self._result(method, params or {}, own)
        except ValueError as error:
            return _rpc_error(number, _INVALID, error)
        except Refused as error:
            return _rpc_error(number, _SERVER_ERROR, error)
        if result is None:
            return _rpc_error(number, _NO_METHOD, f"method {method:.80} is not known")
        return {"jsonrpc": "2.0", "id": number, "result": result}

    async def _result(self, method: str, params: Json, own: EnvSession | None) -> Json | None:
        if method == "openenv/session/create":
            return {"session_id": (own or self._create()).session.id}
        if method == "tools/list" and own is None and "session_id" not in params:
            client = self._create()
            try:
                return {"tools": await client.tools("inputSchema")}
            finally:
                self._sessions.end(client.session)
        if method not in ("tools/list", "tools/call", "openenv/session/close"):
            return None
        if not (found := own or self._find(required(params, "session_id", str))):
            raise ValueError(_ENDED)
        with self._sessions.in_use(found.session):
            return await self._in_session(method, params, found)

    async def _in_session(self, method: str, params: Json, client: EnvSession) -> Json:
        if method == "tools/list":
            return {"tools": await client.tools("inputSchema")}
        if method == "tools/call":
            step = await client.call(required(params, "name", str), params)
            return {**step["observation"]["result"], "reward": step["reward"], "done": step["done"]}
        self._sessions.end(client.session)
        return {"session_id": client.session.id, "closed": True}

    def _create(self) -> EnvSession:
        if self._sessions.full:
            raise Refused(FULL)
        self._created = {id_: p for id_, p in self._created.items() if self._sessions.find(id_)}
        client = EnvSession(self._sessions)
        self._created[client.session.id] = client
        self._touch(client)
        return client

    def _find(self, session_id: str) -> EnvSession | None:
        return self._created.get(session_id) if self._sessions.find(session_id) else None

    def _touch(self, client: EnvSession) -> None:
        """Start the idle timer, so that a session that never sends anything expires too."""
        with self._sessions.in_use(client.session):
            pass


def _error(code: str, message: object, **more: Any) -> Json:
    return {"type": "error", "data": {"message": str(message), "code": code, **more}}


def _rpc_error(number: Any, code: int, message: object) -> Json:
    return {"jsonrpc": "2.0", "id": number, "error": {"code": code, "message": str(message)}}


def _pages(sessions: Sessions) -> dict[str, Handler]:
    gets: dict[str, Any] = {
        "/health": {"status": "healthy"},
        "/metadata": {"name": _NAME, "description": _ABOUT, "version": __version__},
        "/schema": {name: _OBJECT | {"properties": fields} for name, fields in _FIELDS.items()},
        "/list_environments": [_NAME],
        f"/{_NAME}/splits": [split_of(sessions)],
    }
    posts: dict[str, Callable[[Sessions, Json], Json]] = {
        f"/{_NAME}/num_tasks": lambda served, _: {"num_tasks": len(served.tasks)},
        f"/{_NAME}/task": _task,
        f"/{_NAME}/tasks": _task_range,
        f"/{_NAME}/task_range": _task_range,
    }
    gets["/openapi.json"] = _openapi(dict.fromkeys(gets, "get") | dict.fromkeys(posts, "post"))
    return {
        **{path: partial(_get, page) for path, page in gets.items()},
        **{path: partial(_post, sessions, answer) for path, answer in posts.items()},
        **dict.fromkeys(("/reset", "/step", "/state"), _stateless),
    }


async def _get(page: Any, request: web.Request) -> web.Response:
    if request.method != "GET":
        raise web.HTTPMethodNotAllowed(request.method, ["GET"])
    return response(page)


async def _post(
    sessions: Sessions, answer: Callable[[Sessions, Json], Json], request: web.Request
) -> web.Response:
    if request.method != "POST":
        raise web.HTTPMethodNotAllowed(request.method, ["POST"])
    try:
        body = await read_body(request)
        required(body, "split", str)
        check_split(sessions, body)
        return response(answer(sessions, body))
    except ValueError as error:
        return response({"detail": str(error)}, 422)


async def _stateless(request: web.Request) -> web.Response:
    """In OpenEnv each of these makes a new environment, so they cannot run an episode."""
    return response({"detail": "Episodes run over the websocket at /ws."}, 404)


def _task(sessions: Sessions, body: Json) -> Json:
    return {"task": _listed(sessions, required(body, "index", int))}


def _task_range(sessions: Sessions, body: Json) -> Json:
    chosen = slice(optional(body, "start", int), optional(body, "stop", int))
    tasks = [_listed(sessions, index) for index in range(len(sessions.tasks))[chosen]]
    return {"tasks": tasks, "env_name": _NAME}


def _listed(sessions: Sessions, index: int) -> Json:
    """Just what reset needs. The rest of a task may be meant for the reward alone."""
    return {"task_id": task_at(sessions, index).id}


def _openapi(methods: dict[str, str]) -> Json:
    answers = {"responses": {"200": {"description": "JSON"}}}
    paths = {path: {method: answers} for path, method in (methods | {"/mcp": "post"}).items()}
    return {"openapi": "3.1.0", "info": {"title": _NAME, "version": _API_VERSION}, "paths": paths}
