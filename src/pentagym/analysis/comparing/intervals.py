"""What the test tasks can show at best, before any model is run."""

from bisect import bisect_left
from collections.abc import Sequence

from pentagym.rollout.estimates import MOST_GROUPS, Interval, Mean, mean_of


def best_bound(sizes: Sequence[int], *, by_definition: bool) -> float:
    """The smallest margin that a flawless candidate could be shown to be within.

    `sizes` are the conversations of each independent task, or 1 for a live one. The baseline is
    the logged agent on its own turns, or else a live one that is flawless too.
    """
    gaps = ((task, size, 0.0) for task, size in enumerate(sizes) if size)
    return _bound(mean_of(gaps, _limits(by_definition)))


def groups_needed(margin: float, *, by_definition: bool) -> int:
    """The fewest equal tasks whose `best_bound` is within the margin, or else a million."""

    def suffice(count: int) -> bool:
        return _bound(Mean(0.0, count, count, 0.0, count, _limits(by_definition))) <= margin

    return bisect_left(range(MOST_GROUPS), True, key=suffice)


def _limits(by_definition: bool) -> Interval:
    return -1.0, 0.0 if by_definition else 1.0


def _bound(mean: Mean | None) -> float:
    interval = mean and mean.interval()
    return -interval[0] if interval else 1.0
