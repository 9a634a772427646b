"""How many tokens fit in memory, estimated from a model's shape.

A sequence that does not fit is trained in parts, or else with gradient checkpointing.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from pentagym.models.local.cpu import llama
from pentagym.models.local.cpu.activations import Room
from pentagym.models.local.tree.scans import convolutions
from pentagym.models.local.tree.support import is_on_tree, probed_cache

# On a CPU, larger batches are no faster per token, so there is no reason to take more.
_CPU_CACHE_BYTES = 2 << 30
_CPU_PASS_BYTES = 1 << 30
_CPU_KEPT_BYTES = 5 << 30
_CPU_HELD_BYTES = 5 << 29
_GPU_SHARE = 0.5
_ASSUMED_BYTES = 8 << 30
_LOGIT_COPIES = 8  # that `generate` and the draw make of a row

_cache_bytes: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()


def cache_capacity(network: Any) -> int:
    """Nodes that the sampler may cache."""
    return int(_cache_budget(network) / (2 if state_capacity(network) else 1) / node_bytes(network))


def state_capacity(network: Any) -> int:
    """Nodes whose recurrent states the sampler may keep; 0 if the network has none."""
    size = _measured(network)[1] if is_on_tree(network) else 0
    return size and max(2, int(_cache_budget(network) / 2 / size))


def node_bytes(network: Any) -> int:
    if is_on_tree(network):
        return _measured(network)[0]
    config = network.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    per_layer = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
    per_node = (per_layer * config.num_hidden_layers + config.hidden_size) * network.dtype.itemsize
    return int(per_node)


def padded_capacity(network: Any, length: int) -> int:
    """Sequences of this length that `generate` may take at once.

    Each has its KV cache, its logits, and one layer's activations and attention scores.
    """
    config = network.config.get_text_config()
    eager = config._attn_implementation == "eager"  # noqa: SLF001
    scores = 4 * length * (2 * getattr(config, "num_attention_heads", 0) if eager else 1)
    token = node_bytes(network) + _layer_width(network) * network.dtype.itemsize + scores
    sequence = length * token + _LOGIT_COPIES * 4 * config.vocab_size
    return max(1, int(_cache_budget(network) // sequence))


def _cache_budget(network: Any) -> float:
    return _budget(network, min(_CPU_CACHE_BYTES, machine_bytes() // 4))


def _measured(network: Any) -> tuple[int, int]:
    if network not in _cache_bytes:
        cache = probed_cache(network)
        _cache_bytes[network] = cache.node_bytes, cache.state_bytes
    return _cache_bytes[network]


def has_room_to_pack(network: Any) -> bool:
    """Whether a CPU may hold a second copy of the weights, of half their size."""
    return 3 * weight_bytes(network) <= machine_bytes()


def kept_room(network: Any) -> Room | None:
    """For the activations that the sampler keeps for the training pass; None if it cannot."""
    if not llama.takes_fused(network) or not (layers := network.get_decoder().layers[:-1]):
        return None
    *qkv, out, gate, up, down = (each.out_features for each in llama.linears_of(layers[0]))
    room = Room(kept_budget() // 4 // len(layers), out + down, sum(qkv) + gate + up)
    return room if room.nodes else None


def kept_budget() -> int:
    return min(_CPU_KEPT_BYTES, machine_bytes() // 5)


def kept_bytes(network: Any) -> int:
    """Of all of a node's activations."""
    if not (room := kept_room(network)):
        return 0
    return 4 * (room.residuals + room.projections) * (len(network.get_decoder().layers) - 1)


def pass_capacity(network: Any, dtype: torch.dtype | None = None) -> int:
    """Tokens whose activations a training micro-batch may hold."""
    return max(1, int(_budget(network, _CPU_PASS_BYTES) // pass_bytes(network, dtype)))


def checkpointing_threshold(
    network: Any,
    capacity: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    supervised: bool = False,
) -> int:
    """The most tokens of a sequence whose activations are held. Earlier ones are computed twice.

    `capacity` is a micro-batch's size where that has been found by running out of memory. The
    `supervised` threshold is lower, so that the logs' few long conversations do not set the peak.
    """
    on_cpu = max(machine_bytes() - _resident_bytes(network, supervised), machine_bytes() // 8) // 3
    if supervised:
        on_cpu = min(on_cpu, machine_bytes() // 4, max(_CPU_HELD_BYTES, 4 * weight_bytes(network)))
    fitting = capacity or _budget(network, on_cpu) // pass_bytes(network, dtype)
    return int(fitting * 3 // 2)


def _resident_bytes(network: Any, supervised: bool) -> int:
    """Held during a pass: weights, gradients, AdamW's moments and a sampler's copies."""
    trained = sum(w.numel() * w.element_size() for w in network.parameters() if w.requires_grad)
    held = weight_bytes(network) + 3 * trained
    if supervised:
        return held
    packed = (weight_bytes(network) - trained) // 2 if has_room_to_pack(network) else 0
    return held + packed + (kept_budget() if kept_room(network) else 0)


def weight_bytes(network: Any) -> int:
    return sum(weight.numel() * weight.element_size() for weight in network.parameters())


def pass_bytes(network: Any, dtype: torch.dtype | None = None) -> int:
    """What the backward pass keeps of one token, with activations in `dtype`."""
    config = network.config.get_text_config()
    values = _layer_width(network) * config.num_hidden_layers
    if llama.takes_fused(network):  # which computes the norms' and the gate's outputs again
        values = sum(map(_fused_width, network.get_decoder().layers))
    return int(values * (dtype or network.dtype).itemsize + 4 * config.vocab_size)


def _fused_width(layer: Any) -> int:
    """Heads may be wider than the model, as in Qwen3, whose heads' norms keep their inputs too."""
    query, key, _, out, gate, _, _ = (each.out_features for each in llama.linears_of(layer))
    return int(2 * out + 2 * gate + (4 if llama.head_norms_of(layer) else 3) * (query + key))


def _layer_width(network: Any) -> int:
    """The activations of one token in an average layer."""
    config = network.config.get_text_config()
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    channels = sum(each.in_channels for own in convolutions(network).values() for each in own)
    others = (6 * channels + _experts_width(network)) // config.num_hidden_layers
    return int(8 * config.hidden_size + 4 * inner + others)


def _experts_width(network: Any) -> int:
    """The inputs and outputs of the routed experts that one token goes through, in all layers."""
    config = network.config.get_text_config()
    names = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
    chosen = next((n for name in names if isinstance(n := getattr(config, name, None), int)), 1)
    weights = (w for name, w in network.named_parameters() if ".experts." in name and w.ndim == 3)
    return chosen * sum(weight.shape[1] + weight.shape[2] for weight in weights)


def machine_bytes() -> int:
    """The machine's memory, or its container's limit where that is lower."""
    if not hasattr(os, "sysconf"):
        return _ASSUMED_BYTES
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _budget(network: Any, on_cpu: int) -> float:
    if network.device.type != "cuda":
        return on_cpu
    free, _ = torch.cuda.mem_get_info()
    return _GPU_SHARE * (free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())


@contextmanager
def gradient_checkpointing(network: Any, needed: bool) -> Iterator[None]:
    """Keep only each layer's input, and compute the rest again in the backward pass.

    transformers' own switch works only in training mode, which would also turn dropout on.
    """
    modules = network.modules() if needed and torch.is_grad_enabled() else ()
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
