"""The layers of the Llama family from fused parts, for training adapters on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pentagym.models.local import llama
from pentagym.models.local.adapters import is_ordinary
from pentagym.models.local.attention import Stack, own_stack
from pentagym.models.local.fused import gated, normalise, project
from pentagym.models.local.support import computes_alike

_alike: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def training_stack(network: Any) -> Stack:
    """The model's own, unless it has a plain adapter on every linear layer and trains no more."""
    model = network.base_model
    if llama.is_llama(model) and all(map(_only_adapters_learn, model.layers)):
        stack = partial(_forward, model)
        if model not in _alike:
            _alike[model] = computes_alike(network, stack)
        if _alike[model]:
            return stack
    return own_stack(network)


def _only_adapters_learn(layer: Any) -> bool:
    linears = llama.linears_of(layer)
    if not all(
        is_ordinary(each) and not (each.disable_adapters or each.merged) for each in linears
    ):
        return False
    fixed = [each.weight for each in llama.norms_of(layer)]
    fixed += [weight for each in linears for weight in each.base_layer.parameters()]
    return not any(weight.requires_grad for weight in fixed)


def _forward(model: Any, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    embedded = model.embed_tokens(ids)
    cos, sin = llama.rotation(model.rotary_emb, embedded, positions)
    states = embedded[0]
    for layer in model.layers:
        states = _layer(layer, states, cos, sin, attend)
    normed: Tensor = model.norm(states)
    return normed


def _layer(
    layer: Any, states: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor]
) -> Tensor:
    *read, out, gate, up, down = llama.linears_of(layer)
    (first, second), attention = llama.norms_of(layer), layer.self_attn
    shape = len(states), -1, attention.head_dim
    *turned, values = (part.view(shape) for part in project(normalise(first, states), *read))
    if head_norms := llama.head_norms_of(layer):
        turned = [norm(part) for norm, part in zip(head_norms, turned, strict=True)]
    turned = [torch.addcmul(part * cos, part.roll(shape[2] // 2, -1), sin) for part in turned]
    heads = (part.transpose(0, 1)[None] for part in (*turned, values))
    attended = attend(attention.layer_idx, *heads, attention.scaling)
    (states,) = project(attended.view(len(states), -1), out, onto=states)
    (states,) = project(gated(*project(normalise(second, states), gate, up)), down, onto=states)
    return states
