"""A sequence being sampled, and how its next token is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

import torch
from torch import Tensor

from pentagym.core.errors import RunError


@dataclass(eq=False)
class Job:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    stop_ids: frozenset[int]
    random: Random
    """Its own, so that what a job draws does not depend on what shares the batch."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        """Whether the model itself chose to stop."""
        return bool(self.ids) and self.ids[-1] in self.stop_ids

    @property
    def done(self) -> bool:
        return self.ended or len(self.ids) >= self.max_tokens


class Engine(Protocol):
    computed: int
    """Tokens sent through the network so far."""

    def step(self, jobs: list[Job]) -> None:
        """Advance some of the jobs, which are all that are unfinished and still wanted."""

    def release(self) -> None:
        """Free the cache."""


def draw(logits: Tensor, jobs_by_row: Sequence[Sequence[Job]]) -> None:
    """Give each job one token from its row of `logits`. A row's jobs share a temperature.

    There is no top-k or top-p: the trainer could not match a distribution that was cut. Greedy
    jobs record logprobs at temperature 1.
    """
    temperatures = logits.new_tensor([jobs[0].temperature or 1.0 for jobs in jobs_by_row])
    logprobs = torch.log_softmax(logits / temperatures[:, None], -1)
    cumulative = logprobs.exp().cumsum(-1)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise RunError("The model's logits are not finite. If it is in training, lower --lr.")
    width = max(map(len, jobs_by_row))
    uniform = [
        [job.random.random() for job in jobs] + [0.0] * (width - len(jobs)) for jobs in jobs_by_row
    ]
    # Counting from the top keeps the points in (0, total], where no impossible token can be hit.
    points = logits.new_tensor([[1 - u for u in row] for row in uniform]) * totals
    tokens = torch.searchsorted(cumulative, points)
    if greedy := [row for row, jobs in enumerate(jobs_by_row) if jobs[0].temperature == 0]:
        tokens[greedy] = logits[greedy].argmax(-1, keepdim=True)
    chosen = logprobs.gather(1, tokens).tolist()
    for jobs, row_tokens, row_logprobs in zip(jobs_by_row, tokens.tolist(), chosen, strict=True):
        for job, token, logprob in zip(jobs, row_tokens, row_logprobs, strict=False):
            job.ids.append(token)
            job.logprobs.append(logprob)
