"""The Llama family on a CPU: its layers from fused kernels, for training adapters.

`decode` and `backward` use the helpers that recognise the family and name the parts of a layer.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pentagym.models.local.adapters import is_plain_lora, mergeable
from pentagym.models.local.kernels import NATIVE_BF16, gated, project, rms_norm
from pentagym.models.local.tree.attention import AttentionState
from pentagym.models.local.tree.forward import Stack, transformers_stack
from pentagym.models.local.tree.layer_state import NewNodes
from pentagym.models.local.tree.support import is_on_tree, matches_transformers

_FAMILIES = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")
_verified: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_BF16_WIDTH = 256  # a narrower model spends more on converting than it saves


def training_stack(
    network: Any, dtype: torch.dtype = torch.float32, wanted: list[int] | None = None
) -> Stack:
    """The fused layers, if only plain adapters on every linear layer are trained.

    The final hidden states of other nodes than those `wanted` may be anything.
    """
    if not takes_fused(network):
        return transformers_stack(network)
    return partial(_forward, network.get_decoder(), wanted, dtype)


def mixed_precision(network: Any) -> torch.dtype:
    """The dtype of activations where logprobs need not match a sampler's."""
    if (
        NATIVE_BF16
        and takes_fused(network)
        and network.get_decoder().config.hidden_size >= _BF16_WIDTH
    ):
        return torch.bfloat16
    dtype: torch.dtype = network.dtype
    return dtype


def is_llama(model: Any) -> bool:
    """By exact class: other families look the same, and scale or normalise in other places.

    That also rules out a model that FSDP has sharded, as torch gives it a class of its own.
    """
    kind = type(model)
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return False
    if (model.config.hidden_act, model.dtype, model.device.type) != ("silu", torch.float32, "cpu"):
        return False
    return all(
        all(map(mergeable, linears_of(layer)))
        and all(hasattr(norm, "variance_epsilon") for norm in norms_of(layer))
        for layer in model.layers
    )


def linears_of(layer: Any) -> tuple[Any, ...]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = attention.q_proj, attention.k_proj, attention.v_proj
    return *qkv, attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj


def norms_of(layer: Any) -> tuple[Any, Any]:
    return layer.input_layernorm, layer.post_attention_layernorm


def head_norms_of(layer: Any) -> tuple[Any, ...]:
    """The norms of queries and keys, in a family that has them."""
    attention = layer.self_attn
    return (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()


def window_of(attention: Any) -> int | None:
    """Qwen's layers each have a window or None. Mistral has one for all, and Llama none."""
    shared = vars(attention.config).get("sliding_window")
    window: int | None = vars(attention).get("sliding_window", shared)
    return window


def attend(attention: Any, nodes: NewNodes, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    state = nodes.state(AttentionState, window_of(attention))
    return state.attend(attention.layer_idx, query, key, value, attention.scaling)


def rotation(rotary: Any, embedded: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The `cos` and `sin` of `rotated`, each [tokens, 1, dim]."""
    cos, sin = (part[0, :, None] for part in rotary(embedded, position_ids))
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. With `-sin`, it takes the output's gradient to the input's."""
    return heads.roll(heads.shape[-1] // 2, -1).mul_(sin).addcmul_(heads, cos)


def takes_fused(network: Any) -> bool:
    model = network.get_decoder()
    if not (is_on_tree(network) and is_llama(model)):
        return False
    if not all(map(_only_adapters_learn, model.layers)):
        return False
    if model not in _verified:
        _verified[model] = matches_transformers(
            network, partial(_forward, model, None, torch.float32)
        )
    return _verified[model]


def _only_adapters_learn(layer: Any) -> bool:
    linears = linears_of(layer)
    if not all(
        is_plain_lora(each) and not (each.disable_adapters or each.merged) for each in linears
    ):
        return False
    fixed = [each.weight for each in (*norms_of(layer), *head_norms_of(layer))]
    fixed += [weight for each in linears for weight in each.base_layer.parameters()]
    return not any(weight.requires_grad for weight in fixed)


def _forward(
    model: Any,
    wanted: list[int] | None,
    dtype: torch.dtype,
    ids: Tensor,
    positions: Tensor,
    nodes: NewNodes,
) -> Tensor:
    embedded = model.embed_tokens(ids)
    cos, sin = (part.to(dtype) for part in rotation(model.rotary_emb, embedded, positions))
    states = embedded[0]
    for layer in model.layers[:-1]:
        states = _feed_forward(layer, _attention(layer, states, cos, sin, nodes), states)
    return last_layer(model, states, cos, sin, nodes, wanted)


def last_layer(
    model: Any, states: Tensor, cos: Tensor, sin: Tensor, nodes: NewNodes, wanted: list[int] | None
) -> Tensor:
    """From its inputs to the final hidden states, which are right only for the nodes `wanted`."""
    last = model.layers[-1]
    attended = _attention(last, states, cos, sin, nodes)
    every = range(nodes.start, nodes.stop)
    rows = torch.tensor(
        [n - nodes.start for n in (every if wanted is None else wanted) if n in every],
        dtype=torch.long,
    )
    normed: Tensor = model.norm(_feed_forward(last, attended[rows], states[rows]))
    return torch.zeros_like(states).index_put((rows,), normed)


def _attention(layer: Any, states: Tensor, cos: Tensor, sin: Tensor, nodes: NewNodes) -> Tensor:
    attention = layer.self_attn
    shape, dtype = (len(states), -1, attention.head_dim), cos.dtype
    normed = partial(rms_norm, norms_of(layer)[0], states, dtype)
    projected = project(normed(), *linears_of(layer)[:3], again=normed)
    *parts, values = (part.view(shape) for part in projected)
    if head_norms := head_norms_of(layer):
        parts = [norm(part).to(dtype) for norm, part in zip(head_norms, parts, strict=True)]
    parts = [rotated(part, cos, sin) for part in parts]
    heads = (part.transpose(0, 1)[None] for part in (*parts, values))
    return attend(attention, nodes, *heads).view(len(states), -1)


def _feed_forward(layer: Any, attended: Tensor, states: Tensor) -> Tensor:
    """The rest of a layer after attention. It works on each token alone."""
    out, gate, up, down = linears_of(layer)[3:]
    (states,) = project(attended, out, onto=states)
    normed = partial(rms_norm, norms_of(layer)[1], states, attended.dtype)
    inner = partial(gated, *project(normed(), gate, up, again=normed))
    return project(inner(), down, onto=states, again=inner)[0]
