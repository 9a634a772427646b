"""The training pass: the logprobs of the trained tokens, a loss on them, and its gradient."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pentagym.models.local.cpu.llama import mixed_precision, training_stack
from pentagym.models.local.memory import (
    checkpointing_threshold,
    gradient_checkpointing,
    pass_capacity,
)
from pentagym.models.local.policy import Policy
from pentagym.models.local.tree.attention import head_logits, tree_forward
from pentagym.models.local.tree.token_tree import TokenTree
from pentagym.trainer.local.micro_batches import Batch, SharedPrefix, padded_batches, plan_batches
from pentagym.trainer.sequences import TokenSequence, input_tokens

# Few enough rows that a CPU's cache holds them from one operation to the next.
_CPU_ROWS = 4
_LOGIT_ROWS = 128


class Scored(NamedTuple):
    """The model's outputs for the trained tokens. Both are [tokens]."""

    logprobs: Tensor
    entropy: Tensor
    """The entropy of the distribution that the token was drawn from."""


BatchLoss = Callable[[list[TokenSequence], Scored], Tensor]
"""From a micro-batch and its trained tokens' scores, concatenated, to its part of the loss."""


def accumulate_gradients(
    policy: Policy,
    sequences: list[TokenSequence],
    loss: BatchLoss,
    temperature: float,
    capacity: int | None = None,
    *,
    entropy_gradient: bool = False,
    exact: bool = True,
) -> int:
    """Add the loss's gradient to the weights' `.grad`. Returns how many tokens were computed.

    Unless it must be `exact`, to match a sampler's logprobs, a CPU may use mixed precision.
    """
    dtype = policy.network.dtype if exact else mixed_precision(policy.network)
    threshold = checkpointing_threshold(policy.network, capacity, dtype, supervised=not exact)
    capacity = capacity or pass_capacity(policy.network, dtype)
    if policy.on_tree:
        tree_pass = _TreePass(policy.network, loss, temperature, entropy_gradient, threshold, dtype)
        return sum(tree_pass.run(batch, _KvCache()) for batch in plan_batches(sequences, capacity))
    for batch in padded_batches(sequences, capacity):
        with gradient_checkpointing(policy.network, len(batch[0].ids) > threshold):
            scored = _plain_scores(policy.network, batch, temperature, entropy_gradient)
        _backward(loss(batch, scored))
    return input_tokens(sequences)


@torch.no_grad()
def score(
    policy: Policy, sequences: list[TokenSequence], temperature: float, *, exact: bool = True
) -> list[Tensor]:
    """The logprobs of each sequence's trained tokens, with no gradient."""
    found: dict[TokenSequence, Tensor] = {}
    accumulate_gradients(policy, sequences, collect_logprobs(found), temperature, exact=exact)
    return [found[sequence] for sequence in sequences]


def collect_logprobs(found: dict[TokenSequence, Tensor]) -> BatchLoss:
    """A loss for a pass with no gradient, which puts each sequence's logprobs in `found`."""

    def keep(batch: list[TokenSequence], scored: Scored) -> Tensor:
        parts = scored.logprobs.split([len(sequence.trained) for sequence in batch])
        found.update(zip(batch, parts, strict=True))
        return scored.logprobs

    return keep


def cross_entropy(policy: Policy, sequences: list[TokenSequence]) -> float:
    """The unweighted cross-entropy, in nats for each trained token."""
    return -torch.cat(score(policy, sequences, 1.0, exact=False)).mean().item()


def _backward(loss: Tensor) -> None:
    if torch.is_grad_enabled():
        loss.backward()


