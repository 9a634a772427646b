"""Faster sampling on a CPU: packed weights, and a Llama stack of few operations.

A decoding step has so few tokens that reading the weights costs as much as multiplying by them,
and starting an operation about as much as doing it.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional

from pentagym.models.local.adapters import mergeable
from pentagym.models.local.cpu import llama
from pentagym.models.local.cpu.activations import Activations, Keep
from pentagym.models.local.kernels import packed, product
from pentagym.models.local.tree.forward import Stack, transformers_stack
from pentagym.models.local.tree.layer_state import NewNodes
from pentagym.models.local.tree.support import matches_transformers

_Added = tuple[Tensor, list[Tensor], Tensor | None]
"""The adapters' first halves, joined; their second halves; and the bias."""


class CpuDecoder:
    """The same modules over the same tensors, but with faster linear layers.

    Other devices decode with the network itself.
    """

    def __init__(self, network: Any, *, pack: bool = False) -> None:
        self.network = _with_own_layers(network) if network.device.type == "cpu" else network
        self.stack: Stack = transformers_stack(self.network)
        modules = [*self.network.modules()]
        if llama.is_llama(network.get_decoder()):
            stack = DecodingStack(network.get_decoder())
            if matches_transformers(network, stack):
                self.stack = stack
                modules += stack.modules()
        self._linears = [module for module in modules if isinstance(module, _Linear)]
        for module in self._linears:  # only now, so that a model that never samples packs nothing
            module.to_pack = pack
        self.release()

    def release(self) -> None:
        """Forget the adapters' weights. The newest are read when next used."""
        for module in self._linears:
            module.release()


def _with_own_layers(network: Any) -> Any:
    replaced: dict[int, Any] = {id(t): t for t in chain(network.parameters(), network.buffers())}
    # Any other kind of adapter is shared as it is, along with the layers inside it.
    replaced |= {id(m): m for m in network.modules() if isinstance(m, BaseTunerLayer)}
    replaced |= {id(m): _Linear(m) for m in network.modules() if mergeable(m)}
    return copy.deepcopy(network, replaced)


class _Linear(nn.Module):
    """One or more linear layers with the same input. Their outputs are concatenated.

    Frozen weights are packed once. So adapters are not merged into them, but added to the outputs.
    """

    def __init__(self, *sources: Any) -> None:
        super().__init__()
        self.sources, self.to_pack = sources, False
        self._packed: Callable[[Tensor], Tensor] | None = None
        self._added: _Added | None = None

    @property
    def weight(self) -> Tensor:
        """Some architectures read their layers' weights, if only for the dtype."""
        weight: Tensor = self.sources[0].weight
        return weight

    @property
    def bias(self) -> Tensor | None:
        if all(layer.bias is None for layer in self.sources):
            return None
        pairs = ((layer.bias, layer.weight) for layer in self.sources)
        return torch.cat([w.new_zeros(len(w)) if bias is None else bias for bias, w in pairs])

    def release(self) -> None:
        self._added = None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.of_rows(inputs.reshape(-1, inputs.shape[-1]))
        return outputs.view(*inputs.shape[:-1], -1)

    def of_rows(self, rows: Tensor) -> Tensor:
        down, ups, bias = self._added or self._prepare()
        if self._packed:
            outputs = self._packed(rows)
        else:
            each = [product(layer.weight, rows.T).T for layer in self.sources]
            outputs = torch.cat(each, 1) if len(each) > 1 else each[0].contiguous()
        if down.shape[1]:
            lows = (rows @ down).split_with_sizes([len(up) for up in ups], 1)
            parts = outputs.split_with_sizes([up.shape[1] for up in ups], 1)
            for part, low, up in zip(parts, lows, ups, strict=True):
                part.addmm_(low, up)
        return outputs if bias is None else outputs.add_(bias)

    @torch.no_grad()
    def _prepare(self) -> _Added:
        weights = [layer.weight for layer in self.sources]
        if self.to_pack and not any(weight.requires_grad for weight in weights):
            self._packed, self.to_pack = packed(torch.cat(weights)), False
        downs, ups = zip(*map(_adapter, self.sources), strict=True)
        self._added = torch.cat(downs).T.contiguous(), [up.T.contiguous() for up in ups], self.bias
        return self._added


