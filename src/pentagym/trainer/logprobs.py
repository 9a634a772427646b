"""Logprobs of chosen tokens, and entropies, in the memory that the logits already take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Few enough rows that a CPU's cache holds them from one operation to the next.
_CPU_ROWS = 4


class Scored(NamedTuple):
    """For each trained token. Both are [tokens]."""

    logprobs: Tensor
    entropy: Tensor
    """Of the distribution that the token was drawn from."""


def pick_logprobs(
    logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float, entropy_gradient: bool = False
) -> Scored:
    """`log_softmax(logits / temperature)[rows, tokens]`. It overwrites `logits`.

    The plain expression makes three more tensors of the vocabulary's width, which on a CPU take
    a tenth of a small model's training pass.
    """
    return Scored(*_Pick.apply(logits, rows, tokens, temperature, entropy_gradient))


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, heat: float, bonus: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs = logits.detach()
        parts = logprobs.split(_CPU_ROWS) if logprobs.is_cpu else [logprobs]
        entropy = torch.cat([_normalise(part, heat) for part in parts])
        ctx.held = (logprobs, entropy if bonus else None, rows, tokens, heat)
        picked = logprobs[rows, tokens], entropy[rows]
        if not bonus:
            ctx.mark_non_differentiable(picked[1])
        return picked

    @staticmethod
    def backward(ctx: Any, to_picked: Tensor, to_entropy: Tensor) -> tuple[Tensor | None, ...]:
        (logprobs, entropy, rows, tokens, heat), ctx.held = ctx.held, None

        def by_row(gradient: Tensor) -> Tensor:
            return gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient / -heat)[:, None]

        factor = by_row(to_picked)
        if entropy is not None:
            factor = (logprobs + entropy[:, None]).mul_(by_row(to_entropy)).add_(factor)
        gradient = logprobs.exp_().mul_(factor)
        gradient.index_put_((rows, tokens), to_picked / heat, accumulate=True)
        return gradient, None, None, None, None


def _normalise(logits: Tensor, heat: float) -> Tensor:
    """Turn logits into logprobs where they are, and return each row's entropy."""
    logits.sub_(logits.amax(-1, keepdim=True))
    odds = (logits if heat == 1 else logits.div_(heat)).exp()
    totals = odds.sum(-1, keepdim=True)
    return odds.mul_(logits.sub_(totals.log())).nansum(-1) / -totals[:, 0]
