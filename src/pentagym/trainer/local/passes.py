"""The training pass: logprobs of the trained tokens, a loss on them, and its gradient.

MERGED: Logprobs of chosen tokens, and entropies, in the memory that the logits already take.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pentagym.models.local.cpu.llama import mixed_precision, training_stack
from pentagym.models.local.memory import longest_held, pass_capacity, recomputing
from pentagym.models.local.policy import Policy
from pentagym.models.local.tree.attention import head_logits, tree_forward
from pentagym.models.local.tree.token_tree import TokenTree
from pentagym.trainer.sequences import Batch, TokenSequence, Trunk, plan_batches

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


Loss = Callable[[list[TokenSequence], Scored], Tensor]
"""From a micro-batch and its trained tokens' scores, end to end, to its part of the loss."""

_LOGIT_ROWS = 128


def accumulate_gradients(
    policy: Policy,
    sequences: list[TokenSequence],
    loss: Loss,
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
    longest = longest_held(policy.network, capacity, dtype, supervised=not exact)
    capacity = capacity or pass_capacity(policy.network, dtype)
    if policy.on_tree:
        walk = _TreePass(policy.network, loss, temperature, entropy_gradient, longest, dtype)
        return sum(walk.run(batch, _Prefix()) for batch in plan_batches(sequences, capacity))
    for batch in _padded_batches(sequences, capacity):
        with recomputing(policy.network, len(batch[0].ids) > longest):
            scored = _plain_scores(policy.network, batch, temperature, entropy_gradient)
        _backward(loss(batch, scored))
    return sum(len(sequence.ids) - 1 for sequence in sequences)


@torch.no_grad()
def score(
    policy: Policy, sequences: list[TokenSequence], temperature: float, *, exact: bool = True
) -> list[Tensor]:
    """The logprobs of each sequence's trained tokens, with no gradient."""
    found: dict[TokenSequence, Tensor] = {}
    accumulate_gradients(policy, sequences, keeping(found), temperature, exact=exact)
    return [found[sequence] for sequence in sequences]


def keeping(found: dict[TokenSequence, Tensor]) -> Loss:
    """For a pass with no gradient: it puts each sequence's logprobs in `found`."""

    def keep(batch: list[TokenSequence], scored: Scored) -> Tensor:
        parts = scored.logprobs.split([len(sequence.trained) for sequence in batch])
        found.update(zip(batch, parts, strict=True))
        return scored.logprobs

    return keep


def mean_surprise(policy: Policy, sequences: list[TokenSequence]) -> float:
    """The supervised loss, in nats for each trained token."""
    return -torch.cat(score(policy, sequences, 1.0, exact=False)).mean().item()


def _backward(loss: Tensor) -> None:
    if torch.is_grad_enabled():
        loss.backward()


@dataclass
class _Prefix:
    """What the network computed for the first `size` nodes of a tree."""

    size: int = 0
    states: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # [heads, size, dim]

    def grown(self, network: Any, tree: TokenTree, longest: int, dtype: torch.dtype) -> "_Prefix":
        """This prefix and the rest of the tree."""
        if len(tree) == self.size:
            return self
        grown = _Prefix(len(tree))

        def join(name: tuple[str, int], new: Tensor) -> Tensor:
            joined = torch.cat([self.states[name], new], 1) if self.size else new
            grown.states.setdefault(name, joined)  # a layer that is computed again comes twice
            return joined

        def remember(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return join(("key", layer), key), join(("value", layer), value)

        too_long = len(tree) > longest and torch.is_grad_enabled()
        stack = training_stack(network, dtype, checkpointed=too_long)
        with recomputing(network, too_long):
            hidden = tree_forward(network, tree, self.size, len(tree), remember, stack)
        join(("hidden", 0), hidden[None])
        return grown


@dataclass
class _TreePass:
    network: Any
    loss: Loss
    temperature: float
    entropy_gradient: bool
    longest: int
    dtype: torch.dtype

    def run(self, batch: Batch, prefix: _Prefix) -> int:
        if isinstance(batch, Trunk):
            return self._run_trunk(batch, prefix)
        tree = TokenTree()
        paths = [tree.add(sequence.inputs) for sequence in batch]
        hidden = prefix.grown(self.network, tree, self.longest, self.dtype).states["hidden", 0][0]
        nodes = [path[at - 1] for s, path in zip(batch, paths, strict=True) for at in s.trained]
        _backward(self.loss(batch, self._scores(hidden, nodes, _targets(batch))))
        return len(tree) - prefix.size

    def _run_trunk(self, trunk: Trunk, prefix: _Prefix) -> int:
        """Gradients gather on a detached copy of the trunk, then go through it once."""
        tree = TokenTree()
        tree.add(trunk.ids)
        states = prefix.grown(self.network, tree, self.longest, self.dtype).states
        held = {name: s.detach().requires_grad_(s.requires_grad) for name, s in states.items()}
        computed = sum(self.run(batch, _Prefix(len(tree), held)) for batch in trunk.batches)
        gradients = {name: s.grad for name, s in held.items() if s.grad is not None}
        torch.autograd.backward([states[name] for name in gradients], list(gradients.values()))
        return computed + len(tree) - prefix.size

    def _scores(self, hidden: Tensor, nodes: list[int], targets: list[int]) -> Scored:
        """Logits are computed once for each distinct node, a chunk of nodes at a time."""
        device = hidden.device
        distinct, rows = torch.tensor(nodes, device=device).unique(return_inverse=True)
        wanted = torch.tensor(targets, device=device)
        logprobs = entropy = torch.zeros(len(nodes), device=device)
        for index, chunk in enumerate(hidden[distinct].split(_LOGIT_ROWS)):
            (here,) = torch.where(rows // _LOGIT_ROWS == index)
            inputs = chunk, rows[here] % _LOGIT_ROWS, wanted[here]
            if len(hidden) > self.longest and chunk.requires_grad:
                picked = Scored(*checkpoint(self._pick, *inputs, use_reentrant=True))
            else:
                picked = self._pick(*inputs)
            logprobs = logprobs.index_put((here,), picked.logprobs)
            entropy = entropy.index_put((here,), picked.entropy)
        return Scored(logprobs, entropy)

    def _pick(self, hidden: Tensor, rows: Tensor, tokens: Tensor) -> Scored:
        logits = head_logits(self.network, hidden)
        return pick_logprobs(logits, rows, tokens, self.temperature, self.entropy_gradient)


def _padded_batches(sequences: list[TokenSequence], capacity: int) -> Iterator[list[TokenSequence]]:
    rest = sorted(sequences, key=lambda sequence: -len(sequence.ids))
    while rest:
        count = max(1, capacity // len(rest[0].inputs))
        yield rest[:count]
        rest = rest[count:]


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
    spread = logprobs if entropy_gradient else logprobs.detach()
    return Scored(logprobs[range(len(rows)), _targets(batch)], -(spread.exp() * spread).sum(-1))


def _targets(batch: list[TokenSequence]) -> list[int]:
    return [sequence.ids[at] for sequence in batch for at in sequence.trained]
