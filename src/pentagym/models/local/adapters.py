"""LoRA layers that cost little more than the layers they adapt."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional


class FusedLora(lora.Linear):  # type: ignore[misc]
    """peft scales and adds in two more passes over each output: a tenth of a CPU's pass."""

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or args or kwargs:
            adapted: Tensor = super().forward(inputs, *args, **kwargs)
            return adapted
        (name,), base = self.active_adapters, self.base_layer
        down, up = self.lora_A[name].weight, self.lora_B[name].weight
        rows = inputs.reshape(-1, inputs.shape[-1])
        low = functional.linear(rows, down.to(rows.dtype)) * self.scaling[name]
        outputs = functional.linear(rows, base.weight, base.bias).addmm_(low, up.T.to(rows.dtype))
        return outputs.view(*inputs.shape[:-1], -1)


def fuse(network: Any) -> None:
    """The weights and their names stay as they are, so peft saves and loads them as before."""
    for module in network.modules():
        if is_ordinary(module):
            module.__class__ = FusedLora


def is_ordinary(module: Any) -> bool:
    """Whether this is a linear layer with a plain adapter: not DoRA, and not quantised."""
    if type(module) not in (lora.Linear, FusedLora):
        return False
    plain = not module.lora_variant and not any(module.lora_bias.values())
    return plain and type(module.base_layer) is nn.Linear
