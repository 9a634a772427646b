"""Attention in a decode step, where each new node ends a running sequence.

The sequences' nodes stay on the device, in a table that grows by one entry for each new token. So
the host's work does not depend on their lengths. Neighbouring rows form a block, which reads its
shared prefix once, and then each row's own keys. A CPU reads those in place, with sparse products.
"""

import warnings
from bisect import bisect_left
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pentagym.models.local.tree.token_tree import GATHER_ROWS, NodePath

# In row-key pairs: one more block, and one key that a single row gathers and reads.
_CPU_COST, _GPU_COST, _OWN_COST = 16_000, 4_000_000, GATHER_ROWS + 2
# Own keys that a block reads at once: a few megabytes of a CPU's scores, and a small part of a GPU.
_CPU_KEYS, _GPU_KEYS = 1 << 16, 1 << 18
_FEWEST_ROWS, _FEWEST_KEYS = 4, 64
_FEWEST_PAIRS = 4096  # of a row and a shared key. On a CPU, fewer do not pay for dense products

with warnings.catch_warnings(action="ignore"):  # torch warns once that the layout is in beta
    torch.zeros(1, 1).to_sparse_csr()


class Shape(NamedTuple):
    """A block's sizes. The last two may be padded."""

    rows: int
    shared: int
    own: int
    first: int | None = None
    """Where the shared nodes have consecutive numbers, the first: they are read in place."""
    sparse: bool = False


@dataclass(frozen=True)
class DecodeStep:
    table: Tensor
    rows: Tensor
    """[3, rows]: each path's place in the flattened table, its length, and its block's prefix."""
    shapes: tuple[Shape, ...]
    count: int
    """How many of the rows are not padding."""
    fixed: bool

    def blocks(self, window: int | None) -> list["DecodeBlock"]:
        parts = self.rows.split([shape.rows for shape in self.shapes], 1)
        return [
            (SparseBlock if shape.sparse else DecodeBlock)(self.table, rows, shape, window)
            for rows, shape in zip(parts, self.shapes, strict=True)
        ]


class PathTable:
    """A row of node numbers for each running sequence, like a page table with pages of one."""

    def __init__(self, device: torch.device) -> None:
        self._table = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self.clear()

    def clear(self) -> None:
        """For when the nodes get new numbers."""
        self._slots: dict[Hashable, int] = {}
        # What the last step found out about its paths, which still holds as they grow.
        self._forks: dict[tuple[Hashable, Hashable], int] = {}
        self._runs: dict[Hashable, int] = {}
        self._table.zero_()

    def advance(self, paths: Mapping[Any, NodePath]) -> None:
        """Takes all running paths, each one node longer than when it was last seen."""
        slots = self._slots = {key: self._slots[key] for key in paths if key in self._slots}
        if not paths:
            return
        self._grow(len(paths), max(map(len, paths.values())))
        table, used = self._table, set(slots.values())
        free = (slot for slot in count() if slot not in used)
        for key, path in paths.items():
            if key not in slots:
                slots[key] = next(free)
                table[slots[key], : len(path)] = torch.frombuffer(path[:], dtype=torch.int64)
        width = table.shape[1]
        places = [slots[key] * width + len(path) - 1 for key, path in paths.items()]
        entries = table.new_tensor([places, [path[-1] for path in paths.values()]])
        table.view(-1)[entries[0]] = entries[1]

    def step(self, paths: Mapping[Any, NodePath], *, fixed: bool) -> DecodeStep:
        """For the paths whose last nodes are new. `fixed` pads it to one of a few shapes."""
        width, known = self._table.shape[1], self._forks
        places, lengths = [self._slots[key] * width for key in paths], [*map(len, paths.values())]
        self._forks = {
            pair: known[pair] if pair in known else _fork(paths[pair[0]], paths[pair[1]])
            for pair in pairwise(paths)
        }
        forks = [*self._forks.values()]
        if fixed:
            blocks = _padded(lengths, forks)
        else:
            self._runs = {key: _run(path, self._runs.get(key, 0)) for key, path in paths.items()}
            blocks = _fitted(
                [*paths.values()], lengths, forks, [*self._runs.values()], self._table.is_cpu
            )
        shared = [length for shape, length in blocks for _ in range(shape.rows)]
        spare = len(shared) - len(paths)
        rows = [places + places[-1:] * spare, lengths + lengths[-1:] * spare, shared]
        shapes = tuple(shape for shape, _ in blocks)
        return DecodeStep(self._table, self._table.new_tensor(rows), shapes, len(paths), fixed)

    def _grow(self, rows: int, length: int) -> None:
        """A padded read runs on into the next row, so there is a spare one."""
        old, wanted = self._table, (_bucket(rows, _FEWEST_ROWS) + 1, _bucket(length, _FEWEST_KEYS))
        if wanted[0] > len(old) or wanted[1] > old.shape[1]:
            self._table = old.new_zeros(*map(max, wanted, old.shape))
            self._table[: len(old), : old.shape[1]] = old


