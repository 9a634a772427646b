"""`openenv:URL` or `openenv:FOLDER`: the environment on an OpenEnv server.

`launcher` starts a folder's server, `tasks` finds the tasks, and `harness` runs an episode through
`client`. In the other direction, `server` serves ours.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pentagym.bridges.openenv import harness, launcher
from pentagym.bridges.openenv.client import Server, discover
from pentagym.bridges.openenv.tasks import MAX_SEEDS, find_tasks
from pentagym.core import secrets
from pentagym.core.description import named
from pentagym.core.errors import InputError
from pentagym.core.settings import check_count, check_not_negative
from pentagym.environment.environment import Environment
from pentagym.models.endpoint.address import Address
from pentagym.system.threads import run_sync


def find(address: str) -> Callable[..., Environment]:
    return partial(_environment, address)


def _environment(
    address: str,
    *,
    key_env: str | None = None,
    split: str | None = None,
    seeds: int | None = None,
    reset: dict[str, Any] | None = None,
    system: str | None = None,
    fields: str = "",
    reply: str | None = None,
    reward: Literal["last", "sum"] = "sum",
    unrewarded: float | None = None,
    max_turns: int = 30,
    show_errors: bool = False,
    random_starts: bool = False,
    wait: float = 600.0,
    python: str | None = None,
) -> Environment:
    check_count(seeds=seeds, max_turns=max_turns)
    check_not_negative(wait=wait)
    if seeds and split:
        raise InputError("Give seeds or split, not both.")
    if seeds and seeds > MAX_SEEDS:
        raise InputError(f"seeds is over {MAX_SEEDS:,}, which is the limit.")
    if package := launcher.find_package(address):
        server: Server = launcher.LocalServer(package, python, wait)
    elif python:
        raise InputError("python goes with an environment's folder, not a URL.")
    else:
        server = Server(_address(address, key_env), wait)
    info = run_sync(discover(server.address, with_tasks=not seeds))
    player = harness.Harness(
        server,
        info.action,
        reset or {},
        system,
        tuple(name.strip() for name in fields.split(",") if name.strip()),
        reply,
        max_turns,
        show_errors,
        random_starts,
        package.digest() if package else None,
        harness.text_field(info.action) if reply is None and unrewarded is None else None,
    )
    tasks, eval_tasks = run_sync(find_tasks(player, info.splits, split, seeds))
    return Environment(
        tasks,
        eval_tasks=eval_tasks,
        harness=player,
        reward=named("openenv", harness.reward, combine=reward, unrewarded=unrewarded or 0.0),
    )


def _address(url: str, key_env: str | None) -> Address:
    key = "" if key_env is None else secrets.from_variable(key_env, "key_env")
    url = re.sub(r"^ws(s?://)", r"http\1", url if "://" in url else f"http://{url}")
    try:
        Address(url, "")
    except InputError:
        raise InputError(
            "Give the server's URL, as in openenv:http://localhost:8000, or its folder."
        ) from None
    return Address(url, key, route="/ws")
