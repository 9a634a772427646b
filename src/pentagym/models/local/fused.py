"""Parts of a layer with their gradients written out. States are [tokens, width].

Autograd makes a new tensor at each step, and adds up what each reader of a tensor sends back. On
a CPU those passes over memory take a seventh of a training pass. Each can go back only once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def project(inputs: Tensor, *layers: Any, onto: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each frozen layer's output with its adapter's. A single one's may be added `onto` states."""
    names = [layer.active_adapters[0] for layer in layers]
    pairs = list(zip(layers, names, strict=True))
    down = torch.cat([layer.lora_A[name].weight * layer.scaling[name] for layer, name in pairs])
    ups = [layer.lora_B[name].weight for layer, name in pairs]
    outputs: tuple[Tensor, ...] = _Project.apply(inputs, onto, layers, down, *ups)
    return outputs


def normalise(norm: Any, states: Tensor) -> Tensor:
    """With a frozen RMS norm."""
    normed: Tensor = _Normalise.apply(states, norm.weight, norm.variance_epsilon)
    return normed


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. Going back overwrites `up`."""
    product: Tensor = _Gate.apply(gate, up)
    return product


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, onto: Tensor | None, layers: Any, down: Tensor, *ups: Tensor
    ) -> tuple[Tensor, ...]:
        lows = (inputs @ down.T).split([up.shape[1] for up in ups], 1)
        ctx.layers = layers
        ctx.save_for_backward(inputs, down, *lows, *ups)
        outputs = []
        for layer, low, up in zip(layers, lows, ups, strict=True):
            output = low @ up.T if onto is None else torch.addmm(onto, low, up.T)
            output.addmm_(inputs, layer.weight.T)
            outputs.append(output if layer.bias is None else output.add_(layer.bias))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, *rest = ctx.saved_tensors
        lows, ups = rest[: len(gradients)], rest[len(gradients) :]
        to_low = torch.cat([each @ up for each, up in zip(gradients, ups, strict=True)], 1)
        to_ups = [(low.T @ each).T for each, low in zip(gradients, lows, strict=True)]
        to_inputs = None
        if ctx.needs_input_grad[0]:
            to_inputs = to_low @ down
            for each, layer in zip(gradients, ctx.layers, strict=True):
                to_inputs.addmm_(each, layer.weight)
        to_onto = gradients[0] if ctx.needs_input_grad[1] else None
        return to_inputs, to_onto, None, to_low.T @ inputs, *to_ups


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scale: Tensor = length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, scale, weight)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        states, scale, weight = ctx.saved_tensors
        weighted = gradient * weight
        along = (weighted * states).mean(-1, keepdim=True).mul_(scale.square())
        return weighted.addcmul_(states, along, value=-1).mul_(scale), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        to_gate = torch.ops.aten.silu_backward(up.mul_(gradient), gate, grad_input=up)
        return to_gate, functional.silu(gate).mul_(gradient)
