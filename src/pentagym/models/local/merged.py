"""Linear layers and their adapters as single matrix products, for decoding on a CPU."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from pentagym.models.local.adapters import is_ordinary


class MergedLinear(nn.Module):
    """One or more layers that read the same input. Their outputs come end to end."""

    def __init__(self, *sources: Any) -> None:
        super().__init__()
        self._sources = sources
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """Some architectures read their layers' weights, if only for the dtype."""
        if self._weight is None:
            self._weight, self._bias = _weights(self._sources), _biases(self._sources)
        return self._weight

    @property
    def bias(self) -> Tensor | None:
        return _biases(self._sources)

    def forget(self) -> None:
        self._weight = self._bias = None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.columns(inputs.reshape(-1, inputs.shape[-1]).T)
        return outputs.T.contiguous().view(*inputs.shape[:-1], -1)

    def columns(self, inputs: Tensor, onto: Tensor | None = None) -> Tensor:
        """From [inputs, tokens] to [outputs, tokens], which are added to `onto` if it is given.

        With few tokens, BLAS is much faster when the weight is the left operand.
        """
        weight = self.weight
        outputs = torch.mm(weight, inputs) if onto is None else onto.addmm_(weight, inputs)
        return outputs if self._bias is None else outputs.add_(self._bias[:, None])


def mergeable(module: Any) -> bool:
    return type(module) is nn.Linear or is_ordinary(module)


@torch.no_grad()
def _weights(layers: tuple[Any, ...]) -> Tensor:
    first: Tensor = layers[0].weight
    if len(layers) == 1 and not isinstance(layers[0], lora.Linear):
        return first.detach()
    sizes = [len(layer.weight) for layer in layers]
    joined = first.new_empty(sum(sizes), first.shape[1])
    for layer, part in zip(layers, joined.split(sizes), strict=True):
        part.copy_(layer.weight)
        if isinstance(layer, lora.Linear):
            (name,) = layer.active_adapters
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            part.addmm_(up, down, alpha=layer.scaling[name])
    return joined


@torch.no_grad()
def _biases(layers: tuple[Any, ...]) -> Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    return torch.cat(
        [
            each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias
            for each in layers
        ]
    )
