"""The KV cache of a token tree, with the final hidden states, stored by node number."""

import torch
from torch import Tensor

_FIRST_SIZE = 4096


class NodeCache:
    def __init__(self) -> None:
        self.size = 0
        """Nodes that are complete. A forward pass writes just after them."""
        self._stores: dict[tuple[str, int], Tensor] = {}  # each [heads, capacity, dim]

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._write(("key", layer), key), self._write(("value", layer), value)

    def finish(self, hidden: Tensor) -> None:
        """End a forward pass. Keeping hidden states lets a later job start from any node."""
        self._write(("hidden", 0), hidden[None])
        self.size += len(hidden)

    def hidden(self, nodes: list[int]) -> Tensor:
        return self._stores["hidden", 0][0, nodes]

    def fill(self, size: int) -> None:
        """Take the nodes up to `size` as complete, with zeros. That is good only for timing."""
        for name, store in list(self._stores.items()):
            self._write(name, store.new_zeros(len(store), size - self.size, store.shape[2]))
        self.size = size

    def keep(self, nodes: list[int]) -> None:
        """Renumber: `nodes` become 0, 1, 2 and so on, and the rest are dropped."""
        index = torch.tensor(nodes, dtype=torch.long)
        for store in self._stores.values():
            store[:, : len(nodes)] = store.index_select(1, index.to(store.device))
        self.size = len(nodes)

    def _write(self, name: tuple[str, int], states: Tensor) -> Tensor:
        heads, count, dim = states.shape
        end, store = self.size + count, self._stores.get(name)
        if store is None or store.shape[1] < end:
            # Growing in big strides makes copies rare.
            grown = states.new_empty(heads, max(_FIRST_SIZE, end * 3 // 2), dim)
            if store is not None:
                grown[:, : self.size] = store[:, : self.size]
            store = self._stores[name] = grown
        store[:, self.size : end] = states
        return store[:, :end]
