"""The Llama family's backward pass on a CPU, from the activations that the sampler kept.

With every layer's inputs at hand, no forward pass comes first, and the whole tree goes through one
layer at a time. So a prefix needs no pass of its own, and memory holds one layer's gradients.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pentagym.models.local import kernels
from pentagym.models.local.cpu import llama
from pentagym.models.local.cpu.activations import Activations
from pentagym.models.local.tree.attention import CPU_OVERHEAD
from pentagym.models.local.tree.forward import Stack
from pentagym.models.local.tree.layer_state import NewNodes
from pentagym.models.local.tree.token_tree import Block

# The rows of a product: with fewer, reading its weights takes long, and more outgrow the cache.
_FEWEST_ROWS, _MOST_ROWS = 192, 1024
_TILE_ROWS = 64

_Map = Callable[..., Iterator[Any]]


def kept_stack(network: Any, kept: Activations, wanted: list[int]) -> Stack:
    """For a whole tree whose nodes are all `kept`. Only the last layer has a forward pass."""
    model = network.get_decoder()

    def forward(ids: Tensor, positions: Tensor, nodes: NewNodes) -> Tensor:
        embedded = model.embed_tokens(ids)
        cos, sin = llama.rotation(model.rotary_emb, embedded, positions)
        layers = model.layers[:-1]
        groups = (group for layer in layers for group in _groups(layer))
        adapters = chain.from_iterable(kernels.adapters_of(*group) for group in groups)
        residual_rows, projection_rows = kept.rows(nodes.tree)
        one = _Pass(layers, kept, residual_rows, projection_rows, nodes, cos, sin)
        states = _KeptLayers.apply(one, embedded[0], *adapters)
        return llama.last_layer(model, states, cos, sin, nodes, wanted)

    return forward


def _groups(layer: Any) -> tuple[tuple[Any, ...], ...]:
    """Its linear layers, with those that have the same input together."""
    linears = llama.linears_of(layer)
    return linears[:3], linears[3:4], linears[4:6], linears[6:]


@dataclass(frozen=True)
class _Pass:
    layers: Any
    kept: Activations
    residual_rows: Tensor
    projection_rows: Tensor
    nodes: NewNodes
    cos: Tensor
    sin: Tensor

    def outputs(self, layer: int) -> Tensor:
        return self.kept.residuals(layer)[1].index_select(0, self.residual_rows)


class _KeptLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one: _Pass, embedded: Tensor, *adapters: Tensor) -> Tensor:
        ctx.one = one
        ctx.save_for_backward(embedded, *adapters)
        return one.outputs(len(one.layers) - 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        one, (embedded, *adapters), ctx.one = ctx.one, ctx.saved_tensors, None
        gradient, each = gradient.clone(), len(adapters) // len(one.layers)
        found: list[Tensor] = []

        @cache
        def blocks(window: int | None) -> list[_Attention]:
            tree = one.nodes.tree
            return _attentions(tree.blocks(0, len(tree), CPU_OVERHEAD, window))

        with _workers(len(gradient)) as (run, chunks):
            for index in reversed(range(len(one.layers))):
                inputs = one.outputs(index - 1) if index else embedded
                layer = _Layer(one, index, adapters[index * each :][:each], inputs, gradient)
                window = llama.window_of(one.layers[index].self_attn)
                found[:0] = layer.backward(run, chunks, blocks(window))
        return None, gradient, *found


@contextmanager
def _workers(rows: int) -> Iterator[tuple[_Map, list[slice]]]:
    """A `map`, and chunks of rows for it.

    A thread for each chunk is faster than all threads in each operation, if there are enough rows.
    """
    threads = torch.get_num_threads()
    workers = threads if rows >= threads * _FEWEST_ROWS else 1
    size = ceil(rows / (workers * ceil(rows / (workers * _MOST_ROWS))))
    chunks = [slice(start, start + size) for start in range(0, rows, size)]
    if workers == 1:
        yield map, chunks
        return
    try:
        with ThreadPoolExecutor(workers, "pentagym-backward", _start_worker) as pool:
            yield pool.map, chunks
    finally:
        torch.set_num_threads(threads)  # a new thread starts with the number that was last set


def _start_worker() -> None:
    torch.get_num_threads()  # or the thread's first operation would set the number again
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


class _Layer:
    """Turns `gradient`, in place, from that of the layer's outputs into that of its inputs."""

    def __init__(
        self, one: _Pass, index: int, adapters: list[Tensor], inputs: Tensor, gradient: Tensor
    ) -> None:
        layer, weights = one.layers[index], iter(adapters)
        self._pass, self._inputs, self._gradient = one, inputs, gradient
        self._qkv, self._out, self._gate_up, self._down = (
            _Linears(group, next(weights), [next(weights) for _ in group])
            for group in _groups(layer)
        )
        self._norms, self._head_norms = llama.norms_of(layer), llama.head_norms_of(layer)
        self._middle = one.kept.residuals(index)[0]
        widths = [each.out_features for each in self._qkv.layers + self._gate_up.layers]
        self._kept = one.kept.projections(index, widths)
        self._scale, self._dim = layer.self_attn.scaling, layer.self_attn.head_dim
        # As attention takes them: [key heads, nodes, query heads for each, dim].
        shape = widths[1] // self._dim, len(inputs), widths[0] // widths[1], self._dim
        self._query, self._attended = inputs.new_empty(2, *shape)
        self._keys, self._values = inputs.new_empty(2, *shape[:2], 1, self._dim)
        self._grad_keys, self._grad_values = inputs.new_zeros(2, *self._keys.shape)

    def backward(self, run: _Map, chunks: list[slice], blocks: list["_Attention"]) -> list[Tensor]:
        """The adapters' gradients. Sums are taken in order, so they do not depend on timing."""
        mlp = _total(run(self._after_attention, chunks))
        tensors = self._query, self._keys[:, :, 0], self._values[:, :, 0], self._attended
        found = run(lambda block: block.backward(*tensors), blocks)
        for block, (keys, values) in zip(blocks, found, strict=True):
            self._grad_keys[:, :, 0].index_add_(1, block.keys, keys)
            self._grad_values[:, :, 0].index_add_(1, block.keys, values)
        return _total(run(self._before_attention, chunks)) + mlp

    def _after_attention(self, chunk: slice) -> list[Tensor]:
        """Goes back through the MLP, and sets out attention's inputs and its output's gradient."""
        gradient, norm = self._gradient[chunk], self._norms[1]
        middle = self._middle.index_select(0, self._pass.residual_rows[chunk])
        rows = self._pass.projection_rows[chunk]
        normed, scale = kernels.normalised(middle, norm.weight, norm.variance_epsilon)
        gate, up = self._gate_up.outputs(self._kept[3:], rows, lambda at: normed[at])
        opened = functional.silu(gate)
        grad_inner, down = self._down.backward(opened * up, gradient)
        torch.ops.aten.silu_backward(up.mul_(grad_inner), gate, grad_input=gate)
        grad_normed, gate_up = self._gate_up.backward(normed, gate, opened.mul_(grad_inner))
        gradient.add_(kernels.norm_gradient(grad_normed, middle, scale, norm.weight))
        self._set_heads(self._attended, chunk, self._out.input_gradient(gradient))
        *rotated, values = self._heads(chunk)
        cos, sin = self._pass.cos[chunk], self._pass.sin[chunk]
        if self._head_norms:
            rotated = [norm(part) for norm, part in zip(self._head_norms, rotated, strict=True)]
        query, keys = (llama.rotated(part, cos, sin) for part in rotated)
        self._set_heads(self._query, chunk, query.mul_(self._scale))
        self._set_heads(self._keys, chunk, keys)
        self._set_heads(self._values, chunk, values)
        return gate_up + down

    def _before_attention(self, chunk: slice) -> list[Tensor]:
        gradient, inputs, norm = self._gradient[chunk], self._inputs[chunk], self._norms[0]
        attended, query, keys, values = (
            heads[:, chunk].transpose(0, 1).flatten(1, 2)
            for heads in (self._attended, self._query, self._grad_keys, self._grad_values)
        )
        out = self._out.adapter_gradients(attended.flatten(1), gradient)
        cos, sin = self._pass.cos[chunk], -self._pass.sin[chunk]  # the opposite rotation
        rotated = [llama.rotated(query, cos, sin).mul_(self._scale), llama.rotated(keys, cos, sin)]
        if self._head_norms:
            rotated = list(map(_through_norm, self._head_norms, self._heads(chunk), rotated))
        normed, scale = kernels.normalised(inputs, norm.weight, norm.variance_epsilon)
        grad_normed, qkv = self._qkv.backward(normed, *(g.flatten(1) for g in (*rotated, values)))
        gradient.add_(kernels.norm_gradient(grad_normed, inputs, scale, norm.weight))
        return qkv + out

    def _heads(self, chunk: slice) -> list[Tensor]:
        """Queries, keys and values, [rows, heads, dim]."""
        normed = partial(kernels.rms_norm, self._norms[0], dtype=torch.float32)
        rows, inputs = self._pass.projection_rows[chunk], self._inputs[chunk]
        parts = self._qkv.outputs(self._kept[:3], rows, lambda at: normed(inputs[at]))
        return [part.view(len(part), -1, self._dim) for part in parts]

    def _set_heads(self, heads: Tensor, chunk: slice, rows: Tensor) -> None:
        heads[:, chunk] = rows.view(len(rows), len(heads), -1, self._dim).transpose(0, 1)


