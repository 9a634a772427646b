"""Serve an environment over one of PROTOCOLS until a signal stops it."""

import asyncio
import importlib
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, Protocol, TextIO, runtime_checkable

from pentagym.bridges.serving import PROTOCOLS, Setup
from pentagym.bridges.serving.sessions import Sessions
from pentagym.bridges.tasks import for_training
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits, check_positive
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.reward.group import needs_group
from pentagym.rollout.evaluate import choose_tasks
from pentagym.system.listener import Access, listen, on_stop_signal
from pentagym.system.threads import run_sync

Pipes = tuple[TextIO, TextIO]


@runtime_checkable
class _OwnListener(Protocol):
    """The module of a protocol that needs a `Setup`, and so does its own listening."""

    async def over_http(
        self, sessions: Sessions, access: Access, setup: Setup, say: Callable[[str], None]
    ) -> None: ...


@runtime_checkable
class _Stdio(Protocol):
    """The module of a protocol that can also serve one session on standard input and output."""

    async def over_stdio(self, sessions: Sessions, stdin: TextIO, stdout: TextIO) -> None: ...


def serve(
    env: Environment,
    protocol: str,
    where: Access | Pipes,
    *,
    split: str | None,
    task_id: str | None,
    limits: Limits,
    idle_timeout: float,
    say: Callable[[str], None],
    setup: Setup,
) -> None:
    check_positive(idle_timeout=idle_timeout)
    if needs_group(env.reward):
        raise InputError("This reward compares a task's samples, but a session has only one.")
    tasks = _tasks(for_training(env) if split == "train" else env, split, task_id)
    module: Any = importlib.import_module(PROTOCOLS[protocol])
    held_out = split != "train" and env.eval_tasks is not None
    sessions = Sessions(env, tasks, limits, idle_timeout, partial(_report, say), held_out=held_out)
    if isinstance(where, Access) and isinstance(module, _OwnListener):
        splits = _splits(sessions, tasks, chosen=split is not None or task_id is not None)
        work = module.over_http(sessions, where, replace(setup, splits=splits), say)
    elif setup != Setup(setup.address) and not isinstance(module, _OwnListener):
        raise InputError(f"--out, --model and the endpoint's options do not go with {protocol}.")
    elif isinstance(where, Access):
        work = _over_http(module, sessions, where, say)
    elif isinstance(module, _Stdio):
        work = module.over_stdio(sessions, *where)
    else:
        raise InputError(f"{protocol} is served only over HTTP.")
    run_sync(_until_stopped(work, sessions))


def _tasks(env: Environment, split: str | None, task_id: str | None) -> Iterable[Task]:
    source = choose_tasks(env, None, split)
    source.scan()
    if task_id is None:
        return source
    if chosen := [task for task in source if task.id == task_id]:
        return chosen
    raise InputError(f"No task in {source.name} has the id {task_id!r}.")


def _splits(sessions: Sessions, tasks: Iterable[Task], chosen: bool) -> dict[str, Iterable[Task]]:
    """A trainer needs both splits, so it gets both unless the user chose a split or a task."""
    if not sessions.held_out:
        return {"train": tasks}
    if chosen:
        return {"validation": tasks}
    train = _tasks(for_training(sessions.env), "train", None)
    return {"train": train, "validation": tasks}


def _report(say: Callable[[str], None], rollout: Rollout) -> None:
    outcome = rollout.error if rollout.reward is None else f"reward {rollout.reward:g}"
    say(f"Task {rollout.task.id}: {rollout.status}, {outcome}")


async def _over_http(
    module: ModuleType, sessions: Sessions, access: Access, say: Callable[[str], None]
) -> None:
    async with module.routes(sessions) as routes, listen(routes, access) as url:
        say(f"Serving at {url}{module.PATH}")
        await asyncio.Event().wait()


async def _until_stopped(work: Coroutine[Any, Any, None], sessions: Sessions) -> None:
    serving = asyncio.create_task(work)
    on_stop_signal(serving.cancel)
    try:
        with suppress(asyncio.CancelledError):
            await serving
    finally:
        await sessions.close()