@dataclass
class _KvCache:
    """What the network computed for the first `size` nodes of a tree."""

    size: int = 0
    states: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # [heads, size, dim]

    def extended(
        self, network: Any, tree: TokenTree, threshold: int, dtype: torch.dtype
    ) -> "_KvCache":
        """A cache of the whole tree, which computes the nodes that this one lacks."""
        if len(tree) == self.size:
            return self
        extended = _KvCache(len(tree))

        def join(name: tuple[str, int], new: Tensor) -> Tensor:
            joined = torch.cat([self.states[name], new], 1) if self.size else new
            extended.states.setdefault(name, joined)  # a layer that is computed again comes twice
            return joined

        def update_cache(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return join(("key", layer), key), join(("value", layer), value)

        too_long = len(tree) > threshold and torch.is_grad_enabled()
        stack = training_stack(network, dtype, checkpointed=too_long)
        with gradient_checkpointing(network, too_long):
            hidden = tree_forward(network, tree, self.size, len(tree), update_cache, stack)
        join(("hidden", 0), hidden[None])
        return extended


@dataclass
class _TreePass:
    network: Any
    loss: BatchLoss
    temperature: float
    entropy_gradient: bool
    threshold: int
    dtype: torch.dtype

    def run(self, batch: Batch, cache: _KvCache) -> int:
        if isinstance(batch, SharedPrefix):
            return self._run_shared(batch, cache)
        tree = TokenTree()
        paths = [tree.add(sequence.inputs) for sequence in batch]
        states = cache.extended(self.network, tree, self.threshold, self.dtype).states
        nodes = [path[at - 1] for s, path in zip(batch, paths, strict=True) for at in s.trained]
        _backward(self.loss(batch, self._scores(states["hidden", 0][0], nodes, _targets(batch))))
        return len(tree) - cache.size

    def _run_shared(self, shared: SharedPrefix, cache: _KvCache) -> int:
        """Gradients accumulate on a detached copy of the prefix, then go through it once."""
        tree = TokenTree()
        tree.add(shared.ids)
        states = cache.extended(self.network, tree, self.threshold, self.dtype).states
        held = {name: s.detach().requires_grad_(s.requires_grad) for name, s in states.items()}
        computed = sum(self.run(batch, _KvCache(len(tree), held)) for batch in shared.batches)
        gradients = {name: s.grad for name, s in held.items() if s.grad is not None}
        torch.autograd.backward([states[name] for name in gradients], list(gradients.values()))
        return computed + len(tree) - cache.size

    def _scores(self, hidden: Tensor, nodes: list[int], targets: list[int]) -> Scored:
        """Logits are computed once for each distinct node, a chunk of nodes at a time."""
        device = hidden.device
        distinct, rows = torch.tensor(nodes, device=device).unique(return_inverse=True)
        wanted = torch.tensor(targets, device=device)
        logprobs = entropy = torch.zeros(len(nodes), device=device)
        for index, chunk in enumerate(hidden[distinct].split(_LOGIT_ROWS)):
            (here,) = torch.where(rows // _LOGIT_ROWS == index)
            inputs = chunk, rows[here] % _LOGIT_ROWS, wanted[here]
            if len(hidden) > self.threshold and chunk.requires_grad:
                picked = Scored(*checkpoint(self._pick, *inputs, use_reentrant=True))
            else:
                picked = self._pick(*inputs)
            logprobs = logprobs.index_put((here,), picked.logprobs)
            entropy = entropy.index_put((here,), picked.entropy)
        return Scored(logprobs, entropy)

    def _pick(self, hidden: Tensor, rows: Tensor, tokens: Tensor) -> Scored:
        logits = head_logits(self.network, hidden)
        return pick_logprobs(logits, rows, tokens, self.temperature, self.entropy_gradient)


def _plain_scores(
    network: Any, batch: list[TokenSequence], temperature: float, entropy_gradient: bool
) -> Scored:
    # Padding goes on the right, where no real token can see it, so it needs no mask.
    width = len(batch[0].ids)
    ids = [sequence.inputs + [0] * (width - len(sequence.ids)) for sequence in batch]
    rows = [row for row, sequence in enumerate(batch) for _ in sequence.trained]
    columns = [at - 1 for sequence in batch for at in sequence.trained]
    # Picking rows on their way into the head keeps whatever the model does to its logits.
    head = network.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][rows, columns][None]):
        output = network(input_ids=torch.tensor(ids, device=network.device), use_cache=False)
    # Not pick_logprobs: what a model does to its logits may need them again for the gradient.
    logprobs = torch.log_softmax(output.logits[0].float() / temperature, -1)
    for_entropy = logprobs if entropy_gradient else logprobs.detach()
    return Scored(
        logprobs[range(len(rows)), _targets(batch)], -(for_entropy.exp() * for_entropy).sum(-1)
    )


def _targets(batch: list[TokenSequence]) -> list[int]:
    return [sequence.ids[at] for sequence in batch for at in sequence.trained]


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
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float, bonus: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs = logits.detach()
        parts = logprobs.split(_CPU_ROWS) if logprobs.is_cpu else [logprobs]
        entropy = torch.cat([_normalise(part, temperature) for part in parts])
        ctx.held = (logprobs, entropy if bonus else None, rows, tokens, temperature)
        picked = logprobs[rows, tokens], entropy[rows]
        if not bonus:
            ctx.mark_non_differentiable(picked[1])
        return picked

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        (logprobs, entropy, rows, tokens, temperature), ctx.held = ctx.held, None

        def by_row(gradient: Tensor) -> Tensor:
            return gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient / -temperature)[
                :, None
            ]

        factor = by_row(grad_picked)
        if entropy is not None:
            factor = (logprobs + entropy[:, None]).mul_(by_row(grad_entropy)).add_(factor)
        gradient = logprobs.exp_().mul_(factor)
        gradient.index_put_((rows, tokens), grad_picked / temperature, accumulate=True)
        return gradient, None, None, None, None


def _normalise(logits: Tensor, temperature: float) -> Tensor:
    """Turn logits into logprobs in place, and return each row's entropy."""
    logits.sub_(logits.amax(-1, keepdim=True))
    exps = (logits if temperature == 1 else logits.div_(temperature)).exp()
    totals = exps.sum(-1, keepdim=True)
    return exps.mul_(logits.sub_(totals.log())).nansum(-1) / -totals[:, 0]
