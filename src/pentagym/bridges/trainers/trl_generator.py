"""GRPOTrainer's own generator, whether transformers or vLLM, shared by many rollouts.

It is synchronous, takes a batch, and may need every process to call it at once. So the rollouts'
calls wait on the event loop, and the trainer's thread answers them in rounds.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pentagym.bridges.trainers.rollouts import Background
from pentagym.bridges.trainers.rows import Generated, LengthLimits

_QUIET_SECONDS = 0.02
"""A round starts when no call has come for this long."""
_DEFAULT_CONTEXT = 32_768


@dataclass
class _Call:
    prompt: list[int]
    limit: int
    answer: asyncio.Future[Generated]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Generator:
    def __init__(self, trainer: Any, stop_ids: frozenset[int]) -> None:
        self._trainer, self._stop_ids = trainer, sorted(stop_ids)
        self._calls: list[_Call] = []
        context = _context_of(trainer)
        response = trainer.max_completion_length or context
        self.lengths = LengthLimits(context, context, response, "the model's context")

    async def __call__(self, prompt: list[int], limit: int) -> Generated:
        call = _Call(prompt, limit, asyncio.get_running_loop().create_future())
        self._calls.append(call)
        return await call.answer

    def serve(self, background: Background, work: "Future[None]") -> None:
        """Answer calls until the work of every process is done. Raises what the work raised."""
        while True:
            calls = background.run(self._waiting())
            if done := work.done():
                work.result()
            prompts = [call.prompt + call.ids for call in calls]
            wanted = max((call.limit - len(call.ids) for call in calls), default=0)
            states = self._all_gather((done, wanted, max(map(len, prompts), default=0)))
            ended, limits, lengths = zip(*states, strict=True)
            if all(ended):
                return
            # One limit holds for a batch. A call that it cuts off goes on in the next round.
            if limit := min(max(limits), self.lengths.context - max(lengths)):
                background.run(self._deliver(calls, self._generate(prompts, limit), limit))

    async def _deliver(self, calls: list[_Call], answers: list[Generated], limit: int) -> None:
        for call, (ids, logprobs) in zip(calls, answers, strict=True):
            call.ids += ids
            call.logprobs += logprobs
            stopped = len(ids) < limit or not {*ids}.isdisjoint(self._stop_ids)
            # Its rollout may have been cancelled.
            if (stopped or len(call.ids) >= call.limit) and not call.answer.done():
                call.answer.set_result((call.ids, call.logprobs))

    async def _waiting(self) -> list[_Call]:
        count = -1
        while count != len(self._calls):
            count = len(self._calls)
            await asyncio.sleep(_QUIET_SECONDS)
        self._calls = [call for call in self._calls if not call.answer.done()]
        return list(self._calls)

    def _generate(self, prompts: list[list[int]], limit: int) -> list[Generated]:
        # TRL's vLLM code needs the same number of prompts from each process.
        padding = max(self._all_gather(len(prompts))) - len(prompts)
        batch = prompts + [self._stop_ids[:1]] * padding
        generate = self._trainer._generate_single_turn  # noqa: SLF001 (TRL has no public one)
        with self._limited(limit):
            ids, logprobs, *_ = generate(batch, None, {}, 1)
        pairs = zip(batch, ids, logprobs or [[]] * len(batch), strict=True)
        return [(list(sampled), list(scores)) for _, sampled, scores in pairs][: len(prompts)]

    @contextmanager
    def _limited(self, limit: int) -> Iterator[None]:
        """TRL's limit is for a whole completion, and its stop ids may miss the end of a turn."""
        if self._trainer.use_vllm:
            owner = self._trainer.vllm_generation
            ours = {"max_tokens": limit, "stop_token_ids": self._stop_ids}
            changes: dict[str, Any] = {"generation_kwargs": owner.generation_kwargs | ours}
        else:
            owner = self._trainer.generation_config
            changes = {"max_new_tokens": limit, "eos_token_id": self._stop_ids}
        before = {name: getattr(owner, name) for name in changes}
        vars(owner).update(changes)
        try:
            yield
        finally:
            vars(owner).update(before)

    def _all_gather(self, value: Any) -> list[Any]:
        if self._trainer.accelerator.num_processes == 1:
            return [value]
        from accelerate.utils import gather_object

        return list(gather_object([value]))


def _context_of(trainer: Any) -> int:
    model = trainer.accelerator.unwrap_model(trainer.model)
    limits = [
        getattr(model.config.get_text_config(), "max_position_embeddings", None),
        getattr(model, "max_seq_length", None),  # Unsloth's
    ]
    if trainer.use_vllm:
        limits.append(trainer.args.vllm_max_model_length)
        if engine := getattr(trainer.vllm_generation, "llm", None):
            limits.append(engine.llm_engine.model_config.max_model_len)
    return int(min(filter(None, limits), default=_DEFAULT_CONTEXT))
