"""The layers of the Llama family in few operations, for decoding on a CPU.

A decoding step has so few tokens that starting an operation costs about as much as doing it. The
states are [width, tokens] throughout, which is the way round that `MergedLinear` is fastest.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pentagym.models.local.merged import MergedLinear, mergeable

_FAMILIES = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")


def is_llama_stack(model: Any) -> bool:
    """By exact class: other families look the same, and scale or normalise in other places."""
    kind = type(model)
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return False
    linears = [m for name, m in model.layers.named_modules() if name.endswith("_proj")]
    norms = [m for name, m in model.layers.named_modules() if name.endswith("layernorm")]
    plain = all(map(mergeable, linears)) and all(hasattr(m, "variance_epsilon") for m in norms)
    return plain and model.config.hidden_act == "silu" and model.dtype == torch.float32


class LlamaStack(nn.Module):
    """Stands in for the model's `base_model`, as `tree_forward` calls it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._embed, self._rotary, self._norm = model.embed_tokens, model.rotary_emb, model.norm
        self._layers = nn.ModuleList(map(_Layer, model.layers))

    def get_input_embeddings(self) -> Any:
        """transformers asks for these before it gives the head."""
        return self._embed

    def forward(
        self, input_ids: Tensor, position_ids: Tensor, token_tree: Callable[..., Tensor], **_: Any
    ) -> SimpleNamespace:
        embedded = self._embed(input_ids)
        cos, sin = (part[0, :, None] for part in self._rotary(embedded, position_ids))
        first, second = sin.chunk(2, -1)
        sin = torch.cat([-first, second], -1)  # so that a roll does for the rotation
        states = embedded[0].T.contiguous()
        for layer in self._layers:
            layer.forward(states, cos, sin, token_tree)
        return SimpleNamespace(last_hidden_state=self._norm(states.T.contiguous())[None])


class _Layer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._qkv = MergedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = MergedLinear(attention.o_proj)
        self._gate_up = MergedLinear(mlp.gate_proj, mlp.up_proj)
        self._down = MergedLinear(mlp.down_proj)
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = [m for name, m in attention.named_children() if name.endswith("_norm")]
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._dim = attention.head_dim
        self._heads = [attention.config.num_attention_heads, attention.config.num_key_value_heads]

    def forward(
        self, states: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor]
    ) -> None:
        """Adds to `states` in place."""
        heads = self._qkv.columns(_normed(self._norms[0], states)).T.contiguous()
        attended = attend(self._index, *self._placed(heads, cos, sin), self._scale)
        self._out.columns(attended.view(len(heads), -1).T, onto=states)
        gate, up = self._gate_up.columns(_normed(self._norms[1], states)).chunk(2)
        self._down.columns(functional.silu(gate, inplace=True).mul_(up), onto=states)

    def _placed(self, heads: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, [1, heads, tokens, dim], the first two with their positions."""
        heads = heads.view(1, len(heads), -1, self._dim)
        turned = heads[:, :, : sum(self._heads)]
        if self._head_norms:
            for norm, part in zip(self._head_norms, turned.split(self._heads, 2), strict=True):
                part.copy_(norm(part))
        rolled = turned.roll(self._dim // 2, -1)
        turned.mul_(cos).addcmul_(rolled, sin)
        return heads.transpose(1, 2).split_with_sizes([*self._heads, self._heads[1]], 1)


def _normed(norm: Any, states: Tensor) -> Tensor:
    scale = (states * states).mean(0).add_(norm.variance_epsilon).rsqrt_()
    return (states * scale).mul_(norm.weight[:, None])
