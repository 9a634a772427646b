"""One HTTP exchange, for the head, the agent or the resources server: they share a port."""

import re
from collections.abc import Awaitable, Callable

from aiohttp import web

from pentagym.bridges.keys import KEY
from pentagym.bridges.nemo_gym import results
from pentagym.bridges.nemo_gym.agent import Agent
from pentagym.bridges.nemo_gym.configs import Configs
from pentagym.bridges.nemo_gym.resources import LOST, Resources
from pentagym.bridges.serving.attempt import has_wrong_arguments
from pentagym.bridges.serving.bodies import read_object, response
from pentagym.core import secrets
from pentagym.core.dialect import Json
from pentagym.core.errors import RunError
from pentagym.harness.toolbox import refusal

_Post = Callable[[Json, str | None], Awaitable[web.Response]]

_HEALTH = ("", "health", "healthz", "livez", "readyz")
# With its observability on, Gym puts the rollout's id before each path.
_PREFIX = re.compile(r"/(ng-rollout/[^/]+/)?")


class Routes:
    def __init__(self, name: str, agent: Agent, resources: Resources, tools: set[str]) -> None:
        self._name = name
        self._tools = tools
        self._agent = agent
        self._resources = resources
        self._posts: dict[str, _Post] = {
            "run": self._run,
            "seed_session": self._seed,
            "verify": self._verify,
            "aggregate_metrics": self._aggregate,
        }

    async def handle(self, request: web.Request) -> web.Response:
        path = _PREFIX.sub("", request.path, count=1)
        if request.method not in ("GET", "HEAD", "POST"):
            return _error(405, "Only GET and POST are served.")
        try:
            if request.method != "POST":
                return self._get(path, request)
            cookie = request.cookies.get(self._name) or None
            return await self._post(path, await request.read(), cookie)
        except web.RequestPayloadError:
            return _error(400, "the body does not match its Content-Encoding or its length.")
        except ValueError as error:
            return _error(422, f"{error}.")
        except RecursionError:
            return _error(422, "the body is nested too deeply.")
        except RunError as error:
            return _error(503, str(error))

    def _get(self, path: str, request: web.Request) -> web.Response:
        """The head names this server as the client does, which holds behind a tunnel too."""
        url = request.url.origin()
        if path in _HEALTH:
            return response({"status": "ok"})
        if path == "global_config_dict_yaml":
            return response(Configs(self._name, url).gym())
        if path == "reverify_mode":
            # Gym's default: a tool may change things outside its session.
            return response("unknown")
        if path == "server_instances":
            place = {"host": url.host, "port": url.port, "url": str(url), "status": "success"}
            kinds = {self._name: "resources_servers", f"{self._name}_agent": "responses_api_agents"}
            names = ("config_path", "process_name", "name")
            return response(
                [dict.fromkeys(names, n) | {"server_type": k} | place for n, k in kinds.items()]
            )
        return _error(405 if path in self._posts else 404, f"There is no GET /{path}.")

    async def _post(self, path: str, body: bytes, cookie: str | None) -> web.Response:
        tools = None if cookie is None else await self._resources.tools(cookie)
        # A tool may be named like a route. Its arguments never hold a row's key.
        if cookie and path in (tools or ()) and not (path in self._posts and KEY.encode() in body):
            text = await self._resources.call(cookie, path, body.decode(errors="replace"))
            shown = secrets.redact(text.encode(errors="replace"))
            status = 422 if has_wrong_arguments(text, path) else 200
            return web.Response(
                body=shown, status=status, content_type="text/plain", charset="utf-8"
            )
        if path in self._posts:
            return await self._posts[path](read_object(body), cookie)
        if tools is not None:
            return web.Response(status=404, text=refusal(path, tools))
        if path not in self._tools:
            return _error(404, f"There is no POST /{path}.")
        if cookie is not None:
            return _error(410, LOST)
        return _error(400, "The cookie is missing: a tool needs the one from /seed_session.")

    async def _run(self, row: Json, cookie: str | None) -> web.Response:
        return response(await self._agent.run(row))

    async def _seed(self, row: Json, cookie: str | None) -> web.Response:
        seeded = response({})
        seeded.set_cookie(self._name, await self._resources.seed(row), httponly=True)
        return seeded

    async def _verify(self, row: Json, cookie: str | None) -> web.Response:
        verified = response(await self._resources.verify(row, cookie))
        if cookie is not None:  # or a client that keeps its jar would have its next row refused
            verified.del_cookie(self._name)
        return verified

    async def _aggregate(self, body: Json, cookie: str | None) -> web.Response:
        return response(results.aggregate(body))


def _error(status: int, text: str) -> web.Response:
    return response({"detail": text}, status)
