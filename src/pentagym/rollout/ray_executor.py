"""Spread rollouts over Ray workers. They hand back records, and only the driver writes them."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace

from pentagym.core import jsonio
from pentagym.core.errors import require
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.rollout.ray_cluster import connected
from pentagym.rollout.ray_packing import Packer
from pentagym.rollout.ray_pool import Pool, WorkerDied
from pentagym.rollout.records import read_rollout
from pentagym.rollout.runner import Runner

# One death alone may still be somebody else's doing, such as a machine that was taken away.
_DEATHS_ALONE = 2


class RayExecutor:
    """One worker for each CPU of the cluster at `address`, or of a Ray started here without one.

    `most_workers` keeps a small run from taking all of a large cluster.
    """

    def __init__(
        self, runner: Runner, address: str | None, most_workers: int | None = None
    ) -> None:
        self.grouped = runner.grouped
        self._packer = Packer()
        packed = self._packer.pack(runner, "The environment or the model")
        with ExitStack() as stack:
            stack.enter_context(connected(address))
            cpus = int(require("ray", "ray").cluster_resources().get("CPU", 0))
            size = max(1, min(cpus, most_workers or cpus))
            self._pool = stack.enter_context(closing(Pool(size, packed, self._packer.env_folders)))
            self._pool.start()
            self.cluster = stack.pop_all()

    async def run(self, unit: list[Rollout], *more: object) -> list[Rollout]:
        """`more` is for a runner whose `run` takes more than the unit."""
        # One that was read back has a marker for its state, which pickling would not keep.
        sent = [replace(rollout, _state=None) for rollout in unit]
        packed = self._packer.pack((sent, *more), f"Task {unit[0].task.id}")
        result = await self._run_somewhere(packed)
        if result is None:
            return [rollout if rollout.settled else _blamed(rollout) for rollout in unit]
        pairs = zip(unit, map(read_rollout, jsonio.loads(result)), strict=True)
        return [replace(done, task=given.task) for given, done in pairs]

    async def close(self) -> None:
        # Nothing is awaited, so that a cancellation cannot leave Ray running.
        self.cluster.close()

    async def _run_somewhere(self, unit: bytes) -> bytes | None:
        """None if the unit kills its worker.

        A death does not say which of the worker's units caused it. So from its second death on, a
        unit runs in ever smaller company, and it is blamed only for deaths with none.
        """
        crowd, deaths, deaths_alone = math.inf, 0, 0
        while deaths_alone < _DEATHS_ALONE:
            try:
                return await self._pool.run(unit, crowd)
            except WorkerDied as death:
                deaths += 1
                deaths_alone += death.load == 1
                if death.load == 1 or (death.load and deaths > 1):
                    crowd = max(1, death.load // 4)
        return None


def _blamed(rollout: Rollout) -> Rollout:
    """An outage: its turns died with the worker, so nothing shows that the model had replied."""
    error = (
        f"Its Ray worker died every time, {_DEATHS_ALONE} times with no other work. "
        "A tool or the reward may crash the process, or use up its memory."
    )
    return replace(rollout, status=Status.HARNESS_FAILED, error=error)
