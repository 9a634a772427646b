"""What one update minimises. Each sequence's part is fixed, however the step is split up."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor

from pentagym.core.errors import InputError, with_own_frames
from pentagym.core.rollout import Rollout
from pentagym.trainer import algorithms
from pentagym.trainer.algorithms import Algorithm
from pentagym.trainer.local.passes import Scored
from pentagym.trainer.sequences import TokenSequence, sequences_of

Others = Mapping[str, Mapping[TokenSequence, Tensor]]
"""The logprobs that the "base" model and the "teacher" give, where there are such."""

# Dr. GRPO divides by a token budget. Any constant has the same effect, as Adam cancels it.
_FIXED_LENGTH = 512


class Objective(Protocol):
    sequences: list[TokenSequence]
    temperature: float
    entropy_gradient: bool
    exact: bool
    """Whether its logprobs must match a sampler's, which rules mixed precision out on a CPU."""
    lr_factor: float

    def terms(
        self, batch: list[TokenSequence], scored: Scored, others: Others
    ) -> dict[str, Tensor]:
        """Sums over this micro-batch: its part of the "loss", and of whatever else is logged."""


class Likelihood:
    temperature, entropy_gradient, exact = 1.0, False, False

    def __init__(self, sequences: list[TokenSequence], lr_factor: float = 1.0) -> None:
        self.sequences, self.lr_factor = sequences, lr_factor
        self.tokens = sum(len(sequence.trained) for sequence in sequences)
        self._total = sum(_weights(sequences))

    def terms(
        self, batch: list[TokenSequence], scored: Scored, others: Others
    ) -> dict[str, Tensor]:
        weights = scored.logprobs.new_tensor(_weights(batch))
        return {"loss": -(scored.logprobs * weights).sum() / self._total}


class PolicyGradient:
    exact, lr_factor = True, 1.0

    def __init__(
        self,
        algorithm: Algorithm,
        trained: list[tuple[Rollout, float]],
        scored: int,
        temperature: float,
        version: int,
    ) -> None:
        """Of the step's `scored` rollouts, these are `trained`, each with its advantage."""
        self._algorithm, self.temperature = algorithm, temperature
        self.entropy_gradient = bool(algorithm.entropy)
        self._stale: dict[TokenSequence, list[bool]] = {}
        lengths: dict[TokenSequence, int] = {}
        for rollout, advantage in trained:
            own = [sequence for sequence in sequences_of(rollout, advantage) if sequence.trained]
            stale = (sampled_by != version for sampled_by in _versions(rollout))
            self._stale |= {s: list(islice(stale, len(s.trained))) for s in own}
            lengths |= dict.fromkeys(own, sum(len(s.trained) for s in own))
        self.sequences = list(lengths)
        self.tokens = sum(len(sequence.trained) for sequence in lengths)
        self._divisors = {
            sequence: {
                "tokens": self.tokens,
                "rollouts": scored * length,
                "constant": scored * _FIXED_LENGTH,
            }[algorithm.average]
            for sequence, length in lengths.items()
        }

    def terms(
        self, batch: list[TokenSequence], scored: Scored, others: Others
    ) -> dict[str, Tensor]:
        logprobs, algorithm = scored.logprobs, self._algorithm
        sampled = logprobs.new_tensor([value for s in batch for value in s.logprobs])
        advantages = logprobs.new_tensor([s.advantage for s in batch for _ in s.trained])
        divisors = logprobs.new_tensor([self._divisors[s] for s in batch for _ in s.trained])
        stale = logprobs.new_tensor([flag for s in batch for flag in self._stale[s]]).bool()
        drift = logprobs.detach() - sampled
        terms = {
            "entropy": scored.entropy,
            "fresh_gap": drift.abs() * ~stale,
            "stale": stale,
            "truncated": drift.exp() > algorithms.MAX_WEIGHT,
        }
        old, weights = algorithms.importance(logprobs, sampled, stale)
        if "teacher" in others:
            terms["teacher_kl"] = logprobs.detach() - _joined(others["teacher"], batch)
            advantages = advantages - terms["teacher_kl"]
        loss = weights * self._token_losses(batch, logprobs, old, advantages)
        if "base" in others:
            terms["kl"] = algorithms.divergence(logprobs, old, _joined(others["base"], batch))
            loss = loss + algorithm.kl * terms["kl"]
        terms["loss"] = loss / divisors - algorithm.entropy * scored.entropy / self.tokens
        return {name: values.sum() for name, values in terms.items()}

    def _token_losses(self, batch: list[TokenSequence], *arguments: Tensor) -> Tensor:
        sizes = [len(sequence.trained) for sequence in batch]
        parts = zip(*(argument.split(sizes) for argument in arguments), strict=True)
        return torch.cat([_checked(self._algorithm.loss, *part) for part in parts])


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


def _joined(scores: Mapping[TokenSequence, Tensor], batch: list[TokenSequence]) -> Tensor:
    return torch.cat([scores[sequence] for sequence in batch])


def _versions(rollout: Rollout) -> Iterator[int]:
    """Of the weights that sampled each trained token, in the order of `sequences_of`."""
    turns = {id(turn): turn for leaf in rollout.leaves() for turn in rollout.branch(leaf)}
    for turn in turns.values():
        if turn.tokens:
            yield from [turn.tokens.policy_version] * len(turn.tokens.sampled_ids)
