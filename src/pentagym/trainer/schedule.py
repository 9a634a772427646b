"""Which tasks each step trains on. It follows from the seed, so resuming needs no state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from random import Random

from pentagym.core.shares import Share, interleave, share_of
from pentagym.core.task import Task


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


def _epochs(tasks: list[Task], seed: int) -> Iterator[Task]:
    for epoch in count():
        yield from Random(f"{seed}/{epoch}").sample(tasks, len(tasks))
