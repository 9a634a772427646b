"""Run a transformers model over a token tree, through its pluggable attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from pentagym.models.tree import Block, TokenTree

TREE_ATTENTION = "pentagym_tree"

Remember = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's new keys and values, [heads, nodes, dim]; returns those of all nodes so far."""

# What starting one more attention call costs, in row-key pairs.
_CPU_OVERHEAD = 8_000
_GPU_OVERHEAD = 4_000_000


def tree_forward(
    network: Any, tree: TokenTree, start: int, stop: int, remember: Remember
) -> Tensor:
    """Final hidden states, [stop - start, width], of those nodes. Earlier ones are remembered."""
    device = network.device
    blocks = tree.blocks(start, stop, _CPU_OVERHEAD if device.type == "cpu" else _GPU_OVERHEAD)
    output = network.base_model(
        input_ids=torch.tensor([tree.tokens[start:stop]], device=device),
        position_ids=torch.tensor([tree.depths[start:stop]], device=device),
        use_cache=False,
        token_tree=_Attention(blocks, remember, device, network.dtype),
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def head_logits(network: Any, hidden: Tensor) -> Tensor:
    """Logits in fp32 for chosen hidden states, scaled as the Cohere and Granite families do."""
    logits: Tensor = network.get_output_embeddings()(hidden).float()
    config = network.config
    scale = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    return logits if scale == 1 else logits * scale


class _Attention:
    """One forward pass's blocks as tensors, made once and used by every layer."""

    def __init__(
        self, blocks: list[Block], remember: Remember, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._remember = remember
        self._rows = [len(block.mask) for block in blocks]
        self._keys = [
            b.keys if isinstance(b.keys, slice) else torch.from_numpy(b.keys).to(device)
            for b in blocks
        ]
        self._masks = [
            torch.where(torch.from_numpy(b.mask).to(device), 0.0, -torch.inf).to(dtype)
            for b in blocks
        ]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        keys, values = self._remember(layer, key[0], value[0])
        outputs = [
            functional.scaled_dot_product_attention(
                rows, _pick(keys, at), _pick(values, at), mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)
            for rows, at, mask in zip(
                query.split(self._rows, 2), self._keys, self._masks, strict=True
            )
        ]
        return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, 1)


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
