"""Which tasks each step trains on. It follows from the seed, so resuming needs no state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import TypeVar

from pentagym.core.shares import Share, interleave, share_of
from pentagym.core.task import Task

T = TypeVar("T")


def schedule(tasks: Iterable[Task], per_step: int, seed: int) -> Iterator[list[Task]]:
    """Steps without end, from shuffled epochs. No step holds a task twice."""
    pools: dict[Share, list[Task]] = defaultdict(list)
    for task in tasks:
        pools[share_of(task)].append(task)
    size = min(per_step, sum(map(len, pools.values())))
    step: dict[str, Task] = {}
    for task in interleave({share: _epochs(pool, seed) for share, pool in pools.items()}):
        step[task.id] = task
        if len(step) == size:
            yield list(step.values())
            step = {}


def index_batches(total: int, size: int, seed: int) -> Iterator[list[int]]:
    """Batches of positions below `total`, without end, from shuffled epochs."""
    positions = _epochs(range(total), seed)
    while True:
        yield list(islice(positions, min(size, total)))


def _epochs(items: Sequence[T], seed: int) -> Iterator[T]:
    for epoch in count():
        yield from Random(f"{seed}/{epoch}").sample(items, len(items))
