"""The layers' activations, kept by the sampler so that the training pass need not compute them.

On policy, sampling has already run the forward pass with the weights that are about to be updated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pentagym.models.local.tree.token_tree import TokenTree

Keep = Callable[[int, list[Tensor], list[Tensor]], None]
"""Takes a layer's number, its residual states, and its projections."""


class Room(NamedTuple):
    """How many numbers each layer may keep, and how many a node has of each kind."""

    size: int
    residuals: int
    """The layer's states after attention, and after its MLP."""
    projections: int
    """Its queries, keys and values before RoPE, and its MLP's gate and up projections."""

    @property
    def nodes(self) -> int:
        return max(0, self.size - self.projections) // self.residuals

    def projected(self, nodes: int) -> int:
        """For how many nodes there is room for projections, beside these nodes' residual states."""
        return (self.size - nodes * self.residuals) // self.projections


class Activations:
    """Those of one tree's nodes, as they arrive, while there is room.

    A layer's store fills with projections from its start, and with residual states from its end.
    Where they meet the projections give way, as each follows from its own node's residual states.
    """

    def __init__(
        self, tree: TokenTree, room: Room, stores: dict[int, tuple[Tensor, Tensor]]
    ) -> None:
        """`stores` are overwritten. Memory that is new would be slow to write."""
        self.tree, self._room, self._stores = tree, room, stores
        self._rows: dict[int, tuple[int, int]] = {}  # by node, as in `rows`
        self._count = 0

    @contextmanager
    def keeping(self, start: int, stop: int) -> Iterator[Keep | None]:
        """Keep as many of these nodes as fit. They count only once every layer has been written."""
        room, before = self._room, self._count
        after = self._count = min(room.nodes, before + stop - start)
        last = room.size // room.residuals
        residuals, projections = range(last - after, last - before), range(before, after)
        fitting = projections[: max(0, room.projected(after) - before)]
        yield partial(self._write, (residuals, fitting)) if residuals else None
        rows = zip(residuals, projections, strict=True)
        self._rows.update(zip(range(start, stop), rows, strict=False))

    def _write(self, rows: tuple[range, range], layer: int, *kinds: list[Tensor]) -> None:
        if layer not in self._stores:  # its pages take memory only once they are written
            size, residuals, projections = self._room
            store = kinds[0][0].new_empty(size)
            self._stores[layer] = (
                store[size % residuals :].view(-1, residuals),
                store[: size - size % projections].view(-1, projections),
            )
        for store, at, parts in zip(self._stores[layer], rows, kinds, strict=True):
            fitting = parts if len(at) == len(parts[0]) else [part[: len(at)] for part in parts]
            torch.cat(fitting, 1, out=store[at.start : at.start + len(at)])

    def has(self, ids: Sequence[int]) -> bool:
        """Whether every token's residual states are kept."""
        path = self.tree.nodes_of(ids)
        return len(path) == len(ids) and all(node in self._rows for node in path)

    def rows(self, tree: TokenTree) -> Tensor:
        """[2, nodes]: another tree's rows in `residuals`, and in or past `projections`."""
        return torch.tensor([self._rows[node] for node in self.tree.find(tree)]).T.contiguous()

    def residuals(self, layer: int) -> tuple[Tensor, ...]:
        return self._stores[layer][0].chunk(2, 1)

    def projections(self, layer: int, widths: list[int]) -> tuple[Tensor, ...]:
        intact = self._stores[layer][1][: self._room.projected(self._count)]
        return intact.split_with_sizes(widths, 1)
