"""Run one attempt at a task: run the harness, apply the reward, and record how it ended."""

import asyncio
import time
import zlib
from contextlib import AsyncExitStack
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

from pentagym.core.errors import Failure, PentagymError, is_outage, with_own_frames
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.core.status import Status
from pentagym.gateway import server
from pentagym.harness.agents.link import connect
from pentagym.harness.episode import Episode, Harness, run_harness
from pentagym.harness.side_models import close_side_models
from pentagym.models.protocols import ChatModel, Sampling
from pentagym.reward.group import needs_group, run_group
from pentagym.reward.scoring import Reward, score
from pentagym.system import threads
from pentagym.system.clock import TimeLimit

_CLEAN_UP_SECONDS = 30.0


class Executor(Protocol):
    @property
    def grouped(self) -> bool:
        """Whether a task's samples must be run together, as one unit."""

    async def run(self, unit: list[Rollout]) -> list[Rollout]:
        """The unit, with each attempt that was not settled now run and scored."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Runner:
    """The executor for this process. It raises only PentagymError, which stops the run."""

    harness: Harness
    reward: Reward
    model: ChatModel
    sampling: Sampling
    limits: Limits
    _: KW_ONLY
    system: str | None = None
    """Replaces the harness's system prompt."""
    calls_side_models: bool = True

    @property
    def grouped(self) -> bool:
        return needs_group(self.reward)

    async def run(self, unit: list[Rollout]) -> list[Rollout]:
        await (self._attempt(unit[0]) if len(unit) == 1 else run_group(unit, self._attempt))
        return unit

    async def close(self) -> None:
        try:
            await threads.close_or_warn(self.model, self.harness, self.reward)
            await close_side_models()
        finally:
            await server.close_if_idle()

    async def _attempt(self, rollout: Rollout) -> None:
        started = time.perf_counter()
        episode = Episode(
            rollout,
            self.model,
            self._sampling_for(rollout),
            self.limits,
            connect,
            system=self.system,
            calls_side_models=self.calls_side_models,
        )
        try:
            await self._run_harness(rollout, episode)
            if not rollout.status.failed:
                await apply_reward(self.reward, rollout, self.limits)
        finally:
            if episode.has_resources:
                await self._release(rollout, episode.resources)
        rollout.seconds = time.perf_counter() - started

    async def _run_harness(self, rollout: Rollout, episode: Episode) -> None:
        limit = TimeLimit(self.limits.rollout_timeout)
        try:
            async with limit:
                await run_harness(self.harness, episode)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            _record_failure(rollout, error, Status.HARNESS_FAILED)
        if limit.expired():
            seconds = self.limits.rollout_timeout
            rollout.status = Status.TIMED_OUT
            rollout.error = f"The rollout took over {seconds:g} s (--rollout-timeout)."
            _mark_crashed(rollout, outage=limit.stalled() or episode.had_outage)

    async def _release(self, rollout: Rollout, resources: AsyncExitStack) -> None:
        try:
            async with TimeLimit(min(_CLEAN_UP_SECONDS, self.limits.tool_timeout)):
                await resources.aclose()
        except Exception as error:
            if not rollout.status.failed:
                _record_failure(rollout, error, Status.HARNESS_FAILED)
                rollout.error = f"While cleaning up: {rollout.error}"

    def _sampling_for(self, rollout: Rollout) -> Sampling:
        """Each attempt has a seed of its own, so a resumed run draws what an unbroken one would."""
        base = self.sampling
        task = zlib.crc32(rollout.task.id.encode(errors="surrogatepass"))
        seed = hash((base.seed, rollout.step or 0, task, rollout.sample))
        return Sampling(base.max_tokens, base.temperature, abs(seed))


async def apply_reward(reward: Reward, rollout: Rollout, limits: Limits) -> None:
    limit = TimeLimit(limits.reward_timeout)
    try:
        async with limit:
            rollout.score = await score(reward, rollout)
    except (Exception, asyncio.CancelledError) as error:
        rollout.ending = rollout.status
        _record_failure(rollout, error, Status.REWARD_FAILED)
        if limit.expired():
            rollout.error = f"The reward took over {limits.reward_timeout:g} s (--reward-timeout)."


def _record_failure(rollout: Rollout, error: BaseException, status: Status) -> None:
    """Note the error on the rollout, or raise it if it is one that ends the whole run."""
    outage = is_outage(error)
    while isinstance(error, ExceptionGroup):
        error = (error.subgroup(PentagymError) or error).exceptions[0]
    if isinstance(error, PentagymError) or _interrupted(error):
        raise error
    # A judge's model that fails is a failure of the reward, but a sandbox is always itself.
    if isinstance(error, Failure) and (
        status is Status.HARNESS_FAILED or error.status is Status.SANDBOX_FAILED
    ):
        status = error.status
    rollout.status, rollout.score, rollout.error = status, None, with_own_frames(error)
    _mark_crashed(rollout, outage=outage)


def _mark_crashed(rollout: Rollout, *, outage: bool) -> None:
    """Before its first reply, the model has done nothing that could make a rollout fail."""
    rollout.crashed = bool(rollout.turns) and not outage


def _interrupted(error: BaseException) -> bool:
    """Whether we are being cancelled, as opposed to users' code leaking a cancellation."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0
