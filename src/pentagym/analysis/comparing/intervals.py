"""A 95% interval for the mean of bounded values that come in groups.

A t interval has no width when all values agree, as in 10 of 10, and is too narrow near there.
Wilson's interval mends that for rewards of 0 or 1, by taking the variance that the values would
have if the mean were at the interval's end. Here the same is done for any values: the mean is moved
by supposing that a share of the groups, unseen so far, lies at the end of the range.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pentagym.analysis.comparing.results import Interval
from pentagym.rollout.estimates import Z, t_quantile

_MOST_GROUPS = 1_000_000


@dataclass(frozen=True)
class Mean:
    value: float
    groups: int
    size: float
    """How many groups of equal size they are worth (Kish)."""
    variance: float
    """Between such groups."""
    limits: Interval

    def interval(self) -> Interval | None:
        return None if self.groups < 2 else (self._end(self.limits[0]), self._end(self.limits[1]))

    def groups_to_clear(self, mark: float) -> int | None:
        """About how many groups like these would put the whole interval on one side of `mark`."""
        groups = max(2, self.groups)
        while (groups := math.ceil(groups * 1.02)) <= _MOST_GROUPS:
            grown = replace(self, size=self.size * groups / self.groups)
            if not grown._end(self.limits[0]) < mark <= grown._end(self.limits[1]):
                return groups
        return None

    def _end(self, limit: float) -> float:
        reach = limit - self.value
        if abs(reach) < 1e-12:
            return limit
        t = t_quantile(max(1, round(self.size) - 1))
        seen, unseen = t * t * self.variance / (self.size * reach * reach), Z * Z / self.size
        # The positive root of: share^2 = (1 - share) * (seen + share * unseen).
        root = math.sqrt((unseen - seen) ** 2 + 4 * seen * (1 + unseen))
        return self.value + reach * (unseen - seen + root) / (2 * (1 + unseen))


def mean_of(values: Iterable[tuple[str, float]], limits: Interval) -> Mean | None:
    """From pairs of a group and a value. Every value weighs the same."""
    grouped: dict[str, list[float]] = {}
    for group, value in values:
        grouped.setdefault(group, []).append(value)
    if not grouped:
        return None
    count = sum(map(len, grouped.values()))
    mean = math.fsum(value for group in grouped.values() for value in group) / count
    shares = [(len(g) / count, math.fsum(g) / len(g) - mean) for g in grouped.values()]
    size = 1 / math.fsum(share * share for share, _ in shares)
    # A large group pulls the mean towards itself, which hides part of its distance from it.
    spread = math.fsum((share * gap) ** 2 / (1 - share) for share, gap in shares if share < 1)
    return Mean(mean, len(grouped), size, spread * size, limits)
