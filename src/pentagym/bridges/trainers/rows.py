"""A rollout as one row of token ids, and the sampler that keeps it fit to be one."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pentagym.core.clock import queued
from pentagym.core.errors import InputError, LimitReached, ModelFailure
from pentagym.core.rollout import Rollout, Stop
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.models.protocols import Sample, Sampling
from pentagym.models.rendering import Renderer

Generated = tuple[list[int], list[float]]
"""Ids, and their logprobs if the trainer's generator gives any. They may run past the limit."""

Generate = Callable[[list[int], int], Awaitable[Generated]]
"""Continues a prompt by up to so many tokens, with the trainer's weights and temperature."""


@dataclass(frozen=True)
class Row:
    prompt_ids: list[int]
    response_ids: list[int]
    """All that follows the first prompt, up to the end of the model's last turn."""
    mask: list[int]
    """1 where the model sampled the id."""
    logprobs: list[float] | None
    """0 where the mask is. None if the generator gave none."""


@dataclass(frozen=True)
class Room:
    """The lengths that a trainer can take, in tokens."""

    context: int
    prompt: int
    response: int
    prompt_setting: str
    """What the trainer's users call the limit on the prompt."""


def flatten(rollout: Rollout) -> Row:
    if len(rollout.leaves()) > 1:
        raise _branched(rollout.task)
    turns = [turn.tokens for turn in rollout.turns if turn.tokens is not None]
    ids: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []
    for at, turn in enumerate(turns):
        given = turn.prompt_ids if at else []
        ids += given + turn.sampled_ids
        mask += [0] * len(given) + [1] * len(turn.sampled_ids)
        logprobs += [0.0] * len(given) + turn.logprobs
    return Row(turns[0].prompt_ids, ids, mask, logprobs if len(logprobs) == len(ids) else None)


class RowSampler:
    """One rollout's sampler. It stops when the row is full, so that nothing is cut afterwards."""

    def __init__(self, generate: Generate, room: Room, task: Task) -> None:
        self._generate, self._room, self._task = generate, room, task
        self._so_far: list[int] = []
        self._end = 0

    async def sample(
        self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Sample:
        prompt = list(prompt_ids)
        left = self._left(prompt)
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
        self._so_far = prompt + ids
        return Sample(ids, logprobs[: len(ids)], stop)

    async def close(self) -> None:
        """The generator is the trainer's."""

    def _left(self, prompt: list[int]) -> int:
        room = self._room
        if not self._so_far:
            # With no token sampled there is nothing to score, so this is not the policy's doing.
            if len(prompt) > (most := min(room.prompt, room.context - 1)):
                setting = room.prompt_setting if most == room.prompt else "the model's context"
                raise ModelFailure(
                    f"The prompt has {len(prompt):,} tokens, and {setting} allows {most:,}."
                )
            self._end = min(room.context, len(prompt) + room.response)
        elif prompt[: len(self._so_far)] != self._so_far:
            raise _branched(self._task)
        if len(prompt) >= self._end:
            raise LimitReached(Status.OUT_OF_CONTEXT)
        return self._end - len(prompt)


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
        f"A rollout of task {task.id} branched: the harness rewrote its history, changed its tools "
        "or began a second conversation. This trainer takes one token sequence for each rollout. "
        "Make each call extend the last, or use `pentagym train`, which trains every branch."
    )
