"""Run a transformers model over a token tree, through its pluggable attention."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface

from pentagym.models.local.kernels import attend_in_bf16, linear
from pentagym.models.local.tree import flex
from pentagym.models.local.tree.token_tree import Block, TokenTree

TREE_ATTENTION = "pentagym_tree"

UpdateCache = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's new keys and values, [heads, nodes, dim]; returns those of all nodes so far."""

Stack = Callable[[Tensor, Tensor, Callable[..., Tensor]], Tensor]
"""A model's layers: from ids, their positions and the attention to use, to final hidden states."""

# What starting one more attention call costs, in row-key pairs.
_CPU_OVERHEAD = 8_000
_GPU_OVERHEAD = 4_000_000
_PART_ROWS = 384  # with fewer, the products are too small to run at full speed


def tree_forward(
    network: Any,
    tree: TokenTree,
    start: int,
    stop: int,
    update_cache: UpdateCache,
    stack: Stack | None = None,
) -> Tensor:
    """Final hidden states, [stop - start, width], of those nodes. Earlier ones are cached."""
    device = network.device
    return (stack or transformers_stack(network))(
        torch.tensor([tree.tokens[start:stop]], device=device),
        torch.tensor([tree.depths[start:stop]], device=device),
        _Attention(tree, start, stop, update_cache, device),
    )


def transformers_stack(network: Any) -> Stack:
    """The layers as transformers has them."""

    def forward(ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        output = network.base_model(
            input_ids=ids, position_ids=positions, use_cache=False, token_tree=attend
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    return forward


def head_logits(network: Any, hidden: Tensor) -> Tensor:
    """Logits in fp32 for chosen hidden states, scaled as the Cohere and Granite families do."""
    logits: Tensor = linear(network.get_output_embeddings(), hidden).float()
    config = network.config
    scale = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    return logits if scale == 1 else logits * scale


def attend_causally(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One block's attention, [1, heads, rows, dim], where the rows are the last of the keys."""
    rows, count = query.shape[2], keys.shape[2]
    block = Block(slice(0, count), np.tri(rows, count, count - rows, dtype=np.bool_))
    return _Blocks([block], query.device).attend(query, keys[0], values[0], None)


@dataclass
class _Attention:
    """One forward pass's attention. Its masks are made once, and used by every layer."""

    tree: TokenTree
    start: int
    stop: int
    update_cache: UpdateCache
    device: torch.device

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        keys, values = self.update_cache(layer, key[0], value[0])
        if _takes_flex(query, keys):
            return flex.attend(query, keys, values, self._sparse, scale)
        return self._blocks.attend(query, keys, values, scale)

    @cached_property
    def _sparse(self) -> BlockMask:
        return flex.block_mask(self.tree, self.start, self.stop, self.device)

    @cached_property
    def _blocks(self) -> "_Blocks":
        overhead = _CPU_OVERHEAD if self.device.type == "cpu" else _GPU_OVERHEAD
        return _Blocks(self.tree.blocks(self.start, self.stop, overhead), self.device)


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
        self._visible = [torch.from_numpy(block.mask).to(device) for block in blocks]
        self._masks: dict[int, list[Tensor]] = {}  # by how many query heads share a key head

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        masks = self._masks_for(query.shape[1] // len(keys), query.dtype)
        parts = query.split(self._rows, 2), self._gather(keys), self._gather(values), masks
        outputs = [_attend_block(*block, scale) for block in zip(*parts, strict=True)]
        return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, 1)

    def _masks_for(self, group: int, dtype: torch.dtype) -> list[Tensor]:
        if group not in self._masks:
            self._masks[group] = [
                torch.where(visible, 0.0, -torch.inf).to(dtype).repeat(group, 1)
                for visible in self._visible
            ]
        return self._masks[group]

    def _gather(self, states: Tensor) -> Iterable[Tensor]:
        if states.requires_grad:
            picked: Iterable[Tensor] = _GatherKeys.apply(states, self._keys)
            return picked
        return (_pick(states, at) for at in self._keys)


def _attend_block(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Query heads that share a key head run as more rows of one: fewer, larger products."""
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
    output = functional.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return output.transpose(0, 1).reshape(1, heads, rows, -1).transpose(1, 2)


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
    return (states[:, at] if isinstance(at, slice) else states.index_select(1, at))[None]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    token_tree: _Attention,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name in ("sliding_window", "softcap", "s_aux"):
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    return token_tree(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(TREE_ATTENTION, _attend)
