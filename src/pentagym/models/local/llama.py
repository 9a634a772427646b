"""The Llama family, whose layers have faster forms on a CPU: for decoding, and for training."""

from typing import Any

import torch
from torch import Tensor

from pentagym.models.local.merged import mergeable

_FAMILIES = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")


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
    read = attention.q_proj, attention.k_proj, attention.v_proj
    return *read, attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj


def norms_of(layer: Any) -> tuple[Any, Any]:
    return layer.input_layernorm, layer.post_attention_layernorm


def head_norms_of(layer: Any) -> tuple[Any, ...]:
    """Of queries and of keys, in a family that has them."""
    attention = layer.self_attn
    return (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()


def rotation(rotary: Any, embedded: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, 1, dim] each. A head turns to `head * cos + head.roll(dim // 2) * sin`."""
    cos, sin = (part[0, :, None] for part in rotary(embedded, position_ids))
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)
