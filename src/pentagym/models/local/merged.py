"""Linear layers and their adapters as single matrix products, for decoding on a CPU."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from pentagym.models.local.adapters import is_ordinary
from pentagym.models.local.matmul import product


class MergedLinear(nn.Module):
    """One or more layers that read the same input. Their outputs come end to end."""

    def __init__(self, *sources: Any) -> None:
        super().__init__()
        self._sources = sources
        self._weights: list[Tensor] = []
        self._bias: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """Some architectures read their layers' weights, if only for the dtype."""
        (weight,) = self._current()
        return weight

    @property
    def bias(self) -> Tensor | None:
        return _joined_bias(self._sources)

    def forget(self) -> None:
        self._weights, self._bias = [], None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.columns(inputs.reshape(-1, inputs.shape[-1]).T)
        return outputs.T.contiguous().view(*inputs.shape[:-1], -1)

    def columns(self, inputs: Tensor, onto: Tensor | None = None) -> Tensor:
        """From [inputs, tokens] to [outputs, tokens]. A lone layer's may be added `onto` others."""
        if onto is not None:
            outputs = product(self.weight, inputs, onto)
        else:
            parts = [product(weight, inputs) for weight in self._current()]
            outputs = parts[0] if len(parts) == 1 else torch.cat(parts)
        return outputs if self._bias is None else outputs.add_(self._bias[:, None])

    def _current(self) -> list[Tensor]:
        if not self._weights:
            self._weights, self._bias = _merged(self._sources), self.bias
        return self._weights


def mergeable(module: Any) -> bool:
    return type(module) is nn.Linear or is_ordinary(module)


@torch.no_grad()
def _merged(layers: tuple[Any, ...]) -> list[Tensor]:
    """Joined into one, unless there is no adapter, and so no need for a copy."""
    if not any(isinstance(layer, lora.Linear) for layer in layers):
        return [layer.weight.detach() for layer in layers]
    joined = torch.cat([layer.weight for layer in layers])
    parts = joined.split([len(layer.weight) for layer in layers])
    for layer, part in zip(layers, parts, strict=True):
        if isinstance(layer, lora.Linear):
            (name,) = layer.active_adapters
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            part.addmm_(up, down, alpha=layer.scaling[name])
    return [joined]


@torch.no_grad()
def _joined_bias(layers: tuple[Any, ...]) -> Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    pairs = ((layer.bias, layer.weight) for layer in layers)
    return torch.cat([w.new_zeros(len(w)) if bias is None else bias for bias, w in pairs])
