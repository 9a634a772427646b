"""The Llama family on a CPU: its layers from fused kernels, for training adapters.

`decode` uses the helpers that recognise the family and name the parts of a layer.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pentagym.models.local.adapters import is_plain_lora, mergeable
from pentagym.models.local.cpu.activations import Activations, Known
from pentagym.models.local.kernels import NATIVE_BF16, gated, postponed, project, rms_norm
from pentagym.models.local.tree.attention import AttentionState
from pentagym.models.local.tree.forward import Stack, transformers_stack
from pentagym.models.local.tree.layer_state import NewNodes
from pentagym.models.local.tree.support import is_on_tree, matches_transformers

_FAMILIES = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")
_verified: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_BF16_WIDTH = 256  # a narrower model spends more on converting than it saves


def training_stack(
    network: Any,
    dtype: torch.dtype = torch.float32,
    kept: Activations | None = None,
    wanted: list[int] | None = None,
) -> Stack:
    """The fused layers, if only plain adapters on every linear layer are trained.

    The final hidden states of other nodes than those `wanted` may be anything.
    """
    if not takes_fused(network):
        return transformers_stack(network)
    return partial(_forward, network.get_decoder(), kept, wanted, dtype)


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


def attend(attention: Any, nodes: NewNodes, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Qwen's layers each have a window or None. Mistral has one for all, and Llama none."""
    window = vars(attention).get("sliding_window", vars(attention.config).get("sliding_window"))
    state = nodes.state(AttentionState, window)
    return state.attend(attention.layer_idx, query, key, value, attention.scaling)


def rotation(rotary: Any, embedded: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, 1, dim] each. RoPE maps a head to `head * cos + head.roll(dim // 2) * sin`."""
    cos, sin = (part[0, :, None] for part in rotary(embedded, position_ids))
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)


def takes_fused(network: Any) -> bool:
    model = network.get_decoder()
    if not (is_on_tree(network) and is_llama(model)):
        return False
    if not all(map(_only_adapters_learn, model.layers)):
        return False
    if model not in _verified:
        _verified[model] = matches_transformers(
            network, partial(_forward, model, None, None, torch.float32)
        )
    return _verified[model]


def _only_adapters_learn(layer: Any) -> bool:
    linears = linears_of(layer)
    if not all(
        is_plain_lora(each) and not (each.disable_adapters or each.merged) for each in linears
    ):
        return False
    fixed = [each.weight for each in norms_of(layer)]
    fixed += [weight for each in linears for weight in each.base_layer.parameters()]
    return not any(weight.requires_grad for weight in fixed)


def _forward(
    model: Any,
    kept: Activations | None,
    wanted: list[int] | None,
    dtype: torch.dtype,
    ids: Tensor,
    positions: Tensor,
    nodes: NewNodes,
) -> Tensor:
    embedded = model.embed_tokens(ids)
    cos, sin = (part.to(dtype) for part in rotation(model.rotary_emb, embedded, positions))
    states, known = embedded[0], kept.find(nodes.tree, nodes.start) if kept else None
    *layers, last = model.layers
    for layer in layers:
        states = _feed_forward(
            layer, _attention(layer, states, cos, sin, nodes, known), states, known
        )
    attended = _attention(last, states, cos, sin, nodes, None)
    every = range(nodes.start, nodes.stop)
    rows = torch.tensor(
        [n - nodes.start for n in (every if wanted is None else wanted) if n in every],
        dtype=torch.long,
    )
    normed: Tensor = model.norm(_feed_forward(last, attended[rows], states[rows], None))
    return torch.zeros_like(states).index_put((rows,), normed)


def _attention(
    layer: Any, states: Tensor, cos: Tensor, sin: Tensor, nodes: NewNodes, known: Known | None
) -> Tensor:
    attention = layer.self_attn
    shape, dtype = (len(states), -1, attention.head_dim), cos.dtype
    normed = partial(rms_norm, norms_of(layer)[0], states, dtype)
    projected = project(normed(), *linears_of(layer)[:3], known=known, again=normed)
    *rotated, values = (part.view(shape) for part in projected)
    if head_norms := head_norms_of(layer):
        rotated = [norm(part).to(dtype) for norm, part in zip(head_norms, rotated, strict=True)]
    rotated = [torch.addcmul(part * cos, part.roll(shape[2] // 2, -1), sin) for part in rotated]
    heads = (part.transpose(0, 1)[None] for part in (*rotated, values))
    return attend(attention, nodes, *heads).view(len(states), -1)


def _feed_forward(layer: Any, attended: Tensor, states: Tensor, known: Known | None) -> Tensor:
    """The rest of a layer after attention. It works on each token alone."""
    out, gate, up, down = linears_of(layer)[3:]
    (states,) = project(attended, out, onto=states, known=known)
    now, dtype = known is None or len(known.missing) > 0, attended.dtype

    def mlp(states: Tensor) -> Tensor:
        normed = partial(rms_norm, norms_of(layer)[1], states, dtype)
        parts = project(normed(), gate, up, known=known, again=normed if now else None)
        inner = partial(gated, *parts)
        return project(inner(), down, onto=states, known=known, again=inner if now else None)[0]

    return postponed(mlp, states, known.read(down)) if known and not now else mlp(states)
