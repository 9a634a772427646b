"""How many tokens fit in memory, estimated from a model's shape.

A sequence that does not fit is trained with gradient checkpointing.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

# On a CPU, larger batches are no faster per token, so there is no reason to take more.
_CPU_CACHE_BYTES = 2 << 30
_CPU_PASS_BYTES = 3 << 29
_CPU_HELD_BYTES = 5 << 29
_GPU_SHARE = 0.5
_ASSUMED_BYTES = 8 << 30


def cache_capacity(network: Any) -> int:
    """Nodes that the sampler may cache."""
    budget = _budget(network, min(_CPU_CACHE_BYTES, machine_bytes() // 4))
    return int(budget // node_bytes(network))


def node_bytes(network: Any) -> int:
    config = network.config.get_text_config()
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    per_layer = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
    per_node = (per_layer * config.num_hidden_layers + config.hidden_size) * network.dtype.itemsize
    return int(per_node)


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
    """A sequence is never split, so one with more tokens than this gets gradient checkpointing.

    `capacity` is a micro-batch's size where that has been found by running out of memory. The
    `supervised` threshold is lower, so that the logs' few long conversations do not set the peak.
    """
    on_cpu = machine_bytes() // 3
    if supervised:
        on_cpu = min(machine_bytes() // 4, max(_CPU_HELD_BYTES, 4 * weight_bytes(network)))
    fitting = capacity or _budget(network, on_cpu) // pass_bytes(network, dtype)
    return int(fitting * 3 // 2)


def weight_bytes(network: Any) -> int:
    return sum(weight.numel() * weight.element_size() for weight in network.parameters())


def pass_bytes(network: Any, dtype: torch.dtype | None = None) -> int:
    """What the backward pass keeps of one token, with activations in `dtype`."""
    config = network.config.get_text_config()
    inner = getattr(config, "intermediate_size", None)
    per_layer = 8 * config.hidden_size + 4 * (
        inner if isinstance(inner, int) else 4 * config.hidden_size
    )
    layers = per_layer * config.num_hidden_layers * (dtype or network.dtype).itemsize
    return int(layers + 4 * config.vocab_size)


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
