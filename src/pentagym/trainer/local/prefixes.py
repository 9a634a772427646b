"""The trainer's cache: the prefixes that micro-batches continue, and the gradients for them.

Prefixes nest, as often as a conversation forks. All of them lie in one tensor for each layer's keys
or values, so memory does not grow with that depth.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Stores:
    """Each is [heads, size, dim]. A pass writes after its prefix, over the pass before it."""

    size: int
    values: dict[Hashable, Tensor] = field(default_factory=dict)
    gradients: dict[Hashable, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Prefix:
    """The first `size` nodes of a tree, computed. Gradients accumulate here, and go no further."""

    size: int = 0
    stores: Stores | None = None
    recurrent: dict[Hashable, Tensor] = field(default_factory=dict)
    """The states of its last node."""

    def read(self, name: Hashable) -> Tensor:
        assert self.stores
        nothing = self.stores.values[name][:, :0].clone().requires_grad_()
        return PassCache(self).append(name, nothing)


@dataclass
class PassCache:
    """For one forward pass after a prefix. If it ends a longer one, `kept` is its last node."""

    prefix: Prefix
    kept: list[int] = field(default_factory=list)
    _new: dict[Hashable, Tensor] = field(default_factory=dict)
    _recurrent: dict[Hashable, Tensor] = field(default_factory=dict)

    def append(self, name: Hashable, states: Tensor) -> Tensor:
        if self.kept and states.requires_grad:
            self._new[name] = states
        joined: Tensor = _Join.apply(states, self.prefix, name) if self.prefix.stores else states
        return joined

    def recall(self, name: Hashable, nodes: list[int]) -> Tensor:
        return torch.cat([self.prefix.recurrent[name]] * len(nodes))

    def remember(self, name: Hashable, states: Tensor) -> None:
        self._recurrent[name] = states

    def as_prefix(self) -> Prefix:
        states = {name: each.detach().requires_grad_() for name, each in self._recurrent.items()}
        return Prefix(self.kept[0] + 1, self.prefix.stores, states)

    def backward(self, longer: Prefix) -> None:
        """Take the gradients that the longer prefix has gathered through this pass."""
        assert longer.stores
        own = {n: g[:, self.prefix.size : longer.size] for n, g in longer.stores.gradients.items()}
        pairs = [(states, own.get(name)) for name, states in self._new.items()]
        pairs += [(s, longer.recurrent[name].grad) for name, s in self._recurrent.items()]
        if needed := [(s, grad) for s, grad in pairs if s.requires_grad and grad is not None]:
            torch.autograd.backward([s for s, _ in needed], [grad for _, grad in needed])
        for gradient in own.values():
            gradient.zero_()


class _Join(torch.autograd.Function):
    """The prefix's states and the new ones, with no copy of the former."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, prefix: Prefix, name: Hashable) -> Tensor:
        ctx.stores, ctx.start, ctx.name = prefix.stores, prefix.size, name
        values, (heads, count, dim) = ctx.stores.values, states.shape
        if name not in values:
            values[name] = states.new_empty(heads, ctx.stores.size, dim)
        values[name][:, ctx.start : ctx.start + count] = states
        # With `data`, autograd does not take a write after these nodes for a change to them.
        joined: Tensor = values[name][:, : ctx.start + count].data
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradients, start = ctx.stores.gradients, ctx.start
        if ctx.name not in gradients:
            gradients[ctx.name] = torch.zeros_like(ctx.stores.values[ctx.name])
        gradients[ctx.name][:, :start].add_(gradient[:, :start])
        return gradient[:, start:], None, None
