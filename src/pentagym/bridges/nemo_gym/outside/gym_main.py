"""`config` merges a config with Gym's own parser, and `serve` runs one resources server.

An agent whose own code is to run is served by the same process. Each reads its job as a line of
JSON, and answers with one. All other output goes to stderr.
"""

import hmac
import importlib.metadata
import json
import os
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

JUDGE, POLICY, SERVER, AGENT = (f"{name}.invalid" for name in ("judge", "policy", "gym", "agent"))
"""The hosts in a server's config. `_request` sends each one's calls to where it really is."""
JUDGE_URL = f"http://{JUDGE}:80"
ROUTES_HEADER = "x-pentagym-routes"
"""`{host: [url, key]}` as JSON: the gateway, for the model calls that this request leads to."""
AGENT_HEADER = "x-pentagym-agent"
"""A request that has it is for the agent."""
UNSET = "pentagym_unset"
"""`{UNSET: why}` stands for a value that cannot be resolved."""

_Send = Callable[[dict[str, Any]], Awaitable[None]]


class _Merged(Exception):
    """Stops Gym's parser before it picks ports, starts exporters or demands models."""


def read_config(job: dict[str, Any]) -> dict[str, Any]:
    gym, omegaconf = import_module("nemo_gym.global_config"), import_module("omegaconf")

    def stop(parser: Any, config: Any) -> None:
        raise _Merged(config)

    if "raise_on_missing_values" not in vars(gym.GlobalConfigDictParser):
        raise SystemExit("This release of NeMo Gym is too old. Use 0.5 or later.")
    gym.GlobalConfigDictParser.raise_on_missing_values = stop
    policy = {"responses_api_models": {"pentagym": {"entrypoint": "app.py"}}}
    given = {"config_paths": [job["config"]], "policy_model": policy}
    given |= {"policy_base_url": f"{JUDGE_URL}/v1", "policy_api_key": "judge"}
    options = gym.GlobalConfigDictParserConfig(
        initial_global_config_dict=omegaconf.OmegaConf.create(
            given | {"policy_model_name": "judge"}
        ),
        skip_load_from_cli=True,
    )
    try:
        gym.GlobalConfigDictParser().parse(options)
    except _Merged as merged:
        versions = {each.name: each.version for each in importlib.metadata.distributions()}
        site = str(Path(str(omegaconf.__file__)).parents[1])
        return {"config": _plain(merged.args[0], omegaconf), "installed": versions, "site": site}
    raise SystemExit("This release of NeMo Gym merges its configs in a way that is not supported.")


def _plain(node: Any, omegaconf: Any) -> Any:
    def item(key: Any) -> Any:
        try:
            return _plain(node[key], omegaconf)
        except omegaconf.errors.OmegaConfBaseException as error:
            return {UNSET: str(error).splitlines()[0]}

    if isinstance(node, omegaconf.DictConfig):
        return {key: item(key) for key in node}
    if isinstance(node, omegaconf.ListConfig):
        return [item(index) for index in range(len(node))]
    return node


@dataclass
class _Calls:
    """The calls that serving one request leads to."""

    routes: dict[str, list[str]]
    own: list[str]
    """This process's URL and token."""
    path: str
    failure: str = ""
    status: int = 503
    unanswered: int = 0
    """Those that the server has stopped waiting for."""


_calls: ContextVar[_Calls] = ContextVar("calls")


def serve(job: dict[str, Any], answers: TextIO) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The values are resolved already, so none may be read as an interpolation.
    os.environ["NEMO_GYM_CONFIG_DICT"] = json.dumps(job["config"], ensure_ascii=False).replace(
        "${", "\\\\${"
    )
    os.environ["NEMO_GYM_CONFIG_PATH"] = job["programs"][SERVER][0]
    import_module("nemo_gym.global_config").get_global_config_dict()
    del os.environ["NEMO_GYM_CONFIG_DICT"]  # it may hold keys, and the server may run model code
    original: Any = import_module("nemo_gym.server_utils").request
    redirected = partial(_request, original)
    for name, module in list(sys.modules.items()):
        if name.startswith("nemo_gym.") and vars(module).get("request") is original:
            vars(module)["request"] = redirected
    apps = {host: _build(*program) for host, program in job["programs"].items()}
    _listen(apps, job["token"], answers)


