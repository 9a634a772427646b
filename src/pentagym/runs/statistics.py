"""Means over tasks, and the one confidence interval that every command reports.

A t interval has no width when all values agree, as in 10 of 10, and is too narrow near there.
Wilson's interval fixes that for rewards of 0 or 1, by taking the variance that the values would
have if the mean were at the interval's end. `Mean` does the same for any bounded values: it moves
the mean by supposing that a share of the groups, unseen so far, lies at the end of the range.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, final

Interval = tuple[float, float]
Estimate = tuple[float | None, Interval | None]

TAIL = 0.025
"""The chance that the truth lies beyond one given end of a 95% interval."""
_MAX_GROUPS = 1_000_000


@final
@dataclass(frozen=True)
class Mean:
    """The weighted mean of bounded values that come in independent groups."""

    value: float
    groups: int
    size: float
    """The effective number of groups (Kish)."""
    variance: float
    """Between groups."""
    least_size: float
    """The effective size if everything unseen so far fell on the heaviest groups."""
    limits: Interval
    tail: float = TAIL

    def interval(self) -> Interval | None:
        if self.groups < 2 or not math.isfinite(self.variance):
            return None
        return self._end(self.limits[0]), self._end(self.limits[1])

    def groups_to_clear(self, mark: float) -> int | None:
        """About how many groups like these would put the whole interval on one side of `mark`."""
        groups = max(1, self.groups)
        while (groups := max(groups + 1, int(groups * 1.02))) <= _MAX_GROUPS:
            low, high = (self._end(limit, groups / self.groups) for limit in self.limits)
            if not low < mark <= high:
                return groups
        return None

    def _end(self, limit: float, growth: float = 1.0) -> float:
        """The interval's end on the side of `limit`, if there were `growth` times the groups."""
        size, least_size = self.size * growth, self.least_size * growth
        reach = limit - self.value
        if abs(reach) < 1e-12:
            return limit
        z, t = -NormalDist().inv_cdf(self.tail), t_quantile(round(size) - 1, self.tail)
        spread = math.sqrt(self.variance) / abs(reach)
        seen, unseen = t * t * spread * spread / size, z * z / least_size
        # The positive root of: share^2 = (1 - share) * (seen + share * unseen).
        root = math.sqrt((unseen - seen) ** 2 + 4 * seen * (1 + unseen))
        share = (unseen - seen + root) / (2 * (1 + unseen))
        # A continuity correction. And no share is ruled out that all the groups could have missed.
        share = max(share + spread / size, 1 - math.pow(self.tail, 1 / least_size))
        return limit if share >= 1 else self.value + reach * share


def reward_range(rewards: Iterable[float]) -> Interval:
    """From 0 to 1, widened to include every reward. A crash counts as the lower end."""
    seen = {0.0, 1.0, *rewards}
    return min(seen), max(seen)


def mean_of(values: Iterable[tuple[object, float, float]], limits: Interval) -> Mean | None:
    """The mean of (group, weight, value) triples."""
    grouped = defaultdict(list)
    for group, weight, value in values:
        grouped[group].append((weight, weight * value))
    sums = [tuple(map(math.fsum, zip(*group, strict=True))) for group in grouped.values()]
    return _pooled([_Stratum(w, 1, total / w, total / w * total / w) for w, total in sums], limits)


class _Stratum(NamedTuple):
    """Groups of equal weight, with the sum of their means and the sum of the means' squares."""

    weight: float
    groups: int
    total: float
    squares: float


class TaskStatistics:
    """Running sums of rewards, by task: a task's samples are not independent of each other."""

    def __init__(self) -> None:
        self.tasks = 0
        self.rollouts = 0
        """Scored or crashed."""
        self.limits = reward_range(())
        # The floor is known only at the end, so crashes are summed apart from rewards.
        self._sums: dict[int, list[float]] = defaultdict(lambda: [0.0] * 6)
        self._passes: Counter[tuple[int, int]] = Counter()  # (counted, passed) -> tasks

    def add(self, rewards: list[float], crashes: int = 0) -> None:
        if not (count := len(rewards) + crashes):
            return
        self.tasks += 1
        self.rollouts += count
        self.limits = reward_range([*self.limits, *rewards])
        total, sums = math.fsum(rewards), self._sums[count]
        for at, term in enumerate((1, total, crashes, total * total, total * crashes, crashes**2)):
            sums[at] += term
        self._passes[count, sum(reward >= 1 for reward in rewards)] += 1

    def strata(self, weight: float, floor: float) -> list[_Stratum]:
        """Its tasks as strata, with `weight` for each rollout and `floor` for each crash."""
        return [
            _Stratum(
                weight * count,
                int(tasks),
                (total + floor * crashes) / count,
                (squares + floor * (2 * both + floor * crash_squares)) / count**2,
            )
            for count, (tasks, total, crashes, squares, both, crash_squares) in self._sums.items()
        ]

    def pass_at_k(self) -> dict[int, float]:
        """The chance that at least one of k samples passes."""
        return {k: 1 - self._all_of(k, passing=False) for k in self._ks()}

    def pass_hat_k(self) -> dict[int, float]:
        """The chance that all of k samples pass."""
        return {k: self._all_of(k, passing=True) for k in self._ks()}

    def _ks(self) -> list[int]:
        most = max((scored for scored, _ in self._passes), default=0)
        return sorted({1 << power for power in range(most.bit_length())} | {most} - {0})

    def _all_of(self, k: int, *, passing: bool) -> float:
        """Over the tasks that have k scored or crashed samples or more."""
        chances = [
            (math.comb(passed if passing else scored - passed, k) / math.comb(scored, k), tasks)
            for (scored, passed), tasks in self._passes.items()
            if scored >= k
        ]
        return sum(chance * tasks for chance, tasks in chances) / sum(t for _, t in chances)


