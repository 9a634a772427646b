"""What a number of independent tasks can show at best, before any model is run."""

from bisect import bisect_left

from pentagym.rollout.estimates import MOST_GROUPS, Mean


def best_bound(groups: int, *, by_definition: bool) -> float:
    """The smallest margin that a flawless candidate could be shown to be within.

    The baseline is the logged agent on its own turns, or else a live one that is flawless too.
    """
    interval = _flawless(groups, by_definition).interval()
    return -interval[0] if interval else 1.0


def groups_needed(margin: float, *, by_definition: bool) -> int:
    """The fewest independent tasks whose `best_bound` is within the margin, or else a million."""
    counts = range(MOST_GROUPS)
    return bisect_left(
        counts, True, key=lambda count: best_bound(count, by_definition=by_definition) <= margin
    )


def _flawless(groups: int, by_definition: bool) -> Mean:
    return Mean(0.0, groups, groups, 0.0, groups, (-1.0, 0.0 if by_definition else 1.0))
