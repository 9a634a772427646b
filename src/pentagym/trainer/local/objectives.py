"""The losses of `algorithms` in torch, for one micro-batch at a time.

Each sequence's part of the loss is fixed, however the step is split up.
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from pentagym.core.errors import InputError, with_own_frames
from pentagym.models.local.cpu.activations import Activations
from pentagym.trainer import algorithms
from pentagym.trainer.algorithms import PolicyLoss
from pentagym.trainer.local.passes import Scored
from pentagym.trainer.sequences import TokenSequence, trained_tokens

References = Mapping[str, Mapping[TokenSequence, Tensor]]
"""The logprobs that the "base" model and the "teacher" give, where the loss uses them."""


class Objective(Protocol):
    sequences: list[TokenSequence]
    temperature: float
    entropy_gradient: bool
    exact: bool
    """Whether its logprobs must match a sampler's, which rules mixed precision out on a CPU."""
    activations: Activations | None
    """What the sampler kept of the forward pass."""

    def terms(
        self, batch: list[TokenSequence], scored: Scored, references: References
    ) -> dict[str, Tensor]:
        """Sums over this micro-batch: its part of the "loss", and of whatever else is logged."""


class Likelihood:
    temperature, entropy_gradient, exact = 1.0, False, False
    activations: Activations | None = None

    def __init__(self, sequences: list[TokenSequence]) -> None:
        self.sequences, self._total = sequences, sum(_weights(sequences))

    def terms(
        self, batch: list[TokenSequence], scored: Scored, references: References
    ) -> dict[str, Tensor]:
        weights = scored.logprobs.new_tensor(_weights(batch))
        return {"loss": -(scored.logprobs * weights).sum() / self._total}


class PolicyGradient:
    exact = True

    def __init__(
        self,
        sequences: list[TokenSequence],
        loss: PolicyLoss,
        activations: Activations | None = None,
    ) -> None:
        self.activations = activations
        self.sequences, self.temperature = sequences, loss.temperature
        self.entropy_gradient = bool(loss.algorithm.entropy)
        self._loss, self._tokens = loss, trained_tokens(sequences)

    def terms(
        self, batch: list[TokenSequence], scored: Scored, references: References
    ) -> dict[str, Tensor]:
        logprobs, algorithm = scored.logprobs, self._loss.algorithm
        sampled = logprobs.new_tensor([value for s in batch for value in s.logprobs])
        advantages = logprobs.new_tensor([s.advantage for s in batch for _ in s.trained])
        divisors = logprobs.new_tensor([self._loss.divisors[s] for s in batch for _ in s.trained])
        stale = logprobs.new_tensor(
            [v != self._loss.version for s in batch for v in s.versions]
        ).bool()
        drift = logprobs.detach() - sampled
        terms = {
            "entropy": scored.entropy,
            "fresh_gap": drift.abs() * ~stale,
            "stale": stale,
            "truncated": drift.exp() > algorithms.MAX_WEIGHT,
        }
        old, weights = algorithms.importance(logprobs, sampled, stale)
        if "teacher" in references:
            terms["teacher_kl"] = logprobs.detach() - _concatenated(references["teacher"], batch)
            advantages = advantages - terms["teacher_kl"]
        loss = weights * self._token_losses(batch, logprobs, old, advantages)
        if "base" in references:
            terms["kl"] = algorithms.divergence(
                logprobs, old, _concatenated(references["base"], batch)
            )
            loss = loss + algorithm.kl * terms["kl"]
        terms["loss"] = loss / divisors - algorithm.entropy * scored.entropy / self._tokens
        return {name: values.sum() for name, values in terms.items()}

    def _token_losses(self, batch: list[TokenSequence], *arguments: Tensor) -> Tensor:
        sizes = [len(sequence.trained) for sequence in batch]
        parts = zip(*(argument.split(sizes) for argument in arguments), strict=True)
        return torch.cat([_checked(self._loss.algorithm.loss, *part) for part in parts])


def _weights(sequences: list[TokenSequence]) -> list[float]:
    return [weight for each in sequences for weight in each.weights or [1.0] * len(each.trained)]


def _checked(
    loss: algorithms.TokenLoss, logprobs: Tensor, old: Tensor, advantages: Tensor
) -> Tensor:
    try:
        values: object = loss(logprobs, old, advantages)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"The loss function failed: {with_own_frames(error)}") from None
    if not isinstance(values, Tensor) or values.shape != logprobs.shape:
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
        raise InputError(
            "The loss function must return a tensor with a loss for each token, here of shape "
            f"{list(logprobs.shape)}, not {got:.200}."
        )
    if not values.requires_grad:
        raise InputError("The loss function's result has no gradient: compute it from logprobs.")
    return values


def _concatenated(scores: Mapping[TokenSequence, Tensor], batch: list[TokenSequence]) -> Tensor:
    return torch.cat([scores[sequence] for sequence in batch])
