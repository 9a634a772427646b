"""The HTTP pages in which an OpenEnv server describes itself and lists its tasks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from pentagym.bridges.openenv.player import check_split, split_of, task_at
from pentagym.bridges.serving.attempt import REPLY
from pentagym.bridges.serving.bodies import read_body, response
from pentagym.bridges.serving.sessions import Sessions
from pentagym.core.dialect import Json, optional, required
from pentagym.core.version import __version__
from pentagym.harness.listening import Handler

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


def pages(sessions: Sessions) -> dict[str, Handler]:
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
    """In OpenEnv each of these makes a new environment, so they cannot play an episode."""
    return response({"detail": "Episodes are played over the websocket at /ws."}, 404)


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