def _adapter(layer: Any) -> tuple[Tensor, Tensor]:
    """A layer with no adapter has one of rank 0."""
    if not isinstance(layer, lora.Linear):
        return layer.weight[:0], layer.weight[:, :0]
    (name,) = layer.active_adapters
    return layer.lora_A[name].weight * layer.scaling[name], layer.lora_B[name].weight


class DecodingStack(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._embed, self._rotary, self._norm = model.embed_tokens, model.rotary_emb, model.norm
        self._layers = nn.ModuleList(map(_Layer, model.layers))

    def forward(
        self, ids: Tensor, positions: Tensor, nodes: NewNodes, kept: Activations | None = None
    ) -> Tensor:
        """The last layer's outputs are never `kept`.

        So the trainer still computes one layer itself, and its logprobs are a check on these.
        """
        embedded = self._embed(ids)
        cos, sin = (part[:, 0] for part in llama.rotation(self._rotary, embedded, positions))
        states, (*layers, last) = embedded[0], self._layers
        with kept.keeping(nodes.start, nodes.stop) if kept else nullcontext() as keep:
            for layer in layers:
                states = layer.forward(states, cos, sin, nodes, keep)
        normed: Tensor = self._norm(last.forward(states, cos, sin, nodes, None))
        return normed


class _Layer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        *qkv, out, gate, up, down = llama.linears_of(layer)
        self._linears: Any = nn.ModuleList(
            [_Linear(*qkv), _Linear(out), _Linear(gate, up), _Linear(down)]
        )
        self._norms = [_RmsNorm(norm) for norm in llama.norms_of(layer)]
        self._head_norms = llama.head_norms_of(layer)
        attention = layer.self_attn
        self._attend = partial(llama.attend, attention)
        self._index, self._dim = attention.layer_idx, attention.head_dim
        self._heads = [attention.config.num_attention_heads, attention.config.num_key_value_heads]

    def forward(
        self, states: Tensor, cos: Tensor, sin: Tensor, nodes: NewNodes, keep: Keep | None
    ) -> Tensor:
        qkv, out, gate_up, down = (linear.of_rows for linear in self._linears)
        heads = qkv(self._norms[0](states))
        attended = self._attend(nodes, *self._split_heads(heads, cos, sin))
        middle = out(attended.view(len(heads), -1)).add_(states)
        inner = gate_up(self._norms[1](middle))
        gate, up = inner.chunk(2, 1)
        result: Tensor = down(functional.silu(gate).mul_(up)).add_(middle)
        if keep:
            keep(self._index, [middle, result], [heads, inner])
        return result

    def _split_heads(self, heads: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, [1, heads, tokens, dim], with RoPE applied to the first two."""
        by_head = heads.view(1, len(heads), -1, self._dim).transpose(1, 2)
        rotated, values = by_head.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            pairs = zip(self._head_norms, rotated.split(self._heads, 1), strict=True)
            rotated = torch.cat([norm(part) for norm, part in pairs], 1)
        rotated = llama.rotated(rotated, cos, sin)
        return *rotated.split_with_sizes(self._heads, 1), values


class _RmsNorm:
    """In half as many operations as torch's own."""

    def __init__(self, norm: Any) -> None:
        self._weight, self._root = norm.weight, len(norm.weight) ** 0.5
        self._least = torch.tensor(self._root * norm.variance_epsilon**0.5)
        self._zero = torch.zeros(())

    def __call__(self, states: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(states, dim=1, keepdim=True).hypot_(self._least)
        return torch.addcdiv(self._zero, states, lengths, value=self._root).mul_(self._weight)
