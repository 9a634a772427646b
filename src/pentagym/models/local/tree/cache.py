"""The sampler's cache of a token tree: keys, values, final hidden states and recurrent states."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_FIRST_SIZE = 4096
_HIDDEN = "hidden"


class NodeCache:
    def __init__(self) -> None:
        self.size = 0
        """Nodes that are complete. A forward pass writes just after them."""
        self.kept: list[int] = []
        self._stores: dict[Hashable, Tensor] = {}  # each [heads, capacity, dim]
        self._states: dict[Hashable, Tensor] = {}  # each [slots, ...]
        self._slots: dict[int, int] = {}  # by node, the least recently used first
        self._readable: dict[int, int] = {}  # the slots as they were before this pass
        self._written: list[int] = []
        self._passed: set[int] = set()
        self._places: Tensor | None = None

    @property
    def node_bytes(self) -> int:
        return sum(store[:, 0].nbytes for store in self._stores.values())

    @property
    def state_bytes(self) -> int:
        """What all layers' recurrent states take for one node."""
        return sum(store[0].nbytes for store in self._states.values())

    @property
    def has_scans(self) -> bool:
        """Whether any state is a matrix for each head. A convolution's is a few rows."""
        return any(store.ndim > 3 for store in self._states.values())

    @property
    def addresses(self) -> Hashable:
        """Where the tensors lie, which a CUDA graph relies on."""
        return tuple((store.data_ptr(), store.shape[1]) for store in self._stores.values())

    def append(self, name: Hashable, states: Tensor) -> Tensor:
        end = self.size + states.shape[1]
        store = self._stores[name] = self._grown(self._stores.get(name, states[:, :0]), end)
        if self._places is None:
            store[:, self.size : end] = states
        else:
            store.index_copy_(1, self._places, states)
        return store

    def make_room(self, count: int) -> None:
        for name, store in self._stores.items():
            self._stores[name] = self._grown(store, self.size + count)

    @contextmanager
    def writing_at(self, places: Tensor) -> Iterator[None]:
        """The new nodes' numbers as a tensor, so that a CUDA graph can be given others."""
        self._places = places
        try:
            yield
        finally:
            self._places = None

    def _grown(self, store: Tensor, end: int) -> Tensor:
        if store.shape[1] >= end:
            return store
        # Growing in big strides makes copies rare.
        grown = store.new_empty(len(store), max(_FIRST_SIZE, end * 3 // 2), store.shape[2])
        kept = min(self.size, store.shape[1])
        grown[:, :kept] = store[:, :kept]
        return grown

    def finish(self, hidden: Tensor) -> None:
        """End a forward pass. Keeping hidden states lets a later job start from any node."""
        self.append(_HIDDEN, hidden[None])
        self.size += len(hidden)

    def hidden(self, nodes: list[int]) -> Tensor:
        store = self._stores[_HIDDEN][0]
        return store.index_select(0, _index(nodes, store))

    def has_state(self, node: int) -> bool:
        return node in self._slots

    def pass_by(self, node: int) -> None:
        """A reply goes on from this node, so its state will not be needed after the next pass."""
        self._passed.add(node)

    def reserve(self, kept: Iterable[int], needed: Collection[int], limit: int) -> None:
        """Find slots for the states of `kept`, which the next `remember` calls fill.

        Past `limit` states, the least recently used are dropped, but never those `needed`.
        """
        self.kept, self._readable = sorted(kept), dict(self._slots)
        passed = self._passed.difference(needed)
        self._passed -= passed
        spare = [node for node in self._slots if node not in needed and node not in passed]
        held = [node for node in self._slots if node in needed]
        room = max(0, limit - len(self.kept) - len(held))
        self._slots = {node: self._slots[node] for node in spare[::-1][:room][::-1] + held}
        free = set(range(len(self._slots) + len(self.kept))).difference(self._slots.values())
        self._written = sorted(free)[: len(self.kept)]
        self._slots.update(zip(self.kept, self._written, strict=True))

    def recall(self, name: Hashable, nodes: list[int]) -> Tensor:
        store = self._states[name]
        return store.index_select(0, _index([self._readable[node] for node in nodes], store))

    def remember(self, name: Hashable, states: Tensor) -> None:
        end, store = self._written[-1] + 1, self._states.get(name)
        if store is None or len(store) < end:
            grown = states.new_empty(end * 5 // 4, *states.shape[1:])
            if store is not None:
                grown[: len(store)] = store
            store = self._states[name] = grown
        store.index_copy_(0, _index(self._written, store), states)

    def copy_state(self, node: int, target: "NodeCache") -> None:
        """Copy a node's state to the one slot that `target` has reserved."""
        for name, store in self._states.items():
            target.remember(name, store[self._slots[node]][None])

    def prefix(self, path: Sequence[int]) -> "NodeCache":
        """A cache of this path alone, whose last node must have a state."""
        alone = NodeCache()
        if path:
            for name, store in self._stores.items():
                alone.append(name, store.index_select(1, _index(path, store)))
            alone.size = len(path)
            alone.reserve([len(path) - 1], (), 1)
            self.copy_state(path[-1], alone)
        return alone

    def fill(self, size: int) -> None:
        """Take the nodes up to `size` as complete, with zeros. That is good only for timing."""
        for name, store in list(self._stores.items()):
            self.append(name, store.new_zeros(len(store), size - self.size, store.shape[2]))
        for name, store in list(self._states.items()) if self.kept else ():
            self.remember(name, store.new_zeros(len(self.kept), *store.shape[1:]))
        self.size = size

    def keep(self, nodes: list[int]) -> None:
        """Renumber: `nodes` become 0, 1, 2 and so on, and the rest are dropped."""
        index = torch.tensor(nodes, dtype=torch.long)
        for store in self._stores.values():
            store[:, : len(nodes)] = store.index_select(1, index.to(store.device))
        renumbered = {old: new for new, old in enumerate(nodes)}
        self._slots = {renumbered[n]: slot for n, slot in self._slots.items() if n in renumbered}
        self._passed, self.size = set(), len(nodes)


def _index(values: Sequence[int], store: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=store.device)
