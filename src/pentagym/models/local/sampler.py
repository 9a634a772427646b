"""The local sampler: concurrent callers share one engine."""

import asyncio
from collections.abc import Sequence
from random import Random

from pentagym.core import defaults
from pentagym.core.clock import queued
from pentagym.core.errors import LimitReached, RunError, describe
from pentagym.core.rollout import Stop
from pentagym.core.status import Status
from pentagym.models.local.jobs import Engine, Job
from pentagym.models.local.plain_engine import PlainEngine
from pentagym.models.local.policy import TORCH_THREAD, Policy, on_torch_thread
from pentagym.models.local.tree_engine import TreeEngine
from pentagym.models.protocols import Sample, Sampling

# An engine reserves memory for all that a job may draw. A reply that only the context limits is
# drawn in parts of this length, or it would leave no room for any other.
_RESERVED_TOKENS = 512


class LocalSampler:
    def __init__(self, policy: Policy, engine: Engine | None = None) -> None:
        self.engine = engine or (TreeEngine(policy) if policy.on_tree else PlainEngine(policy))
        self._policy = policy
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def sample(
        self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Sample:
        limit = sampling.max_tokens or defaults.LOCAL_MAX_TOKENS
        room = self._policy.context - len(prompt_ids)
        if room < 1:
            raise LimitReached(Status.OUT_OF_CONTEXT)
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        whole = Job(prompt_ids, min(limit, room), temperature, stop_ids, Random(sampling.seed))
        version, at_once = self._policy.version, _RESERVED_TOKENS if room < limit else limit
        while not whole.done:
            most = min(at_once, whole.max_tokens - len(whole.ids))
            part = Job([*prompt_ids, *whole.ids], most, temperature, stop_ids, whole.random)
            await self._run(part)
            whole.ids += part.ids
            whole.logprobs += part.logprobs
        cut: Stop = "context_limit" if room < limit else "token_limit"
        return Sample(whole.ids, whole.logprobs, "end" if whole.ended else cut, version)

    async def close(self) -> None:
        if self._driver is not None:
            self._driver.cancel()
            self._driver = None
        self._waiting.clear()
        await on_torch_thread(self.engine.release)

    async def _run(self, job: Job) -> None:
        done = self._waiting[job] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        # How long a job takes depends on how many others share the device, not on its rollout.
        with queued():
            await done

    async def _drive(self) -> None:
        """Step the engine while anyone waits. Jobs join and leave between steps."""
        while jobs := self._unfinished():
            try:
                await on_torch_thread(self.engine.step, jobs)
            except Exception as error:
                self._fail_all(error)

    def _unfinished(self) -> list[Job]:
        for job, done in self._waiting.items():
            if job.done and not done.done():
                done.set_result(None)
        self._waiting = {job: done for job, done in self._waiting.items() if not done.done()}
        return list(self._waiting)

    def _fail_all(self, error: Exception) -> None:
        TORCH_THREAD.submit(self.engine.release)
        for done in self._waiting.values():
            if not done.done():
                done.set_exception(RunError(f"The local model failed: {describe(error)}"))