def _fitted(
    paths: list[NodePath], lengths: list[int], forks: list[int], runs: list[int], on_cpu: bool
) -> list[tuple[Shape, int]]:
    """Blocks with no more padding than is cheaper than another block, and their prefixes."""
    blocks: list[tuple[Shape, int]] = []
    start, (overhead, room) = 0, (_CPU_COST, _CPU_KEYS) if on_cpu else (_GPU_COST, _GPU_KEYS)
    while start < len(paths):
        rows, longest = 1, lengths[start]
        shared, cost = longest - 1, _OWN_COST * longest
        for at in range(start + 1, len(paths)):
            common, most = min(shared, forks[at - 1]), max(longest, lengths[at])
            own = (rows + 1) * (most - common)
            joined = (rows + 1 + GATHER_ROWS) * common + _OWN_COST * own
            if own > room or joined > cost + _OWN_COST * lengths[at] + overhead:
                break
            rows, shared, longest, cost = rows + 1, common, most, joined
        shared = runs[start] if rows == 1 else shared
        first = paths[start][0] if shared <= runs[start] else None
        shared = 0 if on_cpu and rows * shared < _FEWEST_PAIRS else shared
        blocks.append((Shape(rows, shared, longest - shared, first, on_cpu), shared))
        start += rows
    return blocks


