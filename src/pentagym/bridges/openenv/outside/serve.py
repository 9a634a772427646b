"""Serve an OpenEnv environment's app on a free loopback port, to the holder of a token.

`bridges.server_process` starts it, and describes what it reads and prints.
"""

import hmac
import json
import os
import signal
import socket
import sys
import threading
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

_WEB_PAGE = "openenv.core.env_server.web_interface"


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    folder = Path(job["folder"])
    sys.path[:1] = [str(folder), *job["before"]]
    sys.path += job["after"]
    _import_without_web_page()
    _tell_causes()
    app = partial(_guard, _find_app(folder, job["app"]), f"Bearer {job['token']}".encode())
    uvicorn: Any = import_module("uvicorn")
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    with answers:
        print(json.dumps({"port": listener.getsockname()[1]}), file=answers)
    config = uvicorn.Config(app, interface="asgi3", log_level="warning", ws_ping_interval=None)
    uvicorn.Server(config).run([listener])


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _import_without_web_page() -> None:
    """OpenEnv does without the page if it cannot be imported, and it takes most of the time."""
    modules: dict[str, Any] = sys.modules
    modules[_WEB_PAGE] = None
    try:
        import_module("openenv.core.env_server")
    except ImportError:
        pass  # the app's own import gives the error, if there still is one
    finally:
        del modules[_WEB_PAGE]


def _tell_causes() -> None:
    """OpenEnv says that an environment could not be made, and neither says nor logs why."""
    errors = sys.modules.get("openenv.core.env_server.exceptions")
    if kind := getattr(errors, "EnvironmentFactoryError", None):
        kind.__str__ = lambda error: f"{type(error.__cause__).__name__}: {error.__cause__}"


def _find_app(folder: Path, target: str) -> Any:
    """Some apps are written to be imported from inside their folder, and some as its package."""
    name, _, attribute = target.partition(":")
    try:
        module = import_module(name)
    except ImportError as error:
        if "relative import" not in str(error):
            raise
        module = import_module(f"{folder.name}.{name}")
    return vars(module)[attribute]


async def _guard(app: Any, bearer: bytes, scope: Any, receive: Any, send: Any) -> None:
    given = dict(scope.get("headers", ())).get(b"authorization", b"")
    if scope["type"] == "lifespan" or hmac.compare_digest(given, bearer):
        await app(scope, receive, send)
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    else:
        await send({"type": "http.response.start", "status": 401, "headers": []})
        await send({"type": "http.response.body"})


if __name__ == "__main__":
    main()
