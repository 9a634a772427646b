"""A twin of the network that decodes faster on a CPU."""

import copy
from itertools import chain
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from pentagym.models.local.adapters import is_ordinary


class MergedLinear(nn.Module):
    """A linear layer and its adapter as one matrix product, for inference."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._source = source
        self.bias = source.bias
        self._weight: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """Some architectures read their layers' weights, if only for the dtype."""
        if self._weight is None:
            self._weight = _merged_weight(self._source)
        return self._weight

    def forget(self) -> None:
        self._weight = None

    def forward(self, inputs: Tensor) -> Tensor:
        # With few rows, BLAS is much faster when the weight is the left operand.
        outputs = torch.mm(self.weight, inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous()
        if self.bias is not None:
            outputs += self.bias
        return outputs.view(*inputs.shape[:-1], -1)


def decoding_twin(network: Any) -> Any:
    """The same modules over the same tensors, but with merged linear layers.

    Other devices decode with the network itself: a second copy of the weights would take the
    memory that the cache needs, and merging in bf16 would round small updates away.
    """
    if network.device.type != "cpu":
        return network
    replaced: dict[int, Any] = {id(t): t for t in chain(network.parameters(), network.buffers())}
    # An adapter that cannot be merged is shared as it is, along with the layers inside it.
    replaced |= {id(m): m for m in network.modules() if isinstance(m, BaseTunerLayer)}
    replaced |= {id(m): MergedLinear(m) for m in network.modules() if _mergeable(m)}
    return copy.deepcopy(network, replaced)


def forget(twin: Any) -> None:
    """Free the merged weights. They are made again, from the newest, when next used."""
    for module in twin.modules():
        if isinstance(module, MergedLinear):
            module.forget()


def _merged_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    if not isinstance(layer, lora.Linear):
        return weight.detach()
    (name,) = layer.active_adapters
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    return torch.addmm(weight, up, down, alpha=layer.scaling[name])


def _mergeable(module: Any) -> bool:
    return type(module) is nn.Linear or is_ordinary(module)