def _padded(lengths: list[int], forks: list[int]) -> list[tuple[Shape, int]]:
    """Blocks that are all alike, and share only what every path does."""
    shared, rows = min(forks, default=0), _bucket(len(lengths), _FEWEST_ROWS)
    widths = _bucket(shared, _FEWEST_KEYS), _bucket(max(lengths) - shared, _FEWEST_KEYS)
    most = max(1, _GPU_KEYS // widths[1])
    return [(Shape(min(most, rows - at), *widths), shared) for at in range(0, rows, most)]


def _fork(one: NodePath, other: NodePath) -> int:
    """How many leading nodes they share."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda n: one[n] != other[n])


def _run(path: NodePath, known: int) -> int:
    """How many leading nodes, before the last, have consecutive numbers. `known` of them do."""
    if path[known] != path[0] + known:
        return known
    return bisect_left(range(len(path) - 1), True, known, key=lambda n: path[n] != path[0] + n)


def _bucket(size: int, least: int) -> int:
    """Round up to a power of two, or to one and a half times one."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= max(size, least) else power


class DecodeBlock:
    """Its indices and mask are made on the device, and serve every layer with this window."""

    def __init__(self, table: Tensor, rows: Tensor, shape: Shape, window: int | None) -> None:
        self.rows, self._table = shape.rows, table.view(-1)
        self._places, self._lengths, self._prefix = rows
        self._window = window or table.shape[1]
        self._shared, self._own = min(shape.shared, self._window), min(shape.own, self._window)
        self._first = None if shape.first is None else shape.first + shape.shared - self._shared
        self._shared_start = (self._prefix[:1] - self._shared).clamp_(min=0)
        self._own_start = torch.maximum(self._prefix, self._lengths - self._own)
        self._steps = torch.arange(
            max(self._shared, self._own), dtype=torch.int32, device=table.device
        )
        self._indices: dict[tuple[int, ...], Tensor] = {}

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        """From [key heads, rows, group, dim] to scores, with the keys as the last axis."""
        own = self._own_scores(query, keys).view(*query.shape[:3], -1)
        if not self._shared:
            return own
        shared = _product(query.flatten(1, 2), self._read_shared(keys).mT)
        return torch.cat([shared.view(*query.shape[:3], -1), own], -1)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """From weights in the shape of the scores, to [key heads, rows, group, dim]."""
        on_shared, on_own = weights.to(values.dtype).split_with_sizes([self._shared, self._own], -1)
        mixed = self._own_mix(on_own, values).view(len(values), -1, values.shape[-1])
        if self._shared:
            mixed.baddbmm_(on_shared.flatten(1, 2), self._read_shared(values))
        return mixed.view(*weights.shape[:3], -1)

    @cached_property
    def mask(self) -> Tensor:
        """[rows, 1, keys]: minus infinity for padding, and for keys outside the window."""
        steps = self._steps
        shared, floors = steps[: self._shared] + self._shared_start, self._lengths - self._window
        outside = (shared >= self._prefix[0]) | (shared < floors[:, None])
        padding = steps[: self._own] >= (self._lengths - self._own_start)[:, None]
        return torch.where(torch.cat([outside, padding], 1), -torch.inf, 0.0)[:, None]

    @cached_property
    def nodes(self) -> tuple[Tensor, Tensor]:
        """The shared nodes, and each row's own. Padding is any computed node, so it is finite."""
        starts = self._places[:1] + self._shared_start, self._places + self._own_start
        shared, own = (
            self._table.index_select(0, (start[:, None] + self._steps[:size]).flatten())
            for size, start in zip((self._shared, self._own), starts, strict=True)
        )
        return shared, own

    def _own_scores(self, query: Tensor, keys: Tensor) -> Tensor:
        own = self._gather(keys, 1).view(-1, self._own, keys.shape[-1])
        return _product(query.flatten(0, 1), own.mT)

    def _own_mix(self, weights: Tensor, values: Tensor) -> Tensor:
        own = self._gather(values, 1).view(-1, self._own, values.shape[-1])
        return torch.bmm(weights.flatten(0, 1), own)

    def _read_shared(self, store: Tensor) -> Tensor:
        if self._first is None:
            return self._gather(store, 0).view(len(store), self._shared, -1)
        return store.narrow(1, self._first, self._shared)

    def _gather(self, store: Tensor, part: int) -> Tensor:
        """One part of `nodes`, for each key head."""
        heads, size, dim = store.shape
        if (heads, size, part) not in self._indices:
            starts = torch.arange(0, heads * size, size, dtype=torch.int32, device=store.device)
            self._indices[heads, size, part] = (starts[:, None] + self.nodes[part]).flatten()
        return store.view(-1, dim).index_select(0, self._indices[heads, size, part])


class SparseBlock(DecodeBlock):
    """Its products copy none of the rows' own keys or values.

    That holds for a cache in fp32, which a CPU's always is.
    """

    def __init__(self, table: Tensor, rows: Tensor, shape: Shape, window: int | None) -> None:
        super().__init__(table, rows, shape, window)
        self._patterns: dict[tuple[int, ...], tuple[Tensor, Tensor, Tensor]] = {}

    def _own_scores(self, query: Tensor, keys: Tensor) -> Tensor:
        heads, _, group, dim = query.shape
        pattern, _, _ = self._pattern(heads, keys.shape[1], group)
        flat = query.view(-1, dim).float(), keys.view(-1, dim).float().T
        scores: Tensor = torch.sparse.sampled_addmm(pattern, *flat).values()
        return scores

    def _own_mix(self, weights: Tensor, values: Tensor) -> Tensor:
        heads, size, dim = values.shape
        _, columns, starts = self._pattern(heads, size, weights.shape[2])
        return functional.embedding_bag(
            columns,
            values.view(-1, dim),
            starts,
            mode="sum",
            per_sample_weights=weights.reshape(-1),
            include_last_offset=True,
        )

    def _pattern(self, heads: int, size: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
        """Zeros in CSR form where a query meets a key; their columns; and where each row starts."""
        if (heads, size, group) not in self._patterns:
            firsts = torch.arange(0, heads * size, size, dtype=torch.int32).view(-1, 1, 1, 1)
            columns = (
                firsts + self.nodes[1].view(self.rows, 1, -1).expand(-1, group, -1)
            ).flatten()
            starts = torch.arange(0, len(columns) + 1, self._own, dtype=torch.int32)
            shape, zeros = (len(starts) - 1, heads * size), torch.zeros(len(columns))
            pattern = torch.sparse_csr_tensor(starts, columns, zeros, shape, check_invariants=False)
            self._patterns[heads, size, group] = pattern, columns, starts
        return self._patterns[heads, size, group]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In fp32: scores rounded to bf16 would part the sampler from the trainer's flash attention."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
