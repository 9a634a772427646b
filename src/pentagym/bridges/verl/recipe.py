"""The text in `agent_loop.yaml` from which each of verl's workers loads the environment."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pentagym.bridges.trainers.dataset import Catalog
from pentagym.core.errors import InputError
from pentagym.environment.loading import load_environment
from pentagym.reward.group import needs_group


def describe(address: str | Path, arguments: Mapping[str, Any]) -> str:
    """The address and arguments as JSON, with absolute paths for a worker in another directory."""
    if not isinstance(address, str | Path):
        raise InputError("verl's workers load the environment themselves, so give its address.")
    file, colon, name = str(address).rpartition(":")
    if Path(address).suffix == ".py" and Path(address).is_file():
        address = Path(address).resolve()
    elif file.endswith(".py") and Path(file).is_file():
        address = f"{Path(file).resolve()}{colon}{name}"
    try:
        text = json.dumps({"address": str(address), "arguments": dict(arguments)})
    except TypeError as error:
        raise InputError(f"The arguments go into a file, so must be JSON: {error}.") from None
    return text.replace("$", "\\u0024")  # OmegaConf would evaluate ${...}


def load(environment: str) -> Catalog:
    spec = json.loads(environment)
    env = load_environment(spec["address"], **spec["arguments"])
    if needs_group(env.reward):
        raise InputError(
            "This reward compares a task's samples with each other, but verl runs and scores each "
            "by itself. Use a reward of one rollout, or train with TRL or `pentagym train`."
        )
    return Catalog(env)