def _through_norm(norm: Any, states: Tensor, gradient: Tensor) -> Tensor:
    _, scale = kernels.normalised(states, norm.weight, norm.variance_epsilon)
    return kernels.norm_gradient(gradient, states, scale, norm.weight)


def _total(parts: Iterator[list[Tensor]]) -> list[Tensor]:
    total = next(parts)
    for part in parts:
        torch._foreach_add_(total, part)
    return total


class _Linears:
    """Linear layers with the same input, with their adapters merged into a copy."""

    def __init__(self, layers: tuple[Any, ...], down: Tensor, ups: list[Tensor]) -> None:
        self.layers, self._down, self._ups = layers, down, ups
        downs = down.split([up.shape[1] for up in ups])
        self._weights = list(map(torch.addmm, (layer.weight for layer in layers), ups, downs))

    def outputs(
        self, kept: tuple[Tensor, ...], rows: Tensor, inputs: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Read from those `rows` of `kept`. Where it had no room, they come from their `inputs`."""
        (missing,) = torch.where(rows >= len(kept[0]))
        found = [each.index_select(0, rows.clamp(max=len(each) - 1)) for each in kept]
        if len(missing):
            given = inputs(missing)
            for output, weight, layer in zip(found, self._weights, self.layers, strict=True):
                output[missing] = functional.linear(given, weight, layer.bias)
        return found

    def backward(self, inputs: Tensor, *gradients: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.input_gradient(*gradients), self.adapter_gradients(inputs, *gradients)

    def input_gradient(self, *gradients: Tensor) -> Tensor:
        total = None
        for gradient, weight in zip(gradients, self._weights, strict=True):
            total = kernels.add_linear(total, gradient, weight.T)
        assert total is not None
        return total

    def adapter_gradients(self, inputs: Tensor, *gradients: Tensor) -> list[Tensor]:
        lows = kernels.narrow(inputs, self._down.T).split([up.shape[1] for up in self._ups], 1)
        grad_low, grad_ups = kernels.up_gradients(gradients, lows, self._ups)
        return [kernels.narrow(grad_low.T, inputs), *grad_ups]


@dataclass(frozen=True)
class _Attention:
    """A block of nodes, in tiles that each read the keys only up to their own."""

    keys: Tensor
    tiles: list[tuple[slice, int, Tensor]]
    """Its nodes, how many of the keys they read, and the mask of the last of those."""

    def backward(
        self, query: Tensor, keys: Tensor, values: Tensor, attended: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of its keys and values.

        `attended` comes with the output's gradient, and is left with the output. The scaled `query`
        is left with its gradient. The weights are computed once, for both directions.
        """
        keys, values = keys.index_select(1, self.keys), values.index_select(1, self.keys)
        grad_keys, grad_values = torch.zeros_like(keys), torch.zeros_like(values)
        for nodes, count, mask in self.tiles:
            asked, output = query[:, nodes].flatten(1, 2), attended[:, nodes].flatten(1, 2)
            seen, read = keys[:, :count], values[:, :count]
            scores = torch.bmm(asked, seen.mT)
            scores.unflatten(1, (len(mask), -1))[..., count - mask.shape[2] :].add_(mask)
            weights = scores.softmax(-1)
            grad_values[:, :count].add_(torch.bmm(weights.mT, output))
            torch.bmm(output, read.mT, out=scores)
            output.copy_(torch.bmm(weights, read))
            scores = torch._softmax_backward_data(scores, weights, -1, weights.dtype)  # noqa: SLF001
            grad_keys[:, :count].add_(torch.bmm(scores.mT, asked))
            asked.copy_(torch.bmm(scores, seen))
        return grad_keys, grad_values


def _attentions(blocks: list[Block]) -> list[_Attention]:
    found, start = [], 0
    for block in blocks:
        tiles = []
        for mask in np.array_split(block.mask, ceil(len(block.mask) / _TILE_ROWS)):
            count, shared = int(np.flatnonzero(mask.any(0))[-1]) + 1, int(mask.all(0).argmin())
            added = torch.where(torch.from_numpy(mask[:, None, shared:count]), 0.0, -torch.inf)
            tiles.append((slice(start, start + len(mask)), count, added))
            start += len(mask)
        found.append(_Attention(torch.from_numpy(np.r_[block.keys]), tiles))
    return found
