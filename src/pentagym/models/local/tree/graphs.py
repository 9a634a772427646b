"""Decode steps of fixed shapes, replayed as CUDA graphs: a step is thousands of small kernels."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pentagym.core.errors import describe
from pentagym.models.local.tree.cache import NodeCache
from pentagym.models.local.tree.decode import DecodeStep
from pentagym.models.local.tree.forward import Stack
from pentagym.models.local.tree.layer_state import NewNodes

# A capture costs a few steps, so it waits until a shape has lasted that long.
_EAGER_STEPS = 3


class DecodeGraphs:
    """A graph for each shape. Other devices than CUDA run the same padded steps eagerly."""

    def __init__(self, device: torch.device) -> None:
        self.replayed = 0
        self._captures = device.type == "cuda"
        self.release()

    def release(self) -> None:
        self._graphs: dict[Hashable, Callable[..., Tensor]] = {}
        self._seen: Counter[Hashable] = Counter()
        self._addresses: Hashable = None
        self._pool: Any = None

    def forward(
        self,
        stack: Stack,
        step: DecodeStep,
        cache: NodeCache,
        ids: Tensor,
        positions: Tensor,
        nodes: NewNodes,
    ) -> Tensor:
        """Padding repeats the last row, and writes its keys past the end of the cache."""
        count, rows = ids.shape[-1], step.rows.shape[1]
        cache.make_room(rows)
        addresses = cache.addresses, step.table.data_ptr(), step.table.shape
        if addresses != self._addresses:
            self.release()
            self._addresses = addresses
        steps = torch.arange(rows, device=ids.device)
        padded = steps.clamp(max=count - 1)
        inputs = ids[..., padded], positions[..., padded], step.rows, steps + cache.size

        def run(ids: Tensor, positions: Tensor, rows: Tensor, places: Tensor) -> Tensor:
            with cache.writing_at(places):
                return stack(ids, positions, nodes.decoding(replace(step, rows=rows)))

        key = step.shapes, inputs[1].shape
        self._seen[key] += 1
        if self._captures and self._seen[key] > _EAGER_STEPS and key not in self._graphs:
            self._capture(key, run, inputs)
        self.replayed += key in self._graphs
        return self._graphs.get(key, run)(*inputs)[:count]

    def _capture(
        self, key: Hashable, run: Callable[..., Tensor], inputs: tuple[Tensor, ...]
    ) -> None:
        """Running a step twice does no harm: it writes the same keys to the same places."""
        inputs = tuple(each.clone() for each in inputs)
        try:
            expected = _without_syncs(partial(run, *inputs))
            graph = torch.cuda.CUDAGraph()
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                outputs = run(*inputs)
            graph.replay()
            if not (outputs - expected).norm() <= 0.02 * expected.norm():
                raise ArithmeticError("a replay gave other results than the step itself")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # any model code may run here; whatever it is, eager still works
            cause = describe(error).partition("\n")[0]
            logging.getLogger("pentagym").warning("Decoding without CUDA graphs: %s", cause)
            self._captures = False
            return

        def replay(*values: Tensor) -> Tensor:
            for static, value in zip(inputs, values, strict=True):
                static.copy_(value)
            graph.replay()
            return outputs

        self._graphs[key] = replay


def _without_syncs(run: Callable[[], Tensor]) -> Tensor:
    """Raise if the step reads a value back, as routing to experts may. A capture would break."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return run()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
