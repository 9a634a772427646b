"""What each step trains on, and at what rate. Both follow from the seed and the step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import TypeVar

from pentagym.core.task import Share, Task, interleave, share_of

T = TypeVar("T")

_WARM_UP_SHARE, _DECAY_SHARE = 0.05, 0.6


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


def token_batches(sizes: Sequence[int], tokens: int, seed: int) -> Iterator[list[int]]:
    """Batches of positions whose `sizes` add up to `tokens` on average, from shuffled epochs."""
    batch: list[int] = []
    room = tokens = min(tokens, sum(sizes))
    for at in _epochs(range(len(sizes)), seed):
        if batch and sizes[at] > 2 * room:
            yield batch
            # What a batch is over or under comes off the next, so that a pass has a known length.
            batch, room = [], room + tokens
        batch.append(at)
        room -= sizes[at]


def lr_factor(step: int, steps: int) -> float:
    """A linear warm-up, a constant stretch, and a linear decay to zero. Steps count from 1."""
    warming, decaying = step / (_WARM_UP_SHARE * steps + 1), (steps + 1 - step) / steps
    return min(1.0, warming, decaying / _DECAY_SHARE) if steps > 1 else 1.0


def _epochs(items: Sequence[T], seed: int) -> Iterator[T]:
    for epoch in count():
        yield from Random(f"{seed}/{epoch}").sample(items, len(items))
