"""`harbor:DIR`: Harbor's task folders, in our sandbox and with any harness."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from pentagym.bridges.harbor import datasets
from pentagym.bridges.harbor.agents import shell_loop
from pentagym.bridges.harbor.config import Images, Network, Options
from pentagym.bridges.harbor.images import Engine, find_engine
from pentagym.bridges.harbor.plans import Plan
from pentagym.bridges.harbor.sandboxes import Sites
from pentagym.bridges.harbor.trials import Trials, verifier
from pentagym.core.description import named
from pentagym.core.errors import InputError
from pentagym.core.settings import check_count, check_positive
from pentagym.environment.environment import Environment
from pentagym.harness.agents.calls import MAX_TURNS
from pentagym.harness.agents.command import Command
from pentagym.harness.tool_loop import ToolLoop
from pentagym.sandbox import rooted
from pentagym.tasks.splits import split

_SYSTEM = (
    "Carry out the task in a Linux sandbox, with the shell tool. When it is done, reply without "
    "calling a tool."
)


def find(address: str) -> Callable[..., Environment]:
    if not address:
        raise InputError("Name a Harbor task, or a folder of them: harbor:DIR.")
    return partial(_environment, Path(address).expanduser().resolve())


def _environment(
    folder: Path,
    *,
    images: Images = "auto",
    network: Network = "none",
    variables: str = "",
    reward: str | None = None,
    held_out: float = 0.0,
    skip_unsupported: bool = False,
    as_root: bool = False,
    guard_programs: bool = True,
    system: str = _SYSTEM,
    max_turns: int = MAX_TURNS,
    command_timeout: float = 180.0,
    disk_mb: int = 2048,
    harness: Any = None,
) -> Environment:
    check_positive(command_timeout=command_timeout)
    check_count(disk_mb=disk_mb)
    _check_harness(harness)
    options = Options(
        images=images,
        network=network,
        variables=tuple(sorted(variables.replace(",", " ").split())),
        as_root=as_root,
        guard_programs=guard_programs,
        reward=reward,
        command_timeout=command_timeout,
        disk_mb=disk_mb,
    )
    splits = datasets.read_splits(folder, options, skip_unsupported=skip_unsupported)
    plans = datasets.by_name(plan for each in splits for plan in each)
    sites = _sites(options, plans.values())
    trials = Trials(plans, sites, harness or shell_loop(system or None, max_turns))
    datasets.warn_of_differences(list(plans.values()), options)
    tasks, eval_tasks = _tasks(folder, splits, held_out)
    return Environment(
        tasks, eval_tasks=eval_tasks, harness=trials, reward=named("verifier", verifier)
    )


def _tasks(folder: Path, splits: list[list[Plan]], held_out: float) -> tuple[Any, Any]:
    tasks, *unseen = (list(map(datasets.task_of, plans)) for plans in splits)
    if not held_out:
        return tasks, next(iter(unseen), None)
    if unseen:
        raise InputError(f"held_out does not apply: {folder} has train/ and eval/ already.")
    return split(tasks, held_out=held_out)


def _sites(options: Options, plans: Iterable[Plan]) -> Sites:
    imaged = (place for plan in plans for place in plan.places() if place.has_image)
    first = None if options.images == "host" else next(imaged, None)
    if problem := rooted.problem(with_image=first is not None):
        raise InputError(f"There is no sandbox for Harbor tasks: {problem}.")
    if first is None:
        return Sites(options, None)
    engine = find_engine(options.images, first)
    return Sites(options, Engine(engine, online=options.network != "none"))


def _check_harness(harness: Any) -> None:
    if isinstance(harness, Command):
        stateful = harness._tools is not None and harness._tools._state_class is not None
        fits = harness._sandbox is True and not stateful
    else:
        fits = harness is None or (callable(harness) and not isinstance(harness, ToolLoop))
    if not fits:
        raise InputError(
            "harness must be a pg.Command with sandbox=True and no tool class, or an async "
            "function that uses episode.state.shell. For a ready-made agent, pass --harness NAME."
        )
