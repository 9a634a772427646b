"""Statistics over tasks. A task's samples are not independent, so the task is the unit."""

import math
from collections import Counter
from statistics import NormalDist

Estimate = tuple[float | None, tuple[float, float] | None]

Z = NormalDist().inv_cdf(0.975)
_T_FEW = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447}


class TaskStatistics:
    """Takes each task's rewards once, and keeps only sums."""

    def __init__(self) -> None:
        self.tasks = 0
        self.rollouts = 0
        self._binary = True
        self._origin = 0.0  # sums are taken about the first reward, which keeps their precision
        self._total = self._total_squared = self._total_by_count = self._count_squared = 0.0
        self._passes: Counter[tuple[int, int]] = Counter()  # (scored, passed) -> tasks

    def add(self, rewards: list[float]) -> None:
        if not rewards:
            return
        if not self.tasks:
            self._origin = rewards[0]
        count, total = len(rewards), math.fsum(reward - self._origin for reward in rewards)
        self.tasks += 1
        self.rollouts += count
        self._total += total
        self._total_squared += total * total
        self._total_by_count += total * count
        self._count_squared += count * count
        self._binary = self._binary and all(reward in (0, 1) for reward in rewards)
        self._passes[count, sum(reward >= 1 for reward in rewards)] += 1

    def mean(self) -> float | None:
        if not self.rollouts:
            return None
        return (self._origin * self.rollouts + self._total) / self.rollouts

    def interval(self) -> tuple[float, float] | None:
        """95%, from the variance between tasks.

        For rewards of 0 or 1 it is Wilson's, which does not shrink to nothing when all agree.
        """
        mean = self.mean()
        if mean is None or self.tasks < 2:
            return None
        variance, t = self._variance(), t_quantile(self.tasks - 1)
        if not self._binary:
            return mean - t * math.sqrt(variance), mean + t * math.sqrt(variance)
        spread = mean * (1 - mean)
        size = spread / max(variance, spread / self.rollouts) if spread else self.tasks
        centre = (mean + t * t / (2 * size)) / (1 + t * t / size)
        half = t * math.sqrt(spread / size + t * t / (4 * size * size)) / (1 + t * t / size)
        return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))

    def pass_at_k(self) -> dict[int, float]:
        """The chance that at least one of k samples passes."""
        return {k: 1 - self._all_of(k, passing=False) for k in self._ks()}

    def pass_hat_k(self) -> dict[int, float]:
        """The chance that all of k samples pass."""
        return {k: self._all_of(k, passing=True) for k in self._ks()}

    def _variance(self) -> float:
        mean = self._total / self.rollouts
        squares = self._total_squared - 2 * mean * self._total_by_count
        squares += mean * mean * self._count_squared
        return max(0.0, squares) / self.rollouts**2 * self.tasks / (self.tasks - 1)

    def _ks(self) -> list[int]:
        most = max((scored for scored, _ in self._passes), default=0)
        return sorted({1 << power for power in range(most.bit_length())} | {most} - {0})

    def _all_of(self, k: int, *, passing: bool) -> float:
        """Over the tasks that have k scored samples or more."""
        chances = [
            (math.comb(passed if passing else scored - passed, k) / math.comb(scored, k), tasks)
            for (scored, passed), tasks in self._passes.items()
            if scored >= k
        ]
        return sum(chance * tasks for chance, tasks in chances) / sum(t for _, t in chances)


def weighted_mean(parts: list[tuple[float, TaskStatistics]]) -> Estimate:
    """The mean of independent means, with their intervals' arms added in quadrature."""
    known = [(w, mean, s.interval()) for w, s in parts if (mean := s.mean()) is not None]
    if len(known) < 2:
        return known[0][1:] if known else (None, None)
    total = sum(weight for weight, _, _ in known)
    mean = sum(weight * value for weight, value, _ in known) / total
    arms = [(w * (value - ends[0]), w * (ends[1] - value)) for w, value, ends in known if ends]
    if len(arms) < len(known):
        return mean, None
    below, above = (math.hypot(*side) / total for side in zip(*arms, strict=True))
    return mean, (mean - below, mean + above)


def t_quantile(freedom: int) -> float:
    """Student's 97.5% point, by the Cornish-Fisher series: SciPy is too heavy for one number."""
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
    )
    return _T_FEW.get(freedom) or Z + sum(t / freedom**n for n, t in enumerate(terms, 1))
