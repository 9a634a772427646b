"""What a set of rollouts comes to, worked out as they stream past."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self

from pentagym.core.errors import InputError
from pentagym.core.limits import check_not_negative
from pentagym.core.rollout import Rollout
from pentagym.core.shares import WHOLE, Share, share_of
from pentagym.rollout.estimates import TaskStatistics, weighted_mean
from pentagym.rollout.logged_turns import logged_turn

_MAX_CAUSES = 20


@dataclass(frozen=True)
class Part:
    """One environment of a mixture."""

    weight: float
    rollouts: int
    failed: int
    mean_reward: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Summary:
    rollouts: int
    """How many were scored."""
    failed: int
    """How many have no reward because something broke. They are in no mean."""
    unscored: int
    """How many were logged without a score. They are in no mean."""
    mean_reward: float | None
    """For a mixture, the weighted mean of its environments' means."""
    interval: tuple[float, float] | None
    """95%, by task, and for logged turns by their logged task. None with fewer than two."""
    tasks: int
    pass_at_k: dict[int, float]
    """A rollout passes with a reward of 1 or more."""
    pass_hat_k: dict[int, float]
    parts: dict[str, float]
    environments: dict[str, Part]
    """Empty but for a mixture."""
    statuses: dict[str, int]
    failures: dict[str, int]
    """Counts by cause."""
    prompt_tokens: int
    completion_tokens: int
    turns_without_usage: int
    cost: float | None
    """None without prices, or where the endpoint did not report every turn's tokens."""
    seconds: float
    """Collection only."""
    out: str


@dataclass(frozen=True)
class Prices:
    """For a million tokens."""

    price_in: float | None = None
    price_out: float | None = None

    def __post_init__(self) -> None:
        for price in (self.price_in, self.price_out):
            check_not_negative(price=price)

    @classmethod
    def of(cls, price: tuple[float, float] | None) -> Self:
        match price:
            case None:
                return cls()
            case (price_in, price_out) if None not in price:
                return cls(price_in, price_out)
        raise InputError(f"A price is two numbers, as in (2.5, 10), not {price!r}.")

    def cost(self, prompt_tokens: int, completion_tokens: int) -> float | None:
        if self.price_in is None or self.price_out is None:
            return None
        return (prompt_tokens * self.price_in + completion_tokens * self.price_out) / 1e6


class Tally:
    """Holds a task only until its `samples` rollouts are in, so memory stays flat."""

    def __init__(self, samples: int) -> None:
        self.scored = self.failed = self.unscored = 0
        self._samples = samples
        self._reward_total = 0.0
        self._open: dict[tuple[Share, str], list[float | None]] = defaultdict(list)
        self._turns: dict[tuple[Share, str], list[float]] = defaultdict(list)
        self._turn_of: dict[tuple[Share, str], str] = {}
        self._statistics = TaskStatistics()
        self._by_share: dict[Share, TaskStatistics] = defaultdict(TaskStatistics)
        self._failed_by_share: Counter[Share] = Counter()
        self._part_totals: dict[str, float] = defaultdict(float)
        self._part_counts: Counter[str] = Counter()
        self._statuses: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._prompt_tokens = self._completion_tokens = self._no_usage = 0

    def add(self, rollout: Rollout) -> None:
        self._statuses[rollout.status.value] += 1
        self._count_tokens(rollout)
        if rollout.score is None and rollout.status.failed:
            self._count_failure(rollout)
        elif rollout.score is None:
            self.unscored += 1
        else:
            self.scored += 1
            self._reward_total += rollout.score.value
            for name, value in rollout.score.parts.items():
                self._part_totals[name] += value
                self._part_counts[name] += 1
        task = share_of(rollout.task), rollout.task.id
        self._open[task].append(rollout.reward)
        if logged := logged_turn(rollout.task):
            self._turn_of[task] = logged.group
        if len(self._open[task]) == self._samples:
            self._close(task)

    def so_far(self) -> str:
        mean = f"{self._reward_total / self.scored:.3f}" if self.scored else "-"
        return f"reward {mean}, {self.failed} failed"

    def summary(self, seconds: float, out: str, prices: Prices | None = None) -> Summary:
        for task in list(self._open):
            self._close(task)
        while self._turns:
            (share, _), rewards = self._turns.popitem()
            self._by_share[share].add(rewards)
        statistics, shares = self._statistics, self._by_share
        mean, interval = weighted_mean([(share.weight, part) for share, part in shares.items()])
        cost = (prices or Prices()).cost(self._prompt_tokens, self._completion_tokens)
        return Summary(
            rollouts=self.scored,
            failed=self.failed,
            unscored=self.unscored,
            mean_reward=mean,
            interval=interval,
            tasks=statistics.tasks,
            pass_at_k=statistics.pass_at_k(),
            pass_hat_k=statistics.pass_hat_k(),
            parts={name: self._part_totals[name] / n for name, n in self._part_counts.items()},
            environments={s.name: self._part(s) for s in sorted(shares) if s is not WHOLE},
            statuses=dict(self._statuses.most_common()),
            failures=dict(self._causes.most_common()),
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            turns_without_usage=self._no_usage,
            cost=None if self._no_usage else cost,
            seconds=seconds,
            out=out,
        )

    def _close(self, task: tuple[Share, str]) -> None:
        share, outcomes = task[0], self._open.pop(task)
        rewards = [reward for reward in outcomes if reward is not None]
        self._statistics.add(rewards)
        self._failed_by_share[share] += len(outcomes) - len(rewards)
        if task in self._turn_of:
            self._turns[share, self._turn_of.pop(task)] += rewards
        else:
            self._by_share[share].add(rewards)

    def _part(self, share: Share) -> Part:
        own, failed = self._by_share[share], self._failed_by_share[share]
        return Part(share.weight, own.rollouts, failed, own.mean(), own.interval())

    def _count_tokens(self, rollout: Rollout) -> None:
        for turn in rollout.turns:
            if turn.usage is None:
                self._no_usage += 1
            else:
                self._prompt_tokens += turn.usage.prompt_tokens
                self._completion_tokens += turn.usage.completion_tokens

    def _count_failure(self, rollout: Rollout) -> None:
        self.failed += 1
        cause = f"{rollout.status}: {rollout.error}"
        known = cause in self._causes or len(self._causes) < _MAX_CAUSES
        self._causes[cause if known else "other causes"] += 1
