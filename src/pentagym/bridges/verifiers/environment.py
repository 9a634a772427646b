"""A verifiers package as an Environment.

The package's code runs in another process. Its harness and reward here are calls to that process.
"""

import asyncio
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from secrets import token_hex
from typing import Any

from pentagym.bridges import children
from pentagym.bridges.pipes import Child, Json, Outage, Problem, Process
from pentagym.bridges.verifiers import packages, releases, venvs
from pentagym.core import jsonio, secrets
from pentagym.core.description import Description
from pentagym.core.errors import Crash, Failure, InputError, LimitReached, RewardFailure
from pentagym.core.media import Image
from pentagym.core.rollout import Rollout, Score
from pentagym.core.status import Status
from pentagym.core.task import Task, write_prompt
from pentagym.environment.environment import Environment
from pentagym.harness.episode import Episode
from pentagym.reward.group import score_together
from pentagym.sandbox.backends.choice import unsafe_host
from pentagym.system.clock import holding
from pentagym.tasks.rows import Located
from pentagym.tasks.source import TaskSource
from pentagym.tasks.splits import split

_ROW = "verifiers"
"""The field of a task's data that holds the package's own row, whole."""

_ROLLOUT_BYTES = 300 << 20
# The package's errors arrive as text, which names their types.
_OUTAGES = re.compile(
    r"\b(?:Infra|Sandbox|Tunnel|Model|Provider|Interception|Connect|APIConnection|APITimeout"
    r"|ClientConnect|RateLimit|InternalServer|Authentication|URL)\w*(?:Error|Timeout)\b"
    r"|its judge failed|Math verification failed|(?:setup|boot)_timeout"
)

log = logging.getLogger("pentagym")


def environment(
    address: str, held_out: float | None, chosen: str | None, arguments: dict[str, str]
) -> Environment:
    label = "verifiers:" + re.sub(r"(?<=://)[^/]*@", "", address)
    try:
        package = packages.locate(address)
        start = partial(_child, package, arguments)
        release = releases.choose(package, chosen, arguments, start)
        if release != releases.CURRENT:
            log.warning("%s runs on verifiers %s.", label, release)
        child = start(release)
        try:
            described = child.running().ask("describe").result()
            for note in described["notes"]:
                log.warning("%s: %s", label, note)
            tasks, eval_tasks = _tasks(label, described, held_out)
        except BaseException:
            child.close()
            raise
    except (Problem, InputError) as error:
        raise InputError(secrets.redact_text(f"{label}: {error}")) from None
    identity = {"code": package.digest(), "version": release, "arguments": arguments}
    return Environment(
        tasks,
        eval_tasks=eval_tasks,
        harness=PackageHarness(child, identity, described),
        reward=PackageReward(package.module, described["grouped"]),
    )


@dataclass(slots=True)
class _Attempt:
    """The rollout's state: the process that holds it, and its handle there."""

    process: Process
    handle: str
    failure: Problem | None = None


class PackageHarness:
    def __init__(self, child: Child, identity: Json, described: Json) -> None:
        self._child, self._starts_processes = child, described["starts_processes"]
        self._identity = identity
        self.uses_model = described["uses_model"]

    def __fingerprint__(self) -> Description:
        """The package's folder is left out, so that a package that has moved still resumes."""
        return Description("verifiers.harness", **self._identity, uses_model=self.uses_model)

    def close(self) -> None:
        self._child.close()

    async def __call__(self, episode: Episode) -> None:
        async with _process_slot() if self._starts_processes else nullcontext():
            try:
                attempt = episode.state = _Attempt(self._child.running(), token_hex(24))
                episode.resources.push_async_callback(_release, attempt)
                ending = await _run_rollout(episode, attempt)
            except Problem as problem:
                raise _failure(problem) from None
        if ending == Status.OUT_OF_TIME.value and not episode.rollout.turns:
            raise Failure("The package's time limit ran out before the model's first reply.")
        if ending is not None:
            raise LimitReached(Status(ending))


class PackageReward:
    def __init__(self, name: str, needs_group: bool) -> None:
        self.__name__ = name
        self.needs_group = needs_group

    def __fingerprint__(self) -> Description:
        return Description("verifiers.reward", package=self.__name__, needs_group=self.needs_group)

    async def __call__(self, rollout: Rollout) -> Score:
        if not isinstance(rollout.state, _Attempt):
            raise RewardFailure("A verifiers package scores only what its own harness has run.")
        if self.needs_group:
            score = await score_together(_scores, rollout)
        else:
            (score,) = await _scores([rollout])
        if rollout.state.failure is not None:
            raise _failure(rollout.state.failure)
        return score