def weighted_mean(
    parts: list[tuple[float, TaskStatistics]], limits: Interval | None = None
) -> Estimate:
    """The weighted mean of the parts' means. `limits` are by default those of all the parts."""
    known = [(weight, part) for weight, part in parts if part.rollouts]
    limits = limits or reward_range(end for _, part in known for end in part.limits)
    each = [weight / part.rollouts if len(known) > 1 else 1.0 for weight, part in known]
    by_part = (part.strata(w, limits[0]) for w, (_, part) in zip(each, known, strict=True))
    mean = _pooled([stratum for strata in by_part for stratum in strata], limits)
    return (mean.value, mean.interval()) if mean else (None, None)


def best_bound(sizes: Sequence[int], *, by_definition: bool) -> float:
    """The smallest margin that a flawless candidate could be shown to be within.

    `sizes` are the conversations of each independent task, or 1 for a live one. The baseline is
    the logged agent on its own turns, or else a live one that is flawless too.
    """
    differences = ((task, size, 0.0) for task, size in enumerate(sizes) if size)
    return _bound(mean_of(differences, _limits(by_definition)))


def groups_needed(margin: float, *, by_definition: bool) -> int:
    """The fewest equal tasks whose `best_bound` is within the margin, or else a million."""

    def suffice(count: int) -> bool:
        return _bound(Mean(0.0, count, count, 0.0, count, _limits(by_definition))) <= margin

    return bisect_left(range(_MAX_GROUPS), True, key=suffice)


def t_quantile(freedom: int, tail: float = TAIL) -> float:
    """Student's t quantile, by the Cornish-Fisher series: SciPy is too heavy for one number."""
    if freedom <= 1:
        return 1 / math.tan(math.pi * tail)
    if freedom == 2:
        return (1 - 2 * tail) / math.sqrt(2 * tail * (1 - tail))
    z = -NormalDist().inv_cdf(tail)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**n for n, term in enumerate(terms, 1))


def _pooled(strata: list[_Stratum], limits: Interval) -> Mean | None:
    if not strata:
        return None
    whole = math.fsum(stratum.weight * stratum.groups for stratum in strata)
    mean = math.fsum(stratum.weight * stratum.total for stratum in strata) / whole
    concentration = spread = 0.0
    for weight, groups, total, squares in strata:
        share = weight / whole
        concentration += groups * share * share
        # A large group pulls the mean towards itself, which hides part of its distance from it.
        if share < 1:
            spread += share * share * (squares - mean * (2 * total - groups * mean)) / (1 - share)
    groups = sum(stratum.groups for stratum in strata)
    size = 1 / concentration
    return Mean(mean, groups, size, max(spread, 0.0) * size, min(size, _least_size(strata)), limits)


def _least_size(strata: list[_Stratum]) -> float:
    """How many equal groups would hide as large a loss as these can, when none shows one.

    The loss is largest, for a given chance of showing in no group, where each group above some
    weight has a chance of that weight over its own of not showing it.
    """
    whole = math.fsum(stratum.weight * stratum.groups for stratum in strata)
    groups, logs, heavy, level = 0, math.log(TAIL), 0.0, 0.0
    for stratum in sorted(strata, reverse=True):
        if (share := stratum.weight / whole) <= level:
            break
        groups += stratum.groups
        logs += stratum.groups * math.log(share)
        heavy += stratum.groups * share
        level = math.exp(logs / groups)
    return math.log(TAIL) / math.log1p(groups * level - heavy)


def _limits(by_definition: bool) -> Interval:
    return -1.0, 0.0 if by_definition else 1.0


def _bound(mean: Mean | None) -> float:
    interval = mean and mean.interval()
    return -interval[0] if interval else 1.0
