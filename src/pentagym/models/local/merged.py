"""A twin of the network that decodes faster on a CPU."""

import copy
from itertools import chain
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class MergedLinear(nn.Module):
    """A linear layer and its adapter as one matrix product, for inference."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._source = source
        self._adapted = isinstance(source, lora.Linear)
        self._weight = torch.empty_like(source.weight) if self._adapted else source.weight.detach()

    def refresh(self) -> None:
        if self._adapted:
            layer, (name,) = self._source, self._source.active_adapters
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            torch.addmm(layer.weight, up, down, alpha=layer.scaling[name], out=self._weight)

    def forward(self, inputs: Tensor) -> Tensor:
        # With few rows, BLAS is much faster when the weight is the left operand.
        outputs = torch.mm(self._weight, inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous()
        if self._source.bias is not None:
            outputs += self._source.bias
        return outputs.view(*inputs.shape[:-1], -1)


def decoding_twin(network: Any) -> Any:
    """The same modules over the same tensors, but with merged linear layers.

    Other devices decode with the network itself: a second copy of the weights would take the
    memory that the cache needs, and merging in bf16 would round small updates away.
    """
    if network.device.type != "cpu":
        return network
    replaced: dict[int, Any] = {id(t): t for t in chain(network.parameters(), network.buffers())}
    replaced |= {id(m): MergedLinear(m) for m in network.modules() if _mergeable(m)}
    return copy.deepcopy(network, replaced)


def refresh(twin: Any) -> None:
    """Bring the twin up to date with the network's weights."""
    for module in twin.modules():
        if isinstance(module, MergedLinear):
            module.refresh()


def _mergeable(module: Any) -> bool:
    if type(module) is lora.Linear:
        ordinary = not module.lora_variant and not any(module.lora_bias.values())
        return ordinary and type(module.base_layer) is nn.Linear
    return type(module) is nn.Linear