async def _run_rollout(episode: Episode, attempt: _Attempt) -> str | None:
    """Return the status of the limit that the policy reached, if any."""
    run = partial(attempt.process.call, "rollout", handle=attempt.handle, row=_row(episode.task))
    # After a reply that was cut off, `connect` takes any error for a limit.
    with suppress(LimitReached):
        # The limits are the package's: it can score only a rollout that it has ended itself.
        async with episode.connect(max_turns=sys.maxsize) as link:
            try:
                ending: str | None = await run(
                    own=_ROW in episode.task.data,
                    url=link.base_url,
                    key=link.api_key,
                    sampled_here=not episode.model.native_controls,
                )
            except Problem as problem:
                attempt.failure = problem
                raise
        return ending
    raise attempt.failure or Problem("The package ended early.")


def _failure(problem: Problem) -> Failure:
    outage = isinstance(problem, Outage) or _OUTAGES.search(str(problem))
    return (Failure if outage else Crash)(str(problem))


async def _scores(rollouts: list[Rollout]) -> list[Score]:
    """Samples that are kept from an earlier run have no state, and keep their scores."""
    fresh: list[_Attempt] = [rollout.state for rollout in rollouts if rollout.score is None]
    try:
        results = await fresh[0].process.call(
            "score", handles=[attempt.handle for attempt in fresh]
        )
    except Problem as problem:
        raise _failure(problem) from None
    scores = map(_score, fresh, results)
    return [rollout.score or next(scores) for rollout in rollouts]


def _score(attempt: _Attempt, result: Json) -> Score:
    if "error" in result:
        attempt.failure = Problem(result["error"])
        return Score(math.nan)
    given = result["parts"]
    parts = {
        name: value for name, value in given.items() if value is not None and math.isfinite(value)
    }
    return Score(result["value"], parts, {n: f"It was {given[n]}." for n in given.keys() - parts})


def _row(task: Task) -> Json:
    if _ROW in task.data:
        return dict(_mapped(task.data[_ROW], _as_url))
    row = {**task.data, "prompt": write_prompt(task)}
    plain: Json = jsonio.loads_exact(
        jsonio.dumps(row if task.answer is None else row | {"answer": task.answer})
    )
    return plain


async def _release(attempt: _Attempt) -> None:
    with suppress(Problem):  # a process that has ended holds nothing
        await attempt.process.call("release", handle=attempt.handle)


def _process_slot() -> AbstractAsyncContextManager[None]:
    """Limit the rollouts that start their own processes, which could overload the machine."""
    return holding(_process_slots(asyncio.get_running_loop()))


@lru_cache(maxsize=8)
def _process_slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return asyncio.Semaphore(max(1, min(memory // 2 // _ROLLOUT_BYTES, 4 * (os.cpu_count() or 1))))


def _child(package: packages.Package, arguments: dict[str, str], release: str) -> Child:
    module, python = package.loader(), venvs.python_for(release, package)
    # Set as a variable, since verifiers starts tool servers that import the package too.
    variables = children.variables(python) | {"PYTHONPATH": str(package.path.parent)}
    settings = {"module": module, "arguments": arguments, "unsafe": unsafe_host()}
    command = children.command(python, "verifiers", "start")
    return Child(command, variables, str(Path.cwd()), {"api": package.generation(), **settings})


def _tasks(
    label: str, described: Json, held_out: float | None
) -> tuple[TaskSource, TaskSource | None]:
    train, eval_tasks = (
        TaskSource(label, partial(_read, label, rows)) if (rows := described[name]) else None
        for name in ("train", "eval")
    )
    if train and eval_tasks:
        if held_out is not None:
            raise InputError("It has an evaluation set of its own, so it takes no held_out.")
        return train, eval_tasks
    if (only := train or eval_tasks) is None:
        raise InputError("It has no tasks.")
    if held_out is not None:
        return split(only, held_out=held_out)
    if eval_tasks:
        log.warning(
            "%s has only an evaluation set, which training would use up. To keep some of it apart, "
            "pass --arg held_out=0.2.",
            label,
        )
    return only, None


def _read(label: str, rows: list[Json], base: Path | None) -> Iterator[Located]:
    for row in rows:
        where, own = f"{label}, task {row['id']}", _mapped(row["row"], _as_image)
        try:
            yield where, Task(row["prompt"], own.get("answer"), row["id"], {_ROW: own})
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(item, change) for name, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else change(value)


def _as_image(value: Any) -> Any:
    """A run folder stores an image once, but a text with every rollout."""
    if isinstance(value, str) and value.startswith("data:image/"):
        with suppress(ValueError):
            if (image := Image.from_url(value)).to_url() == value:
                return image
    return value


def _as_url(value: Any) -> Any:
    return value.to_url() if isinstance(value, Image) else value
