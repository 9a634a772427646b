"""The token tree: sequences folded so that each distinct prefix is one node."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

NodePath: TypeAlias = "array[int]"
"""A sequence's nodes, from the root down."""

# Half of a run's attention to itself is masked. Far down a path that is little, and a longer run
# makes larger products.
_MAX_RUN, _DEEP, _MAX_DEEP_RUN = 256, 1024, 512
# Gathering one key costs about as much as attending to it from this many rows.
GATHER_ROWS = 8


@dataclass(frozen=True, slots=True)
class Block:
    """Neighbouring nodes that attend together, to the union of their ancestors."""

    keys: slice | NDArray[np.int64]
    mask: NDArray[np.bool_]
    """[rows, keys]: True where the key is the row's own node or one of its ancestors."""


class TokenTree:
    """Nodes are numbered in order of arrival, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._paths: list[NodePath] = []  # for each node, the path that created it

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, ids: Iterable[int]) -> NodePath:
        path = array("q")
        for token in ids:
            self.extend(path, token)
        return path

    def extend(self, path: NodePath, token: int) -> None:
        """Move a path on by one token, making a node only if no other path has been there."""
        node = self._children.setdefault((path[-1] if path else -1, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.depths.append(len(path))
            self._paths.append(path)
        path.append(node)

    def nodes_of(self, ids: Iterable[int]) -> list[int]:
        """The nodes of the leading ids, as far as they have any."""
        nodes, node = [], -1
        for token in ids:
            if (node := self._children.get((node, token), -1)) < 0:
                break
            nodes.append(node)
        return nodes

    def find(self, other: "TokenTree") -> list[int]:
        """For each node of another tree, the node here that has the same prefix, or a negative."""
        found: list[int] = []
        for parent, token in zip(other.parents(0, len(other)), other.tokens, strict=True):
            found.append(self._children.get((found[parent] if parent >= 0 else -1, token), -2))
        return found

    def parents(self, start: int, stop: int) -> list[int]:
        """A root's parent is -1."""
        pairs = zip(self._paths[start:stop], self.depths[start:stop], strict=True)
        return [path[depth - 1] if depth else -1 for path, depth in pairs]

    def spans(self) -> tuple[list[int], list[int]]:
        """Each node's index in a depth-first walk, and the index just after its descendants.

        A node attends to the nodes whose span holds its own index.
        """
        parents = self.parents(0, len(self))
        sizes = [1] * (len(self) + 1)  # the extra one is the roots' parent, -1
        for node in reversed(range(len(self))):
            sizes[parents[node]] += sizes[node]
        firsts, free = [], [0] * (len(self) + 1)
        for node, parent in enumerate(parents):
            firsts.append(free[parent])
            free[node], free[parent] = free[parent] + 1, free[parent] + sizes[node]
        return firsts, [first + size for first, size in zip(firsts, sizes, strict=False)]

    def blocks(
        self, start: int, stop: int, overhead: int, window: int | None = None
    ) -> list[Block]:
        """Cover the nodes from `start` to `stop`, in order.

        One mask over the whole tree would make attention quadratic in the batch. So a block
        grows only while that is cheaper than a new one, which costs `overhead` row-key pairs.
        With a `window`, a node sees only that many nodes of its path, itself included.
        """
        groups: list[list[_Run]] = []
        last_group = np.zeros(
            stop, np.int32
        )  # for each node, how many groups there were at its last use
        rows = keys = 0
        for run in self._runs(start, stop, window):
            unseen = int(np.count_nonzero(last_group[run.keys] != len(groups)))
            apart = _cost(rows, keys) + _cost(run.rows, len(run.keys)) + overhead
            if groups and _cost(rows + run.rows, keys + unseen) <= apart:
                rows, keys = rows + run.rows, keys + unseen
            else:
                groups.append([])
                rows, keys = run.rows, len(run.keys)
            groups[-1].append(run)
            last_group[run.keys] = len(groups)
        return [_block(group, window) for group in groups]

    def _runs(self, start: int, stop: int, window: int | None) -> Iterator["_Run"]:
        while start < stop:
            path, depth, end = self._paths[start], self.depths[start], start + 1
            longest = _MAX_RUN if depth < _DEEP else _MAX_DEEP_RUN
            while (
                end < min(stop, start + longest)
                and self._paths[end] is path
                and self.depths[end] == depth + end - start
            ):
                end += 1
            first = max(0, depth + 1 - window) if window else 0
            yield _Run(
                end - start, np.frombuffer(path[first : depth + end - start], dtype=np.int64)
            )
            start = end


@dataclass(frozen=True, slots=True)
class _Run:
    """A chain of nodes with consecutive numbers: the last `rows` entries of the path `keys`."""

    rows: int
    keys: NDArray[np.int64]


def _cost(rows: int, keys: int) -> int:
    return (rows + GATHER_ROWS) * keys


def _block(runs: list[_Run], window: int | None) -> Block:
    keys = np.unique(np.concatenate([run.keys for run in runs]))
    low, high = int(keys[0]), int(keys[-1]) + 1
    rows = sum(run.rows for run in runs)
    # Keys are read in place where their gaps cost little. A long mask with gaps could not be cut.
    cheap = len(keys) < _DEEP and rows * (high - low) <= _cost(rows, len(keys))
    dense = cheap or high - low == len(keys)
    if dense:
        keys = np.arange(low, high)
    mask = np.zeros((rows, len(keys)), dtype=np.bool_)
    row = 0
    for run in runs:
        shape, before = (run.rows, len(run.keys)), len(run.keys) - run.rows
        causal = np.tri(*shape, before, dtype=np.bool_)
        if window and window < len(run.keys):
            causal &= ~np.tri(*shape, before - window, dtype=np.bool_)
        mask[row : row + run.rows, np.searchsorted(keys, run.keys)] = causal
        row += run.rows
    return Block(slice(low, high) if dense else keys, mask)
