"""A local model as a chat model, and its sampler, whose concurrent callers share one engine."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from random import Random

from pentagym.core import defaults
from pentagym.core.errors import LimitReached, RunError, describe
from pentagym.core.rollout import Stop
from pentagym.core.status import Status
from pentagym.models.controls import Unsupported
from pentagym.models.local.engines import Engine, Job, PlainEngine, TreeEngine
from pentagym.models.local.policy import TORCH_THREAD, Policy, load_policy, on_torch_thread
from pentagym.models.pretrained import describe_local, local_name
from pentagym.models.protocols import Sample, Sampling
from pentagym.models.templates.arguments import (
    TemplateArgs,
    describe_template_args,
    set_template_args,
)
from pentagym.models.templates.grammar import Grammar, Matcher
from pentagym.models.templates.images import PromptImage, images_in, keyed
from pentagym.models.token_model import TokenModel
from pentagym.system.clock import queued

# An engine reserves memory for all that a job may draw. So a reply is drawn in parts of this
# length, or one with a high limit would leave no room for any other.
_RESERVED_TOKENS = 512


class LocalModel(TokenModel):
    in_training = False

    def __init__(
        self,
        model: str | Path,
        *,
        lora_rank: int | None = None,
        full: bool = False,
        load_in_4bit: bool = False,
        template_args: TemplateArgs = None,
        image_size: int | None = None,
    ) -> None:
        name = local_name(model)
        self.policy = TORCH_THREAD.submit(
            load_policy,
            name,
            lora_rank=lora_rank,
            full=full,
            load_in_4bit=load_in_4bit,
            image_size=image_size,
        ).result()
        set_template_args(self.policy.tokenizer, template_args)
        self._description = describe_local(name) | describe_template_args(self.policy.tokenizer)
        sampler = TORCH_THREAD.submit(LocalSampler, self.policy).result()
        self.engine = sampler.engine
        super().__init__(name, self.policy.renderer(), sampler)

    def describe(self) -> dict[str, str]:
        return self._description


class LocalSampler:
    """Build it on the torch thread: the engine checks its fast paths with a forward pass."""

    reads_images = True

    def __init__(self, policy: Policy, engine: Engine | None = None) -> None:
        self.engine = engine or (TreeEngine(policy) if policy.on_tree else PlainEngine(policy))
        self._policy = policy
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        # A step goes on with a job that has been cancelled, and may still need its images.
        self._images: dict[Job, tuple[PromptImage, ...]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def sample(
        self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Sample:
        return await self._sample(prompt_ids, sampling, stop_ids, None)

    async def sample_constrained(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        stop_ids: frozenset[int],
        grammar: Grammar,
    ) -> Sample:
        matcher = Matcher(grammar)
        sample = await self._sample(prompt_ids, sampling, stop_ids, matcher)
        if matcher.error:
            cause = matcher.error.partition("\n")[0]
            raise Unsupported(f"llguidance cannot enforce this request's schema: {cause:.300}")
        return sample

    async def _sample(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        stop_ids: frozenset[int],
        matcher: Matcher | None,
    ) -> Sample:
        limit = sampling.max_tokens or defaults.LOCAL_MAX_TOKENS
        room = self._policy.context - len(prompt_ids)
        if room < 1:
            raise LimitReached(Status.OUT_OF_CONTEXT)
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        if images := images_in(prompt_ids):
            prompt_ids = keyed(prompt_ids)
        whole = Job(prompt_ids, min(limit, room), temperature, stop_ids, Random(sampling.seed))
        version = self._policy.version
        while not whole.done:
            most = min(_RESERVED_TOKENS, whole.max_tokens - len(whole.ids))
            part = Job(
                [*prompt_ids, *whole.ids], most, temperature, stop_ids, whole.random, matcher
            )
            if images:
                self._images[part] = images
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
        self._images = {job: held for job, held in self._images.items() if job in self._waiting}

    async def _run(self, job: Job) -> None:
        done = self._waiting[job] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        # How long a job takes depends on how many others share the device, not on its rollout.
        with queued():
            await done

    async def _drive(self) -> None:
        """Step the engine while any job is waiting. Jobs join and leave between steps."""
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
        self._images = {job: held for job, held in self._images.items() if job in self._waiting}
        return list(self._waiting)

    def _fail_all(self, error: Exception) -> None:
        TORCH_THREAD.submit(self.engine.release)
        for done in self._waiting.values():
            if not done.done():
                done.set_exception(RunError(f"The local model failed: {describe(error)}"))
