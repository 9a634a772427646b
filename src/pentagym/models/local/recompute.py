"""Gradient checkpointing: keep only each layer's input, and compute the rest again going back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def recomputing(network: Any, needed: bool) -> Iterator[None]:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    modules = network.modules() if needed and torch.is_grad_enabled() else ()
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
