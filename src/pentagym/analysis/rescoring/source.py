"""The run that is being rescored, as it was when it was opened."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.shares import Share, share_of
from pentagym.rollout import logged
from pentagym.rollout.curation import check_finished
from pentagym.rollout.estimates import TaskStatistics, weighted_mean
from pentagym.rollout.progress import counting
from pentagym.rollout.stored import RolloutIndex, read_run, rollouts_checksum


class Source:
    def __init__(self, path: Path) -> None:
        check_finished(path)
        run = read_run(path)
        self.scored = self.failed = self.unscored = self.largest_group = 0
        self.has_steps = False
        self._by_share: dict[Share, TaskStatistics] = defaultdict(TaskStatistics)
        self._index = RolloutIndex(path)
        try:
            self._survey(path)
        except BaseException:
            self.close()
            raise
        # The new run says which model and tasks its rollouts came from, as the old one does.
        settings, fixed = run["settings"], run["fixed"]
        self.identity = {name: value for name, value in settings.items() if name in fixed}
        self.identity["source_checksum"] = rollouts_checksum(path)
        self.settings = {n: value for n, value in settings.items() if n not in self.identity}
        self.settings["source"] = str(path.resolve())
        if logged.holds_logs(run):
            self.settings["source_kind"] = logged.KIND

    @property
    def mean_reward(self) -> float | None:
        """Weighted, for a mixture, as the new mean is. A reward that only crashed has none."""
        if not self.scored:
            return None
        return weighted_mean([(share.weight, part) for share, part in self._by_share.items()])[0]

    def groups(self) -> Iterator[list[Rollout]]:
        """The samples of one task at one step, for each in turn."""
        return _grouped(self._index)

    def close(self) -> None:
        self._index.close()

    def _survey(self, path: Path) -> None:
        for group in _grouped(counting(self._index, "Reading", len(self._index), "rollouts")):
            rewards = [rollout.reward for rollout in group if rollout.reward is not None]
            self.scored += len(rewards)
            failed = sum(rollout.status.failed for rollout in group)
            self.failed += failed
            self.unscored += len(group) - len(rewards) - failed
            self._by_share[share_of(group[0].task)].add(rewards, sum(r.crashed for r in group))
            self.has_steps |= group[0].step is not None
            self.largest_group = max(self.largest_group, len(group))
        if not self.largest_group:
            raise InputError(f"{path} holds no rollouts.")


def _grouped(rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    return (list(group) for _, group in groupby(rollouts, lambda r: (r.step, r.phase, r.task.id)))
