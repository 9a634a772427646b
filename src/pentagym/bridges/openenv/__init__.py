"""`openenv:URL`: the environment on a running OpenEnv server. The package is not needed.

`harness` runs an episode through `client`. In the other direction, `server` serves ours.
"""

import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pentagym.bridges.openenv import harness
from pentagym.bridges.openenv.client import Server, Split, discover
from pentagym.core import secrets
from pentagym.core.description import named
from pentagym.core.errors import InputError, unknown
from pentagym.core.settings import check_count, check_not_negative
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.models.endpoint.address import Address
from pentagym.system.threads import run_sync
from pentagym.tasks.rows import Located
from pentagym.tasks.source import TaskSource

MAX_TASKS = 10_000_000

_SEEDS = 100
_FIRST_HELD_OUT_SEED = 1_000_000_000  # so that no number of training seeds reaches them


def find(address: str) -> Callable[..., Environment]:
    return partial(_environment, address)


def _environment(
    url: str,
    *,
    key_env: str | None = None,
    split: str | None = None,
    seeds: int | None = None,
    reset: dict[str, Any] | None = None,
    system: str | None = None,
    fields: str = "",
    reply: str | None = None,
    reward: Literal["last", "sum"] = "last",
    unrewarded: float = 0.0,
    max_turns: int = 30,
    show_errors: bool = False,
    wait: float = 600.0,
) -> Environment:
    check_count(seeds=seeds, max_turns=max_turns)
    check_not_negative(wait=wait)
    if seeds and split:
        raise InputError("Give seeds or split, not both.")
    address = _address(url, key_env)
    info = run_sync(discover(address, with_tasks=not seeds))
    if split or info.splits:
        tasks, eval_tasks = _from_splits(info.splits, split)
    else:
        tasks, eval_tasks = _from_seeds(seeds or _SEEDS)
    shown = tuple(name.strip() for name in fields.split(",") if name.strip())
    server = Server(address, wait)
    return Environment(
        tasks,
        eval_tasks=eval_tasks,
        harness=harness.Harness(
            server, info.action, reset or {}, system, shown, reply, max_turns, show_errors
        ),
        reward=named("openenv", harness.reward, combine=reward, unrewarded=unrewarded),
    )


def _address(url: str, key_env: str | None) -> Address:
    key = "" if key_env is None else secrets.from_variable(key_env, "key_env")
    url = re.sub(r"^ws(s?://)", r"http\1", url if "://" in url else f"http://{url}")
    try:
        Address(url, "")
    except InputError:
        raise InputError("Give the server's URL, as in openenv:http://localhost:8000") from None
    return Address(url, key, route="/ws")


def _from_splits(splits: list[Split], name: str | None) -> tuple[TaskSource, TaskSource | None]:
    if name is not None:
        for split in splits:
            if split.name == name:
                return _source(split.name, range(split.size)), None
        if not splits:
            raise InputError(f"The server has no split {name!r}, as it lists none.")
        raise InputError(unknown("split", name, (split.name for split in splits)))
    training = [_source(s.name, range(s.size)) for s in splits if s.for_training]
    held_out = [_source(s.name, range(s.size)) for s in splits if not s.for_training]
    if not training:
        logging.getLogger("pentagym").warning(
            "The server has no training split, so %r is used, and nothing is held out.",
            splits[0].name,
        )
        return held_out[0], None
    return training[0], held_out[0] if held_out else None


def _from_seeds(count: int) -> tuple[TaskSource, TaskSource]:
    held_out = range(_FIRST_HELD_OUT_SEED, _FIRST_HELD_OUT_SEED + max(1, count // 5))
    return _source(None, range(count)), _source(None, held_out)


def _source(split: str | None, numbers: range) -> TaskSource:
    name = "the seeds" if split is None else f"the server's split {split!r}"
    if numbers.stop - numbers.start > MAX_TASKS:
        raise InputError(f"There are over {MAX_TASKS:,} tasks in {name}, which is the limit.")
    return TaskSource(name, partial(_read, split, numbers))


def _read(split: str | None, numbers: range, base: Path | None) -> Iterator[Located]:
    """Every task has a seed, so that its samples see the same random events."""
    for number in numbers:
        reset = {"seed": number} | ({} if split is None else {"split": split, "index": number})
        task = Task(harness.FROM_SERVER, id=f"{split or 'seed'}-{number}", data={"reset": reset})
        yield f"task {task.id}", task
