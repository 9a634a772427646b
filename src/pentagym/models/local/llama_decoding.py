"""The layers of the Llama family in few operations, for decoding on a CPU.

A decoding step has so few tokens that starting an operation costs about as much as doing it. The
states are [width, tokens] throughout, which is the way round that `MergedLinear` is fastest.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pentagym.models.local import llama
from pentagym.models.local.merged import MergedLinear


class DecodingStack(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._embed, self._rotary, self._norm = model.embed_tokens, model.rotary_emb, model.norm
        self._layers = nn.ModuleList(map(_Layer, model.layers))

    def forward(self, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        embedded = self._embed(ids)
        cos, sin = llama.rotation(self._rotary, embedded, positions)
        states = embedded[0].T.contiguous()
        for layer in self._layers:
            layer.forward(states, cos, sin, attend)
        normed: Tensor = self._norm(states.T.contiguous())
        return normed


class _Layer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        *read, out, gate, up, down = llama.linears_of(layer)
        self._qkv, self._out = MergedLinear(*read), MergedLinear(out)
        self._gate_up, self._down = MergedLinear(gate, up), MergedLinear(down)
        self._norms, self._head_norms = llama.norms_of(layer), llama.head_norms_of(layer)
        attention = layer.self_attn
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
