"""Sampling for models that cannot use the token tree, through their own `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from pentagym.models.local.jobs import Job, draw
from pentagym.models.local.policy import Policy

_BATCH_TOKENS = 16_384


class PlainEngine:
    """Runs the waiting jobs to their end as one padded batch; later ones form the next."""

    def __init__(self, policy: Policy) -> None:
        self.computed = 0
        self._network = policy.network

    def release(self) -> None:
        """Nothing outlives a step."""

    @torch.no_grad()
    def step(self, jobs: list[Job]) -> None:
        batch = _first_batch(jobs)
        width = max(len(job.prompt) for job in batch)
        ids = [[0] * (width - len(job.prompt)) + list(job.prompt) for job in batch]
        mask = [[0] * (width - len(job.prompt)) + [1] * len(job.prompt) for job in batch]
        network, own = self._network, self._network.generation_config
        # The model's own settings, such as a repetition penalty, would alter the logits.
        network.generation_config = GenerationConfig(pad_token_id=0)
        try:
            network.generate(
                input_ids=torch.tensor(ids, device=network.device),
                attention_mask=torch.tensor(mask, device=network.device),
                max_new_tokens=max(job.max_tokens for job in batch),
                logits_processor=[lambda input_ids, scores: _force_draws(batch, scores)],
                stopping_criteria=[lambda input_ids, *_, **__: _done(batch, input_ids)],
            )
        finally:
            network.generation_config = own
        self.computed += sum(len(job.prompt) + len(job.ids) - 1 for job in batch)


def _first_batch(jobs: list[Job]) -> list[Job]:
    longest = 0
    for count, job in enumerate(jobs, 1):
        longest = max(longest, len(job.prompt) + job.max_tokens)
        if count > 1 and count * longest > _BATCH_TOKENS:
            return jobs[: count - 1]
    return jobs


def _force_draws(batch: list[Job], scores: Tensor) -> Tensor:
    """Draw as the tree engine does, and leave `generate` no other choice."""
    rows = [row for row, job in enumerate(batch) if not job.done]
    if rows:
        draw(scores[rows].float(), [[batch[row]] for row in rows])
    forced = torch.full_like(scores, -torch.inf)
    forced[range(len(batch)), [job.ids[-1] for job in batch]] = 0
    return forced


def _done(batch: list[Job], input_ids: Any) -> Tensor:
    return torch.tensor([job.done for job in batch], device=input_ids.device)
