"""The linear layers' outputs, kept by the sampler so that the training pass need not compute them.

On policy, sampling has already run the forward pass with the weights that are about to be updated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pentagym.models.local.tree.token_tree import TokenTree

Keep = Callable[[Sequence[Any], list[Tensor]], None]
"""Takes some linear layers, and tensors that hold their outputs side by side."""


class Activations:
    """Those of one tree's nodes, as they arrive, until `capacity` of them are kept."""

    def __init__(self, tree: TokenTree, capacity: int, stores: dict[Any, Tensor]) -> None:
        """`stores` are overwritten. Memory that is new would be slow to write."""
        self.tree, self._capacity = tree, capacity
        self._rows: dict[int, int] = {}  # by node
        self._stores = stores

    @contextmanager
    def keeping(self, start: int, stop: int) -> Iterator[Keep | None]:
        """Keep as many of these nodes as fit. They count only once every layer has been written."""
        rows = range(len(self._rows), self._capacity)[: stop - start]
        yield partial(self._write, rows.start, len(rows)) if rows else None
        self._rows.update(zip(range(start, stop), rows, strict=False))

    def _write(self, start: int, count: int, layers: Sequence[Any], outputs: list[Tensor]) -> None:
        if layers not in self._stores:  # its pages take memory only once they are written
            widths = [layer.out_features for layer in layers]
            whole = self._stores[layers] = outputs[0].new_empty(self._capacity, sum(widths))
            self._stores.update(zip(layers, whole.split(widths, 1), strict=True))
        fitting = outputs if len(outputs[0]) == count else [each[:count] for each in outputs]
        torch.cat(fitting, 1, out=self._stores[layers][start : start + count])

    def find(self, tree: TokenTree, start: int) -> "Known | None":
        """What is kept of another tree's nodes, from `start` on."""
        rows = torch.tensor([self._rows.get(node, -1) for node in self.tree.find(tree)[start:]])
        (missing,) = torch.where(rows < 0)
        return Known(self._stores, rows.clamp(min=0), missing) if len(missing) < len(rows) else None


@dataclass(frozen=True)
class Known:
    stores: dict[Any, Tensor]
    rows: Tensor
    missing: Tensor
    """The nodes that must be computed after all."""

    def read(self, layer: Any) -> Tensor:
        """A new tensor, in which the `missing` rows mean nothing."""
        return self.stores[layer].index_select(0, self.rows)
