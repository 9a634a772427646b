"""One update of the weights: GRPO from scored rollouts, or supervised from demonstrations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pentagym.core.errors import RunError
from pentagym.core.rollout import Rollout
from pentagym.models.local.policy import Policy
from pentagym.trainer.algorithms import group_advantages, grpo_loss
from pentagym.trainer.logprobs import Scored
from pentagym.trainer.passes import accumulate_gradients
from pentagym.trainer.sequences import Sequence, sequences_of

_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Update:
    useful_groups: float
    """Share of the groups whose rewards differ. Only they carry a gradient."""
    tokens: int = 0
    """What a pass over each sequence on its own would compute."""
    computed: int = 0
    logprob_gap: float | None = None
    """Mean absolute difference between the sampler's logprobs and the trainer's."""
    gradient_norm: float | None = None


class Learner:
    def __init__(self, policy: Policy, lr: float) -> None:
        self.policy = policy
        self.weights = policy.trainable()
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), lr=lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True
        )

    def update(self, groups: list[list[Rollout]], temperature: float) -> Update:
        """`temperature` is the one that the groups were sampled at."""
        advantages = [group_advantages([rollout.reward for rollout in group]) for group in groups]
        useful = sum(map(any, advantages)) / len(groups)
        sequences = [
            sequence
            for group, values in zip(groups, advantages, strict=True)
            for rollout, advantage in zip(group, values, strict=True)
            if advantage
            for sequence in sequences_of(rollout, advantage)
        ]
        if not sequences:
            return Update(useful)
        computed, gap = self._backward(sequences, temperature)
        tokens = sum(len(sequence.ids) - 1 for sequence in sequences)
        return Update(useful, tokens, computed, gap, self._step())

    def imitate(self, sequences: list[Sequence]) -> dict[str, float]:
        """One supervised update. Returns what `metrics.jsonl` records of it."""
        total = sum(len(sequence.trained) for sequence in sequences)
        losses: list[float] = []

        def loss(_: list[Sequence], scored: Scored) -> Tensor:
            part = -scored.logprobs.sum() / total
            losses.append(part.item())
            return part

        computed = accumulate_gradients(self.policy, sequences, loss, 1.0)
        return {
            "loss": sum(losses),
            "gradient_norm": self._step(),
            "tokens_trained": total,
            "tokens_computed": computed,
            "tokens_saved": sum(len(sequence.ids) - 1 for sequence in sequences) - computed,
        }

    def _backward(self, sequences: list[Sequence], temperature: float) -> tuple[int, float]:
        total = sum(len(sequence.trained) for sequence in sequences)
        gaps: list[float] = []

        def loss(batch: list[Sequence], scored: Scored) -> Tensor:
            logprobs = scored.logprobs
            sampled = logprobs.new_tensor([value for s in batch for value in s.logprobs])
            advantages = logprobs.new_tensor([s.advantage for s in batch for _ in s.trained])
            gaps.append((logprobs.detach() - sampled).abs().sum().item())
            return grpo_loss(logprobs, sampled, advantages).sum() / total

        computed = accumulate_gradients(self.policy, sequences, loss, temperature)
        return computed, sum(gaps) / total

    def _step(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise RunError("The gradient is not finite. Start again with a lower --lr.")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.policy.version += 1
        return norm.item()
