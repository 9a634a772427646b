"""Spread rollouts over Ray workers. They hand back records, and only the driver writes them."""

import asyncio
import math
from collections import Counter, deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from pentagym.core import jsonio
from pentagym.core.errors import PentagymError, RunError, require
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.rollout.ray.cluster import connected
from pentagym.rollout.ray.pickling import Packer
from pentagym.rollout.ray.worker import Worker
from pentagym.rollout.runner import Runner
from pentagym.runs.records import read_rollout

_START_SECONDS = 120.0
_STRAGGLER_SECONDS = 10.0
_STOP_SECONDS = 10.0
_START_ATTEMPTS = 3
_NO_LIMIT = 1_000_000  # on a worker's calls at once: --concurrency is the limit
# One death alone may still be somebody else's doing, such as a machine that was taken away.
_DEATHS_ALONE = 2


class RayExecutor:
    """One worker for each CPU of the cluster at `address`, or of a Ray started here without one.

    `max_workers` keeps a small run from taking all of a large cluster.
    """

    def __init__(self, runner: Runner, address: str | None, max_workers: int | None = None) -> None:
        self.grouped = runner.grouped
        self._packer = Packer()
        packed = self._packer.pack(runner, "The environment or the model")
        with ExitStack() as stack:
            stack.enter_context(connected(address))
            cpus = int(require("ray", "ray").cluster_resources().get("CPU", 0))
            size = max(1, min(cpus, max_workers or cpus))
            self._pool = stack.enter_context(closing(_Pool(size, packed, self._packer.env_folders)))
            self._pool.start()
            self.cluster = stack.pop_all()

    async def run(self, unit: list[Rollout], *more: object) -> list[Rollout]:
        """`more` is for a runner whose `run` takes more than the unit."""
        # One that was read back has a marker for its state, which pickling would not keep.
        sent = [replace(rollout, _state=None) for rollout in unit]
        packed = self._packer.pack((sent, *more), f"Task {unit[0].task.id}")
        result = await self._run_somewhere(packed)
        if result is None:
            return [rollout if rollout.settled else _failed(rollout) for rollout in unit]
        pairs = zip(unit, map(read_rollout, jsonio.loads(result)), strict=True)
        return [replace(done, task=given.task) for given, done in pairs]

    async def close(self) -> None:
        # Nothing is awaited, so that a cancellation cannot leave Ray running.
        self.cluster.close()

    async def _run_somewhere(self, unit: bytes) -> bytes | None:
        """None if the unit kills its worker.

        A death does not say which of the worker's units caused it. So from its second death on, a
        unit runs beside ever fewer others, and it is blamed only for deaths when it ran alone.
        """
        max_load, deaths, deaths_alone = math.inf, 0, 0
        while deaths_alone < _DEATHS_ALONE:
            try:
                return await self._pool.run(unit, max_load)
            except _WorkerDied as death:
                deaths += 1
                deaths_alone += death.load == 1
                if death.load == 1 or (death.load and deaths > 1):
                    max_load = max(1, death.load // 4)
        return None


def _failed(rollout: Rollout) -> Rollout:
    """An outage: its turns died with the worker, so nothing shows that the model had replied."""
    error = (
        f"Its Ray worker died every time, {_DEATHS_ALONE} times with no other work. "
        "A tool or the reward may crash the process, or use up its memory."
    )
    return replace(rollout, status=Status.HARNESS_FAILED, error=error)


class _WorkerDied(Exception):
    def __init__(self, load: int) -> None:
        self.load = load
        """How many units it was running. 0 if it was dead before it got this one."""


@dataclass(eq=False)
class _Member:
    actor: Any
    loading: Any
    units: Counter[float] = field(default_factory=Counter)
    """Counts the units that it is running, by their `max_load`."""
    died: asyncio.Event = field(default_factory=asyncio.Event)
    load_at_death: int = 0

    def has_room(self, max_load: float) -> bool:
        return self.units.total() < min([max_load, *+self.units])


class _Pool:
    """Keeps a set of workers alive, and gives each unit to the least loaded."""

    def __init__(self, size: int, runner: bytes, folders: list[str]) -> None:
        self._ray = require("ray", "ray")
        self._class = self._ray.remote(num_cpus=1, max_concurrency=_NO_LIMIT)(Worker)
        self._size, self._arguments = size, (self._ray.put(runner), folders)
        self._members: list[_Member] = []
        self._ready: list[_Member] = []
        self._waiting: deque[tuple[float, asyncio.Future[_Member | PentagymError]]] = deque()
        self._supervisors: list[asyncio.Task[None]] = []
        self._error: PentagymError | None = None

    def start(self) -> None:
        """Wait for the workers, or the first to be up would be given all the work."""
        for _ in range(self._size):
            self._members.append(self._spawn())
        loading = [member.loading for member in self._members]
        if not self._ray.wait(loading, timeout=_START_SECONDS)[0]:
            raise _no_worker()
        self._ray.wait(loading, num_returns=len(loading), timeout=_STRAGGLER_SECONDS)

    async def run(self, unit: bytes, max_load: float = math.inf) -> bytes:
        """Run a unit on a worker that has at most `max_load` units until this one is done."""
        member, sent = await self._place(max_load), False
        try:
            if (
                max_load < math.inf
            ):  # a suspect must not be blamed for a worker that was dead already
                await member.actor.__ray_ready__.remote()
            sent = True
            result = await self._call(member, unit)
        except self._ray.exceptions.RayError:
            self._retire(member)
            raise _WorkerDied(member.load_at_death if sent else 0) from None
        finally:
            member.units[max_load] -= 1
            self._dispatch()
        if isinstance(result, PentagymError):
            raise result
        return result

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        try:
            if stopping := [member.actor.stop.remote() for member in self._ready]:
                self._ray.wait(stopping, num_returns=len(stopping), timeout=_STOP_SECONDS)
        finally:
            for member in self._members:
                self._ray.kill(member.actor)

    async def _call(self, member: _Member, unit: bytes) -> bytes | PentagymError:
        call = member.actor.run.remote(unit)
        try:
            result: bytes | PentagymError = await call
        except asyncio.CancelledError:
            self._ray.cancel(call)  # or the worker would run it to its end, for nobody
            raise
        return result

    async def _place(self, max_load: float) -> _Member:
        if not self._supervisors:
            await self._begin()
        place: asyncio.Future[_Member | PentagymError] = asyncio.get_running_loop().create_future()
        # A unit that needs room goes first and holds up the rest, or no worker would ever empty.
        self._waiting.insert(len(self._waiting) if max_load == math.inf else 0, (max_load, place))
        self._dispatch()
        if isinstance(found := await place, PentagymError):
            raise found
        return found

    async def _begin(self) -> None:
        """Workers that are already up join together, before any unit is placed."""
        loading = [member.loading for member in self._members]
        loaded = self._ray.wait(loading, num_returns=len(loading), timeout=0)[0]
        self._supervisors = [asyncio.create_task(self._watch())]
        for member in self._members:
            if member.loading in loaded:
                self._admit(member)
        self._supervisors += [
            asyncio.create_task(self._supervise(slot)) for slot in range(self._size)
        ]

    def _dispatch(self) -> None:
        while self._waiting:
            max_load, place = self._waiting[0]
            if self._error and not place.done():
                place.set_result(self._error)
            elif not place.done():
                free = [member for member in self._ready if member.has_room(max_load)]
                if not free:
                    return
                member = min(free, key=lambda member: member.units.total())
                member.units[max_load] += 1
                place.set_result(member)
            self._waiting.popleft()

    async def _supervise(self, slot: int) -> None:
        """Replace this slot's worker whenever it dies."""
        failed_starts = 0
        while failed_starts < _START_ATTEMPTS:
            member = self._members[slot]
            await asyncio.gather(member.loading, return_exceptions=True)
            if member.load_at_death or member in self._ready or self._admit(member):
                failed_starts = 0
                await member.died.wait()
            else:
                failed_starts += 1
            self._ray.kill(member.actor)  # one that is only cut off must not carry on
            if self._error:
                return
            self._members[slot] = self._spawn()
        self._fail(RunError(f"A Ray worker died {_START_ATTEMPTS} times in a row while starting."))

    async def _watch(self) -> None:
        """Ray waits for ever to place a worker on a cluster that has no CPU left."""
        seconds_without = 0
        while seconds_without < _START_SECONDS:
            await asyncio.sleep(1)
            seconds_without = 0 if self._ready else seconds_without + 1
        self._fail(_no_worker())

    def _spawn(self) -> _Member:
        actor = self._class.remote()
        return _Member(actor, actor.load.remote(*self._arguments))

    def _admit(self, member: _Member) -> bool:
        """Take in a worker whose loading has ended, if that went well."""
        try:
            error = self._ray.get(member.loading)
        except self._ray.exceptions.RayError:
            return False
        if error:
            self._fail(error)
            return False
        self._ready.append(member)
        self._dispatch()
        return True

    def _retire(self, member: _Member) -> None:
        if member in self._ready:
            self._ready.remove(member)
            member.load_at_death = member.units.total()
            member.died.set()

    def _fail(self, error: PentagymError) -> None:
        self._error = self._error or error
        self._dispatch()


def _no_worker() -> RunError:
    return RunError(
        f"Ray had no worker to offer for {_START_SECONDS:g} s. Are its CPUs all in use?"
    )
