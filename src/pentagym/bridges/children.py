"""Start a bridge's `outside` package in another framework's Python, and serve models to it."""

import os
from pathlib import Path

from pentagym.gateway import server
from pentagym.harness.agents.command import without_proxy
from pentagym.harness.episode import Episode
from pentagym.models.protocols import ChatModel

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "WANDB_MODE": "disabled",
}
# Nothing is put on the path, where our files could shadow the environment's. The two packages above
# `outside` are empty stand-ins, as their __init__.py may import Pentagym.
_START = """
import importlib, sys, types
_, module, bridges, bridge = sys.argv
del sys.argv[1:]
for name, folder in ("_pentagym", bridges), ("_pentagym.bridge", bridge):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [folder]
importlib.import_module("_pentagym.bridge.outside." + module).main()
"""


def command(python: Path, bridge: str, module: str) -> list[str]:
    """Calls `main` of a module in `outside`, which may import its siblings and `...pipes`."""
    bridges = Path(__file__).parent
    return [str(python), "-P", "-c", _START, module, str(bridges), str(bridges / bridge)]


def variables(python: Path) -> dict[str, str]:
    """No telemetry, no proxy for the gateway, and that Python's scripts first on PATH."""
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    return NO_TELEMETRY | without_proxy() | {"PATH": path, "UV_PYTHON_DOWNLOADS": "never"}


async def route_to(model: ChatModel, episode: Episode) -> list[str]:
    """The URL and the key that reach it, until this rollout is scored. No call is a turn."""
    served = (await episode.resources.enter_async_context(server.use())).gateway
    key = served.register(model)
    episode.resources.callback(served.revoke, key)
    return [served.url, key]