def _build(instance: str, entrypoint: str) -> Any:
    """Run a server's program, and take the app that it would have uvicorn serve."""
    uvicorn: Any = import_module("uvicorn")
    given = []
    uvicorn.run = lambda app, **gyms_options: given.append(app)
    os.environ["NEMO_GYM_CONFIG_PATH"], sys.argv[:] = instance, [entrypoint]
    sys.path.append(str(Path(entrypoint).parent))
    runpy.run_path(entrypoint, run_name="__main__")
    if not given:
        raise SystemExit(f"{entrypoint} ended without starting a server.")
    return given[0]


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


async def _request(original: Callable[..., Any], method: str, url: str, **options: Any) -> Any:
    """Gym's HTTP client, with calls to our hosts redirected, and their failures noted."""
    host, _, path = url.removeprefix("http://").partition(":80/")
    if host not in (JUDGE, POLICY, SERVER, AGENT):
        return await original(method, url, **options)
    calls, local = _calls.get(), host in (SERVER, AGENT)
    if not local and host not in calls.routes:
        calls.failure = "It called a judge. Give it one with --arg judge=MODEL."
        raise ConnectionError(calls.failure)
    base, key = calls.own if local else calls.routes[host]
    options["headers"] = {"Authorization": f"Bearer {key}"}
    if local:
        options["headers"][ROUTES_HEADER] = json.dumps(calls.routes)
        options["headers"] |= {AGENT_HEADER: "1"} if host == AGENT else {}
    calls.unanswered += 1
    response = await original(method, f"{base}/{path}", **options)
    calls.unanswered -= 1
    if not local and response.status != 200:
        calls.failure = f"Its {host.partition('.')[0]} failed: {await response.text()}"
    elif host == POLICY:
        try:
            kind = import_module("nemo_gym.openai_utils").NeMoGymResponse
            kind.model_validate(json.loads(await response.text()))
        except ValueError as error:
            calls.failure = f"Gym cannot read the policy's reply as Pentagym wrote it: {error}"
    elif not calls.failure and _is_failure(calls.path, path, response.status):
        calls.status = 500 if (path, response.status) == ("verify", 500) else 503
        calls.failure = f"/{path} failed: {await response.text()}"
    return response


def _is_failure(serving: str, path: str, status: int) -> bool:
    """Outside /run, the path is a tool's name, which the model chose."""
    is_step = serving == "/run" and path in ("seed_session", "verify")
    return status == 503 or (is_step and status != 200)


def _listen(apps: dict[str, Any], token: str, answers: TextIO) -> None:
    """One process, on a free loopback port, which is told once the app's own start has passed."""
    uvicorn: Any = import_module("uvicorn")
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    guarded = partial(_handle, apps, [f"http://127.0.0.1:{port}", token])
    config = uvicorn.Config(guarded, interface="asgi3", access_log=False, timeout_keep_alive=30)
    server = uvicorn.Server(config)
    start = server.startup

    async def start_and_answer(sockets: Any) -> None:
        await start(sockets)
        if server.started:
            _answer({"port": port}, answers)

    server.startup = start_and_answer
    server.run([listener])


async def _handle(
    apps: dict[str, Any], own: list[str], scope: Any, receive: Any, send: _Send
) -> None:
    """Some servers and agents score 0 when a call fails. That response is replaced by an error."""
    if scope["type"] == "lifespan":
        await apps[SERVER](scope, receive, send)
        return
    headers = dict(scope["headers"])
    if not hmac.compare_digest(headers.get(b"authorization", b""), f"Bearer {own[1]}".encode()):
        await _refuse(send, 401, "The token is missing or wrong.")
        return
    routes = json.loads(headers.get(ROUTES_HEADER.encode(), b"{}"))
    _calls.set(calls := _Calls(routes, own, scope["path"]))
    replaced = False

    async def checked(message: dict[str, Any]) -> None:
        nonlocal replaced
        if message["type"] == "http.response.start" and (calls.failure or calls.unanswered):
            replaced = True
            await _refuse(send, calls.status, calls.failure or "It gave up waiting for a call.")
        if not replaced:
            await send(message)

    await apps[AGENT if AGENT_HEADER.encode() in headers else SERVER](scope, receive, checked)


async def _refuse(send: _Send, status: int, detail: str) -> None:
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body", "body": json.dumps({"detail": detail}).encode()})


def _answer(value: Any, answers: TextIO) -> None:
    with answers:
        answers.write(json.dumps(value) + "\n")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if Path(str(import_module("ray").__file__)).parent != Path(__file__).parent:
        raise SystemExit("This Python has imported the real Ray already, which must not start.")
    job = json.loads(sys.stdin.buffer.readline())
    if sys.argv[1] == "config":
        _answer(read_config(job), answers)
    else:
        serve(job, answers)


if __name__ == "__main__":
    main()
