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
# Imports the folders as one package, so that none of their files shadows one of the environment's.
_START = (
    "import importlib, sys, types; "
    "package = sys.modules['_pentagym'] = types.ModuleType('_pentagym'); "
    "_, module, *package.__path__ = sys.argv; del sys.argv[1:]; "
    "importlib.import_module('_pentagym.' + module).main()"
)


def command(python: Path, module: str, *folders: Path) -> list[str]:
    """Calls `main` of the module, which may import any file in the folders as its sibling."""
    return [str(python), "-P", "-c", _START, module, *map(str, folders)]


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
