"""How many tokens fit in memory, estimated from a model's shape."""

from typing import Any

import torch

# On a CPU, larger batches are no faster per token, so there is no reason to take more.
_CPU_CACHE_BYTES = 2 << 30
_CPU_PASS_BYTES = 1 << 30
_GPU_SHARE = 0.5


def cache_capacity(network: Any) -> int:
    """Nodes that the sampler may cache."""
    config = network.config.get_text_config()
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    per_layer = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
    per_node = (per_layer * config.num_hidden_layers + config.hidden_size) * network.dtype.itemsize
    return int(_budget(network, _CPU_CACHE_BYTES) // per_node)


def pass_capacity(network: Any) -> int:
    """Tokens whose activations a training micro-batch may hold."""
    config = network.config.get_text_config()
    inner = getattr(config, "intermediate_size", None)
    per_layer = 8 * config.hidden_size + 4 * (
        inner if isinstance(inner, int) else 4 * config.hidden_size
    )
    per_token = (
        per_layer * config.num_hidden_layers * network.dtype.itemsize + 4 * config.vocab_size
    )
    return max(1, int(_budget(network, _CPU_PASS_BYTES) // per_token))


def _budget(network: Any, on_cpu: int) -> float:
    if network.device.type != "cuda":
        return on_cpu
    free, _ = torch.cuda.mem_get_info()
    return _GPU_SHARE * (free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
