"""Attention on a token tree, full or in a sliding window, through transformers' interface."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, partial
from math import gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from pentagym.models.local.kernels import attend_in_bf16, attend_past_prefix
from pentagym.models.local.tree import flex
from pentagym.models.local.tree.decode import DecodeBlock
from pentagym.models.local.tree.layer_state import LayerState, NewNodes
from pentagym.models.local.tree.token_tree import Block

TREE_ATTENTION = "pentagym_tree"

# What starting one more attention call costs, in row-key pairs.
CPU_OVERHEAD = 8_000
_GPU_OVERHEAD = 4_000_000
_PART_ROWS = 384  # with fewer, the products are too small to run at full speed
_LONG_PREFIX = 512  # from here on, leaving a prefix out of the mask pays for a second kernel


def attend_causally(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One block's attention, [1, heads, rows, dim], where the rows are the last of the keys."""
    rows, count = query.shape[2], keys.shape[2]
    block = Block(slice(0, count), np.tri(rows, count, count - rows, dtype=np.bool_))
    attend = partial(_attend_block, scale=None)
    return _Blocks([block], query.device).attend(query, keys[0], values[0], attend)


class AttentionState(LayerState):
    """`reach` is the window. Keys outside it stay cached, since a branch may start anywhere."""

    def attend(
        self,
        layer: Hashable,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """From three of [1, heads, nodes, dim], to [1, nodes, heads, dim]."""
        keys = self.cache.append(("key", layer), key[0])
        values = self.cache.append(("value", layer), value[0])
        if self.step is None:
            return self._attend(query, keys, values, scale, softcap, sinks)
        count = self.step.rows.shape[1]
        decoded = _decode(self._decoding, query[0, :, :count], keys, values, scale, softcap, sinks)
        if count == query.shape[2]:
            return decoded
        rest = self._attend(query[:, :, count:], keys, values, scale, softcap, sinks)
        return torch.cat([decoded, rest], 1)

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        if softcap or sinks is not None:
            attend = partial(_attend_eagerly, scale=scale, softcap=softcap, sinks=sinks)
            if torch.is_grad_enabled():  # the attention weights are too large to keep
                attend = partial(checkpoint, attend, use_reentrant=False)
            return self._blocks.attend(query, keys, values, attend)
        if _takes_flex(query, keys):
            return flex.attend(query, keys, values, self._sparse, scale)
        return self._blocks.attend(query, keys, values, partial(_attend_block, scale=scale))

    @cached_property
    def _sparse(self) -> BlockMask:
        return flex.block_mask(self.tree, self.start, self.stop, self.device, self.reach)

    @cached_property
    def _blocks(self) -> "_Blocks":
        overhead = CPU_OVERHEAD if self.device.type == "cpu" else _GPU_OVERHEAD
        start = self.start + (self.step.rows.shape[1] if self.step else 0)
        return _Blocks(self.tree.blocks(start, self.stop, overhead, self.reach), self.device)

    @cached_property
    def _decoding(self) -> list[DecodeBlock]:
        return self.step.blocks(self.reach) if self.step else []


def _decode(
    blocks: list[DecodeBlock],
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    _, rows, dim = query.shape
    grouped = query.unflatten(0, (len(keys), -1)).transpose(1, 2)  # [key heads, rows, group, dim]
    sinks = None if sinks is None else sinks.view(len(keys), 1, -1, 1)
    outputs, parts = [], grouped.split_with_sizes([block.rows for block in blocks], 1)
    for block, part in zip(blocks, parts, strict=True):
        scores = block.scores(part.contiguous(), keys)
        weights = _weights(scores, block.mask, scale or dim**-0.5, softcap, sinks)
        outputs.append(block.mix(weights, values).transpose(0, 1))
    return torch.cat(outputs).view(1, rows, len(query), -1)


def _takes_flex(query: Tensor, keys: Tensor) -> bool:
    """Only in training. A sampler's new nodes are scattered, and leave no empty blocks to skip."""
    _, heads, rows, dim = query.shape
    if not (query.is_cuda and torch.is_grad_enabled() and rows >= flex.BLOCK):
        return False
    return flex.works(query.device, query.dtype, heads, len(keys), dim)


class _Blocks:
    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        self._rows = [len(block.mask) for block in blocks]
        self._keys = [
            b.keys if isinstance(b.keys, slice) else torch.from_numpy(b.keys).to(device)
            for b in blocks
        ]
        # A CPU's kernel spends a tenth of its time on a mask, and most of a long one is True.
        starts = [_unmasked(block) if device.type == "cpu" else 0 for block in blocks]
        self._visible = [
            torch.from_numpy(np.ascontiguousarray(block.mask[:, start:])).to(device)
            for block, start in zip(blocks, starts, strict=True)
        ]
        self._masks: dict[int, list[Tensor]] = {}  # by how many query heads share a key head

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, attend: Callable[..., Tensor]
    ) -> Tensor:
        masks = self._masks_for(query.shape[1] // len(keys), query.dtype)
        parts = query.split(self._rows, 2), self._gather(keys), self._gather(values), masks
        outputs = [attend(*block) for block in zip(*parts, strict=True)]
        return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, 1)

    def _masks_for(self, group: int, dtype: torch.dtype) -> list[Tensor]:
        if group not in self._masks:
            self._masks[group] = [
                torch.where(visible, 0.0, -torch.inf).to(dtype).repeat(group, 1)
                for visible in self._visible
            ]
        return self._masks[group]

    def _gather(self, states: Tensor) -> Iterable[Tensor]:
        if not all(isinstance(at, slice) for at in self._keys):
            states = states.contiguous()
        if states.requires_grad:
            picked: Iterable[Tensor] = _GatherKeys.apply(states, self._keys)
            return picked
        return (_pick(states, at) for at in self._keys)


def _unmasked(block: Block) -> int:
    """How many leading keys every row sees, if they are many."""
    rows, keys = block.mask.shape
    if keys - rows < _LONG_PREFIX:
        return 0
    count = int(np.append(block.mask[:, : keys - rows].all(0), False).argmin())
    return count if count >= _LONG_PREFIX else 0


def _attend_block(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Query heads that share a key head run as more rows of one: fewer, larger products.

    The mask covers the last keys. Every row sees those before them.
    """
    _, heads, rows, dim = query.shape
    key_heads = keys.shape[1]
    if query.is_cpu and query.dtype == torch.bfloat16:
        folded = query.reshape(key_heads, -1, dim) * (scale or dim**-0.5)
        output = attend_in_bf16(folded, keys[0], values[0], mask)
        return output.view(1, heads, rows, -1).transpose(1, 2)
    parts = _parts(key_heads, len(mask)) if query.is_cpu else 1
    if parts > 1:
        keys, values = keys.expand(parts, -1, -1, -1), values.expand(parts, -1, -1, -1)
        mask = mask.view(parts, 1, -1, mask.shape[1])
    folded = query.reshape(key_heads, parts, -1, dim).transpose(0, 1)
    if mask.shape[-1] < keys.shape[2] and dim == values.shape[-1]:
        output = attend_past_prefix(folded, keys, values, mask, scale)
    else:
        mask = _whole(mask, keys)
        output = functional.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return output.transpose(0, 1).reshape(1, heads, rows, -1).transpose(1, 2)


def _attend_eagerly(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    _, heads, rows, dim = query.shape
    scores = (query.reshape(keys.shape[1], -1, dim) @ keys[0].mT).float()
    sinks = None if sinks is None else sinks.repeat_interleave(rows).view(len(scores), -1, 1)
    weights = _weights(scores, _whole(mask, keys), scale or dim**-0.5, softcap, sinks)
    return (weights.to(values.dtype) @ values[0]).view(1, heads, rows, -1).transpose(1, 2)


def _weights(
    scores: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """SDPA has neither a soft cap on the scores, nor a sink: one more score, with no value."""
    if softcap:
        scores, scale = (scores * (scale / softcap)).tanh(), softcap
    scores = torch.add(mask, scores, alpha=scale)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


def _whole(mask: Tensor, keys: Tensor) -> Tensor:
    missing = keys.shape[2] - mask.shape[-1]
    return functional.pad(mask, (missing, 0)) if missing else mask


def _parts(key_heads: int, rows: int) -> int:
    """The backward pass gives each CPU thread whole heads. Split rows so that none is idle."""
    threads = torch.get_num_threads()
    parts = gcd(threads // gcd(threads, key_heads), rows)
    return max(n for n in range(1, max(1, min(parts, rows // _PART_ROWS)) + 1) if parts % n == 0)


class _GatherKeys(torch.autograd.Function):
    """Each block's keys. Autograd alone would make a gradient of the full size for each."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, places: list[slice | Tensor]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.places = states.shape, places
        return tuple(_pick(states, at) for at in places)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape)
        for at, gradient in zip(ctx.places, gradients, strict=True):
            if isinstance(at, slice):
                total[:, at] += gradient[0]
            else:
                total.index_add_(1, at, gradient[0])
        return total, None


def _pick(states: Tensor, at: slice | Tensor) -> Tensor:
    if isinstance(at, slice):
        return states[None, :, at]
    # Along any other axis than the first, a CPU gathers on one thread.
    heads, size, dim = states.shape
    starts = torch.arange(0, heads * size, size, device=at.device)
    picked = states.reshape(-1, dim).index_select(0, (starts[:, None] + at).flatten())
    return picked.view(1, heads, -1, dim)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    token_tree: NewNodes,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    # What else a layer makes for its attention, such as a bias, is for a flat sequence.
    for name, option in (options | {"a mask of its own": attention_mask}).items():
        if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
            raise NotImplementedError(f"its attention uses {name}")
    state = token_tree.state(AttentionState, sliding_window)
    return state.attend(module.layer_idx, query, key, value, scaling, softcap, s_aux), None


AttentionInterface.register(TREE_ATTENTION, _attend)
