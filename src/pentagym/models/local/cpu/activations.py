"""The layers' activations, kept by the sampler so that the training pass need not compute them.

On policy, sampling has already run the forward pass with the weights that are about to be updated.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pentagym.models.local.tree.token_tree import TokenTree

Keep = Callable[[int, list[Tensor], list[Tensor]], None]
"""Takes a layer's number, its residual states, and its projections."""


class Room(NamedTuple):
    """For how many nodes each kind of activation is kept."""

    residuals: int
    """A layer's states after attention, and after its MLP."""
    projections: int
    """Its queries, keys and values before RoPE, and its MLP's gate and up projections.

    They are larger, and each follows from its own node's residual states.
    """


class Activations:
    """Those of one tree's nodes, as they arrive, while there is room. Each node gets a row."""

    def __init__(self, tree: TokenTree, room: Room, stores: dict[Hashable, Tensor]) -> None:
        """`stores` are overwritten. Memory that is new would be slow to write."""
        self.tree, self.room = tree, room
        self._rows: dict[int, int] = {}  # by node
        self._stores = stores

    @contextmanager
    def keeping(self, start: int, stop: int) -> Iterator[Keep | None]:
        """Keep as many of these nodes as fit. They count only once every layer has been written."""
        rows = range(len(self._rows), self.room.residuals)[: stop - start]
        yield partial(self._write, rows.start) if rows else None
        self._rows.update(zip(range(start, stop), rows, strict=False))

    def _write(self, start: int, layer: int, *kinds: list[Tensor]) -> None:
        for kind, room, parts in zip(Room._fields, self.room, kinds, strict=True):
            if (kind, layer) not in self._stores:  # its pages take memory only once written
                width = sum(part.shape[1] for part in parts)
                self._stores[kind, layer] = parts[0].new_empty(room, width)
            out = self._stores[kind, layer][start : start + len(parts[0])]
            fitting = parts if len(out) == len(parts[0]) else [part[: len(out)] for part in parts]
            torch.cat(fitting, 1, out=out)

    def has(self, ids: Sequence[int]) -> bool:
        """Whether every token's residual states are kept."""
        path = self.tree.nodes_of(ids)
        return len(path) == len(ids) and all(node in self._rows for node in path)

    def rows(self, tree: TokenTree) -> Tensor:
        """Those of another tree's nodes, all of which are kept."""
        return torch.tensor([self._rows[node] for node in self.tree.find(tree)])

    def residuals(self, layer: int) -> tuple[Tensor, ...]:
        return self._stores["residuals", layer].chunk(2, 1)

    def projections(self, layer: int, widths: list[int]) -> tuple[Tensor, ...]:
        return self._stores["projections", layer].split_with_sizes(widths, 1)
