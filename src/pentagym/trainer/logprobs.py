"""Logprobs of chosen tokens, in the memory that the logits already take."""

from typing import Any

import torch
from torch import Tensor


def pick_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """`log_softmax(logits / temperature)[rows, tokens]`. It overwrites `logits`.

    The plain expression makes three more tensors of the vocabulary's width, which on a CPU take
    a tenth of a small model's training pass.
    """
    picked: Tensor = _Pick.apply(logits, rows, tokens, temperature)
    return picked


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, heat: float) -> Tensor:
        shifted = logits.detach().sub_(logits.amax(-1, keepdim=True))
        shifted = shifted if heat == 1 else shifted.div_(heat)
        picked = shifted[rows, tokens]
        totals = shifted.exp_().sum(-1)
        ctx.held = (shifted, totals, rows, tokens, heat)
        return picked - totals.log()[rows]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (odds, totals, rows, tokens, heat), ctx.held = ctx.held, None
        gradient = gradient / heat
        by_row = torch.zeros_like(totals).index_add_(0, rows, gradient)
        odds.mul_((-by_row / totals)[:, None]).index_put_((rows, tokens), gradient, accumulate=True)
        return odds, None, None, None
