"""Where a training run's rollouts are sampled, and how new weights get there."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

from pentagym.core.rollout import Rollout
from pentagym.models.local.model import LocalModel
from pentagym.models.local.policy import on_torch_thread
from pentagym.rollout.runner import Executor, Runner

T = TypeVar("T")


class RolloutSource(Executor, Protocol):
    """An executor that follows the weights. Held-out rollouts are greedy."""

    context: int

    @property
    def version(self) -> int:
        """Of the weights that a rollout begun now would have."""

    @property
    def computed(self) -> int | None:
        """Tokens that sampling has sent through the network so far, where that is known."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Enter it once the weights are restored. Leaving it closes the executor."""

    async def change(self, update: Callable[[], T]) -> T:
        """Run what may change the weights, on the torch thread, and sample from the result."""


class InProcess:
    """The sampler and the learner share the weights, and take turns on the torch thread."""

    def __init__(self, model: LocalModel, runner: Runner) -> None:
        self.grouped, self.context = runner.grouped, model.policy.context
        self._model, self._runner, self._greedy = model, runner, _greedy(runner)

    @property
    def version(self) -> int:
        return self._model.policy.version

    @property
    def computed(self) -> int:
        return self._model.engine.computed

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self.close()

    async def run(self, unit: list[Rollout]) -> list[Rollout]:
        return await (self._greedy if unit[0].phase == "eval" else self._runner).run(unit)

    async def change(self, update: Callable[[], T]) -> T:
        def with_room() -> T:
            # In one job with the update, or rollouts in flight would fill the cache again first.
            self._model.engine.release()
            return update()

        return await on_torch_thread(with_room)

    async def close(self) -> None:
        await self._runner.close()


def _greedy(runner: Runner) -> Runner:
    return replace(runner, sampling=replace(runner.sampling, temperature=0.0))
