"""The run that is being rescored, as it was when it was opened."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout, Stop
from pentagym.core.status import Status
from pentagym.rollout.stored import ROLLOUTS_FILE, RolloutIndex, read_run

_ENDINGS: dict[Stop, Status] = {
    "end": Status.FINISHED,
    "token_limit": Status.OUT_OF_TOKENS,
    "context_limit": Status.OUT_OF_CONTEXT,
}


class Source:
    def __init__(self, path: Path) -> None:
        run = read_run(path)
        self.scored = self.failed = self.largest_group = self._most_turns = 0
        self.has_steps = False
        self._reward_total = 0.0
        self._index = RolloutIndex(path)
        try:
            self._survey(path)
        except BaseException:
            self.close()
            raise
        # The new run says which model and tasks its rollouts came from, as the old one does.
        settings, fixed = run.get("settings", {}), run.get("fixed", ())
        self.identity = {name: value for name, value in settings.items() if name in fixed}
        self.identity["source_checksum"] = _checksum(path / ROLLOUTS_FILE)
        self.settings = {n: value for n, value in settings.items() if n not in self.identity}
        self.settings["source"] = str(path.resolve())

    @property
    def mean_reward(self) -> float | None:
        return self._reward_total / self.scored if self.scored else None

    def groups(self) -> Iterator[list[Rollout]]:
        """The samples of one task at one step, for each in turn."""
        return (list(g) for _, g in groupby(self._index, lambda r: (r.step, r.phase, r.task.id)))

    def ending(self, rollout: Rollout) -> Status:
        """How the policy ended, which the status does not say once the reward has failed."""
        if rollout.status is not Status.REWARD_FAILED:
            return rollout.status
        if rollout.turns and not rollout.tail:
            return _ENDINGS[rollout.turns[-1].stop]
        # Both limits leave messages unanswered. The turn limit leaves only tool results, and no
        # rollout of the run gets past it.
        only_results = all(message.role == "tool" for message in rollout.tail)
        if rollout.turns and only_results and len(rollout.turns) == self._most_turns:
            return Status.OUT_OF_TURNS
        return Status.OUT_OF_CONTEXT

    def close(self) -> None:
        self._index.close()

    def _survey(self, path: Path) -> None:
        for group in self.groups():
            rewards = [rollout.reward for rollout in group if rollout.reward is not None]
            self.scored += len(rewards)
            self.failed += len(group) - len(rewards)
            self._reward_total += sum(rewards)
            self.has_steps |= group[0].step is not None
            self.largest_group = max(self.largest_group, len(group))
            self._most_turns = max(self._most_turns, *(len(rollout.turns) for rollout in group))
        if not self.largest_group:
            raise InputError(f"{path} holds no rollouts.")


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
