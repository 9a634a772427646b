"""A rollout as one row of token ids, and the sampler that builds the row within its limits."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pentagym.core.errors import InputError, LimitReached, ModelFailure
from pentagym.core.rollout import Stop
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.models.protocols import Sample, Sampling
from pentagym.models.templates.renderer import Renderer
from pentagym.system.clock import queued

Generated = tuple[list[int], list[float]]
"""Ids, and their logprobs if the trainer's generator gives any. They may run past the limit."""

Generate = Callable[[list[int], int], Awaitable[Generated]]
"""Continues a prompt by at most the given number of tokens, with the trainer's own model."""


@dataclass(frozen=True)
class Row:
    prompt_ids: list[int]
    response_ids: list[int]
    """All that follows the first prompt, up to the end of the model's last turn."""
    mask: list[int]
    """1 where the model sampled the id."""
    logprobs: list[float] | None
    """0 where the mask is 0. None if the generator gave none."""


@dataclass(frozen=True)
class LengthLimits:
    """The trainer's maximum lengths, in tokens."""

    context: int
    prompt: int
    response: int
    prompt_setting: str
    """The name of the trainer's setting that limits the prompt, for error messages."""


class RowSampler:
    """One rollout's sampler. It stops when the row is full, so that nothing is cut afterwards.

    It keeps the row itself, since a rollout's turns are rearranged to put the agent's answer last.
    """

    def __init__(self, generate: Generate, lengths: LengthLimits, task: Task) -> None:
        self._generate, self._lengths, self._task = generate, lengths, task
        self._ids: list[int] = []
        self._mask: list[int] = []
        self._logprobs: list[float] = []
        self._end = 0

    def row(self) -> Row:
        start = self._mask.index(1)
        logprobs = self._logprobs[start:] if len(self._logprobs) == len(self._mask) else None
        return Row(self._ids[:start], self._ids[start:], self._mask[start:], logprobs)

    async def sample(
        self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Sample:
        prompt = list(prompt_ids)
        left = self._tokens_left(prompt)
        limit = min(left, sampling.max_tokens or left)
        with queued():
            ids, logprobs = await self._generate(prompt, limit)
        if not ids:
            raise ModelFailure("The trainer's generator returned no tokens.")
        # A batch runs on until its longest member ends. What comes later is no part of this turn.
        ids = ids[: next((at for at, id_ in enumerate(ids[:limit], 1) if id_ in stop_ids), limit)]
        stop: Stop = "end"
        if ids[-1] not in stop_ids:
            stop = "token_limit" if len(ids) == sampling.max_tokens else "context_limit"
        given = self._count_new(prompt)  # again, as another call may have ended meanwhile
        self._ids = prompt + ids
        self._mask += [0] * given + [1] * len(ids)
        self._logprobs += [0.0] * given + logprobs[: len(ids)]
        return Sample(ids, logprobs[: len(ids)], stop)

    async def close(self) -> None:
        """The trainer owns the generator."""

    def _tokens_left(self, prompt: list[int]) -> int:
        limits = self._lengths
        self._count_new(prompt)
        if not self._ids:
            # With no token sampled there is nothing to score, so this is not the policy's doing.
            if len(prompt) > (most := min(limits.prompt, limits.context - 1)):
                setting = limits.prompt_setting if most == limits.prompt else "the model's context"
                raise ModelFailure(
                    f"The prompt has {len(prompt):,} tokens, and {setting} allows {most:,}."
                )
            self._end = min(limits.context, len(prompt) + limits.response)
        if len(prompt) >= self._end:
            raise LimitReached(Status.OUT_OF_CONTEXT)
        return self._end - len(prompt)

    def _count_new(self, prompt: list[int]) -> int:
        """The number of ids that the prompt adds to the row. Raises if it does not extend it."""
        if prompt[: len(self._ids)] != self._ids:
            raise _branched(self._task)
        return len(prompt) - len(self._ids)


def renderer_for(
    tokenizer: Any, stop_ids: Iterable[int] = (), options: Mapping[str, Any] | None = None
) -> Renderer:
    """`options` are the trainer's for the chat template, such as `enable_thinking`."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # it may be a processor
    if options:
        tokenizer = copy(tokenizer)
        tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, **options)
    return Renderer(tokenizer, stop_ids)


def _branched(task: Task) -> InputError:
    return InputError(
        f"A rollout of task {task.id} branched: the harness rewrote its history, changed its "
        "tools, went on after a stop sequence or began a second conversation. This trainer takes "
        "one token sequence for each rollout. Make each call extend the last, or use "
        "`pentagym train`, which trains every branch."
    )
