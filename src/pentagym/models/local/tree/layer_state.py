"""What the layers of a forward pass over a token tree share with the sampler and the trainer."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from pentagym.models.local.tree.decode import DecodeStep
from pentagym.models.local.tree.token_tree import TokenTree

S = TypeVar("S", bound="LayerState")


class Cache(Protocol):
    """What the layers keep of computed nodes. The sampler's is written in place; the trainer's
    keeps gradients.

    Keys and values are kept for every node. A recurrent state is far larger, so it is kept only
    where a sequence may go on.
    """

    kept: list[int]
    """The nodes of this pass whose recurrent states are to be kept."""

    def append(self, name: Hashable, states: Tensor) -> Tensor:
        """Takes the new nodes' keys or values, [heads, nodes, dim]; returns those of all nodes.

        The result is contiguous in a sampler, where it may have unused room at its end.
        """

    def recall(self, name: Hashable, nodes: list[int]) -> Tensor:
        """The recurrent states, [nodes, ...], that earlier passes kept."""

    def remember(self, name: Hashable, states: Tensor) -> None:
        """Takes the recurrent states of `kept`. It may overwrite any, so recall first."""


@dataclass
class NewNodes:
    """The nodes that one forward pass computes. Those before `start` are cached."""

    tree: TokenTree
    start: int
    stop: int
    cache: Cache
    device: torch.device
    step: DecodeStep | None = None
    """The first nodes, if they each end a running sequence."""
    _states: dict[tuple[type, int | None], Any] = field(default_factory=dict)
    _names: Iterator[Hashable] = field(default_factory=lambda: iter(()))

    def state(self, kind: type[S], reach: int | None = None) -> S:
        if (kind, reach) not in self._states:
            self._states[kind, reach] = kind(self, reach)
        found: S = self._states[kind, reach]
        return found

    def decoding(self, step: DecodeStep) -> "NewNodes":
        return replace(self, step=step, _states={})

    def inside(self, layer: str) -> "NewNodes":
        """The same nodes, for one call of a layer whose kernels do not say which layer it is."""
        return replace(self, _names=((layer, index) for index in count()))

    def next_name(self) -> Hashable:
        """The name in the cache of the next kernel that this layer calls."""
        return next(self._names)


class LayerState:
    """One kind of layer in one forward pass: which nodes each node reads, and what is cached.

    Its masks and indices are made once, and serve every layer of that kind. `reach` is how many
    tokens a node reads, itself included, or None for all before it.
    """

    def __init__(self, nodes: NewNodes, reach: int | None) -> None:
        # Not `nodes` itself: a cycle would hold a training pass's tensors until it is collected.
        self.tree, self.start, self.stop = nodes.tree, nodes.start, nodes.stop
        self.cache, self.device, self.reach = nodes.cache, nodes.device, reach
        self.step = nodes.step
