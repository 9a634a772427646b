"""The training pass: the logprobs of the trained tokens, a loss on them, and its gradient."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from pentagym.models.local.cpu.activations import Activations
from pentagym.models.local.cpu.backward import kept_stack
from pentagym.models.local.cpu.llama import mixed_precision, training_stack
from pentagym.models.local.head import head_inputs, head_logits, own_logits
from pentagym.models.local.memory import (
    checkpointing_threshold,
    gradient_checkpointing,
    pass_capacity,
)
from pentagym.models.local.policy import Policy
from pentagym.models.local.tree.forward import transformers_stack, tree_forward
from pentagym.models.local.tree.long_rope import long_rope_stack, long_rope_threshold
from pentagym.models.local.tree.token_tree import TokenTree
from pentagym.trainer.local.micro_batches import (
    Batch,
    SharedPrefix,
    logit_batches,
    padded_batches,
    plan_batches,
)
from pentagym.trainer.local.prefixes import PassCache, Prefix, Stores
from pentagym.trainer.sequences import TokenSequence, input_tokens

# Few enough rows that a CPU's cache holds them from one operation to the next.
_CPU_ROWS = 4
_LOGIT_ROWS = 128
# Where the backward pass needs all the logits anyway, larger chunks are faster on a CPU.
_HELD_LOGIT_ROWS, _HELD_LOGITS = 512, 1 << 25
_FEWEST_TOKENS = 32  # in a part of a long sequence
_HIDDEN = "hidden"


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
    kept: Activations | None = None,
) -> int:
    """Add the loss's gradient to the weights' `.grad`. Returns how many tokens were computed.

    Unless it must be `exact`, to match a sampler's logprobs, a CPU may use mixed precision.
    `kept` is from sampling with these very weights.
    """
    dtype = policy.network.dtype if exact else mixed_precision(policy.network)
    threshold = checkpointing_threshold(policy.network, capacity, dtype, supervised=not exact)
    capacity = capacity or pass_capacity(policy.network, dtype)
    one = _Pass(policy.network, loss, temperature, entropy_gradient, threshold, dtype)
    if not policy.on_tree:
        return sum(map(one.run_padded, padded_batches(sequences, capacity)))
    short = long_rope_threshold(policy.network) or math.inf
    # Every pass over a sharded model gathers its layers, so the ranks must make equally many.
    splits = not isinstance(policy.network.base_model, FSDPModule)
    computed = 0
    if kept and (known := {s for s in sequences if kept.has(s.inputs)}):
        computed = one.run_kept([s for s in sequences if s in known], kept, capacity)
        sequences = [s for s in sequences if s not in known]
    for long in (False, True):
        alike = [s for s in sequences if (len(s.ids) - 1 > short) == long]
        batches = plan_batches(alike, capacity, threshold if splits else sys.maxsize)
        computed += sum(replace(one, long=long).run(batch, Prefix()) for batch in batches)
    return computed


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
class _Pass:
    network: Any
    loss: BatchLoss
    temperature: float
    entropy_gradient: bool
    threshold: int
    dtype: torch.dtype
    long: bool = False
    """The sequences are past LongRoPE's threshold."""

    def run(self, batch: Batch, prefix: Prefix) -> int:
        if isinstance(batch, SharedPrefix):
            return self._run_shared(batch, prefix)
        tree = TokenTree()
        paths = [tree.add(sequence.inputs) for sequence in batch]
        nodes = [path[at - 1] for s, path in zip(batch, paths, strict=True) for at in s.trained]
        hidden = self._hidden(PassCache(prefix), tree, self.long, nodes)
        if self.long:
            hidden, nodes = self._with_short_prefixes(batch, hidden, nodes)
        _backward(self.loss(batch, self._scores(head_logits, hidden, nodes, _targets(batch))))
        return len(hidden) - prefix.size

    def run_kept(self, sequences: list[TokenSequence], kept: Activations, capacity: int) -> int:
        """One pass over the whole tree. Only the logits are in micro-batches."""
        tree, nodes, ordered = TokenTree(), {}, sorted(sequences, key=lambda each: each.ids)
        for sequence in ordered:
            path = tree.add(sequence.inputs)
            nodes[sequence] = [path[at - 1] for at in sequence.trained]
        stack = kept_stack(self.network, kept, sorted(set(chain(*nodes.values()))))
        final = tree_forward(self.network, tree, 0, len(tree), PassCache(Prefix()), stack)
        hidden = final.detach().requires_grad_()
        for batch in logit_batches(ordered, capacity):
            trained = [node for sequence in batch for node in nodes[sequence]]
            self.loss(batch, self._scores(head_logits, hidden, trained, _targets(batch))).backward()
        final.backward(hidden.grad)
        return len(tree)

    def run_padded(self, batch: list[TokenSequence]) -> int:
        # Padding goes on the right, where no real token can see it, so it needs no mask.
        network, width = self.network, len(batch[0].ids)
        ids = [sequence.inputs + [0] * (width - len(sequence.ids)) for sequence in batch]
        rows = [row for row, sequence in enumerate(batch) for _ in sequence.trained]
        columns = [at - 1 for sequence in batch for at in sequence.trained]
        with gradient_checkpointing(network, width > self.threshold):
            inputs = torch.tensor(ids, device=network.device)
            hidden, usual = head_inputs(network, inputs, rows, columns)
        head = head_logits if usual else own_logits
        nodes, recompute = list(range(len(hidden))), width > self.threshold
        _backward(self.loss(batch, self._scores(head, hidden, nodes, _targets(batch), recompute)))
        return input_tokens(batch)

    def _run_shared(self, shared: SharedPrefix, prefix: Prefix) -> int:
        """Gradients accumulate on the prefix, then go through it once."""
        ids, learns = shared.ids, torch.is_grad_enabled()
        wanted = [at - 1 for sequence in shared.sequences() for at in sequence.trained]
        part = max(_FEWEST_TOKENS, self.threshold // 2) if shared.recomputed else len(ids)
        prefixes = [prefix if prefix.stores else Prefix(stores=Stores(shared.most_nodes()))]
        with torch.set_grad_enabled(learns and not shared.recomputed):
            for start in range(prefix.size, len(ids), part):
                cache = self._extend(prefixes[-1], ids[: start + part], wanted)
                prefixes.append(cache.as_prefix())
        computed = sum(self.run(batch, prefixes[-1]) for batch in shared.batches)
        for longer, shorter in pairwise(reversed(prefixes)) if learns else ():
            if shared.recomputed:
                cache = self._extend(shorter, ids[: longer.size], wanted)
            cache.backward(longer)
        return computed + len(ids) - prefix.size

    def _extend(self, prefix: Prefix, ids: list[int], wanted: list[int]) -> PassCache:
        tree, cache = TokenTree(), PassCache(prefix, [len(ids) - 1])
        tree.add(ids)
        self._hidden(cache, tree, self.long, wanted)
        return cache

    def _hidden(self, cache: PassCache, tree: TokenTree, long: bool, wanted: list[int]) -> Tensor:
        """The whole tree's final hidden states. Those of nodes not `wanted` may be anything."""
        network, start = self.network, cache.prefix.size
        if len(tree) == start:
            return cache.prefix.read(_HIDDEN)[0]
        too_long = not cache.kept and len(tree) - start > self.threshold and torch.is_grad_enabled()
        if long:
            stack = long_rope_stack(network)
        elif too_long:
            stack = transformers_stack(network)
        else:
            stack = training_stack(network, self.dtype, sorted(set(wanted)))
        with gradient_checkpointing(network, too_long):
            hidden = tree_forward(network, tree, start, len(tree), cache, stack)
        return cache.append(_HIDDEN, hidden[None])[0]

    def _with_short_prefixes(
        self, batch: list[TokenSequence], hidden: Tensor, nodes: list[int]
    ) -> tuple[Tensor, list[int]]:
        """A token before LongRoPE's threshold was drawn with the short frequencies."""
        tree, threshold, short = TokenTree(), long_rope_threshold(self.network) or 0, []
        for sequence in batch:
            early = [at for at in sequence.trained if at <= threshold]
            path = tree.add(sequence.ids[: max(early, default=0)])
            short += [path[at - 1] if at <= threshold else -1 for at in sequence.trained]
        if not tree:
            return hidden, nodes
        added = self._hidden(PassCache(Prefix()), tree, False, short)
        pairs = zip(nodes, short, strict=True)
        return torch.cat([hidden, added]), [a if b < 0 else len(hidden) + b for a, b in pairs]

    def _scores(
        self,
        head: Callable[[Any, Tensor], Tensor],
        hidden: Tensor,
        nodes: list[int],
        targets: list[int],
        recompute: bool = False,
    ) -> Scored:
        """Logits are computed once for each distinct node, a chunk of nodes at a time."""

        def pick(hidden: Tensor, rows: Tensor, tokens: Tensor) -> Scored:
            logits = head(self.network, hidden)
            return pick_logprobs(logits, rows, tokens, self.temperature, self.entropy_gradient)

        device = hidden.device
        distinct, rows = torch.tensor(nodes, device=device).unique(return_inverse=True)
        wanted = torch.tensor(targets, device=device)
        logprobs = entropy = torch.zeros(len(nodes), device=device)
        recompute = recompute or len(distinct) > self.threshold
        size = _LOGIT_ROWS
        if hidden.is_cpu and hidden.requires_grad and not recompute:
            fitting = _HELD_LOGITS // self.network.config.get_text_config().vocab_size
            size = max(size, min(_HELD_LOGIT_ROWS, fitting))
        for index, chunk in enumerate(hidden[distinct].split(size)):
            (here,) = torch.where(rows // size == index)
            inputs = chunk, rows[here] % size, wanted[here]
            if recompute and chunk.requires_grad:
                picked = Scored(*checkpoint(pick, *inputs, use_reentrant=True))
            else:
                picked = pick(*inputs)
            logprobs = logprobs.index_put((here,), picked.logprobs)
            entropy = entropy.index_put((here,), picked.entropy)
        return Scored(logprobs, entropy)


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
