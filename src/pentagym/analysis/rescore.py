"""Score saved rollouts with a new reward: `pentagym rescore`."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits, check_count
from pentagym.core.status import Status
from pentagym.core.task import Share, Task, share_of
from pentagym.environment.environment import Environment
from pentagym.environment.loading import load_environment
from pentagym.reward.group import needs_group, run_group
from pentagym.reward.scoring import Reward, name_of
from pentagym.rollout.collect import FailureWatch
from pentagym.rollout.fingerprint import describe_reward
from pentagym.rollout.old_scores import describe_changed_checks
from pentagym.rollout.runner import apply_reward
from pentagym.runs.curation import check_finished
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import ROLLOUTS_FILE, RUN_FILE, RolloutIndex, read_run, rollouts_checksum
from pentagym.runs.logs import conversations
from pentagym.runs.media import MEDIA_FOLDER
from pentagym.runs.records import InexactTask
from pentagym.runs.statistics import TaskStatistics, weighted_mean
from pentagym.runs.summary import Summary, Tally
from pentagym.system import threads
from pentagym.system.progress import Progress, counting


@dataclass(frozen=True)
class RescoreSummary(Summary):
    old_mean_reward: float | None
    old_rollouts: int
    old_failed: int
    old_unscored: int
    changed: int
    """How many rollouts have another reward than before, counting one gained or lost."""


def rescore(
    run: str | Path,
    reward: Reward | Environment | str | Path,
    *,
    out: str | Path | None = None,
    concurrency: int = defaults.EVAL_CONCURRENCY,
    limits: Limits | None = None,
    allow_code_change: bool = False,
) -> RescoreSummary:
    """Score a run's rollouts with a reward, or an environment's, into a new run folder.

    The policy is not called, and `run` is only read. The same call on the same `out` resumes it.
    Raises InputError for bad input, such as a reward that reads `rollout.state`.
    """
    check_count(concurrency=concurrency)
    reward, env = _reward_of(reward)
    limits, path = limits or Limits(), Path(run).expanduser()
    target = Path(out).expanduser() if out else None
    if target and target.resolve().is_relative_to(path.resolve()):
        raise InputError(f"Rescoring leaves {path} as it is. Give an --out that is outside it.")
    had_folder, had_run = (bool(target and (target / name).exists()) for name in ("", RUN_FILE))
    with closing(_Source(path)) as source:
        identity = source.identity | describe_reward(reward, env)
        settings = source.settings | {"concurrency": concurrency, "reward_name": name_of(reward)}
        settings |= {"reward_timeout": limits.reward_timeout, "max_failures": limits.max_failures}
        settings |= describe_changed_checks(reward)
        folder = RunFolder(out, "rescore", identity, settings, allow_code_change=allow_code_change)
        try:
            with folder:
                rescoring = _Rescoring(source, reward, folder, limits)
                summary = threads.run_sync(rescoring.run(concurrency))
                folder.save(**asdict(summary))
        except InputError:
            if not had_run:
                _discard(folder.path, keep_folder=had_folder)
            raise
    return summary


class _Source:
    """The run that is being rescored, as it was when it was opened."""

    def __init__(self, path: Path) -> None:
        check_finished(path)
        run = read_run(path)
        self.scored = self.failed = self.unscored = self.largest_group = 0
        self.has_steps = False
        self._by_share: dict[Share, TaskStatistics] = defaultdict(TaskStatistics)
        self._index = RolloutIndex(path)
        try:
            self._read(path)
        except BaseException:
            self.close()
            raise
        # The new run says which model and tasks its rollouts came from, as the old one does.
        settings, fixed = run.settings, run.fixed
        self.identity = {name: value for name, value in settings.items() if name in fixed}
        self.identity["source_checksum"] = rollouts_checksum(path)
        self.settings = {n: value for n, value in settings.items() if n not in self.identity}
        self.settings["source"] = str(path.resolve())
        if conversations.holds_logs(run):
            self.settings["source_kind"] = conversations.KIND

    @property
    def mean_reward(self) -> float | None:
        """Weighted for a mixture, as the new mean is. None if no rollout was scored."""
        if not self.scored:
            return None
        return weighted_mean([(share.weight, part) for share, part in self._by_share.items()])[0]

    def groups(self) -> Iterator[list[Rollout]]:
        """The samples of one task at one step, for each in turn."""
        return _grouped(self._index)

    def close(self) -> None:
        self._index.close()

    def _read(self, path: Path) -> None:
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


class _Rescoring:
    """Writes each rollout of the source to the new folder, with its new score."""

    def __init__(self, source: _Source, reward: Reward, folder: RunFolder, limits: Limits) -> None:
        self._source, self._reward, self._folder, self._limits = source, reward, folder, limits
        # In training a task comes back at later steps, so none is complete before the end.
        self._tally = Tally(0 if source.has_steps else source.largest_group)
        self._watch = FailureWatch(limits.max_failures)
        total = source.scored + source.failed + source.unscored
        self._progress = Progress("Rescoring", total, self._tally.so_far)
        self._saved_failures = {_key(r) for r in folder.index if r.status.failed}
        self._changed = 0

    async def run(self, concurrency: int) -> RescoreSummary:
        source = self._source
        units = source.groups()
        if needs_group(self._reward):
            concurrency = max(1, concurrency // source.largest_group)
        else:
            units = ([rollout] for group in units for rollout in group)
        started = time.perf_counter()
        try:
            with self._progress:
                await threads.run_workers(self._work, units, concurrency)
        finally:
            await threads.close_or_warn(self._reward)
        self._watch.check()
        summary = self._tally.summary(time.perf_counter() - started, str(self._folder.path))
        return RescoreSummary(
            **vars(summary),
            old_mean_reward=source.mean_reward,
            old_rollouts=source.scored,
            old_failed=source.failed,
            old_unscored=source.unscored,
            changed=self._changed,
        )

    async def _work(self, units: Iterator[list[Rollout]]) -> None:
        for unit in units:
            await self._rescore([old for old in unit if _harness_finished(old)])
            self._copy_failures(old for old in unit if not _harness_finished(old))

    async def _rescore(self, olds: list[Rollout]) -> None:
        news = [self._folder.index.scored(old) or self._unscored(old) for old in olds]
        earlier = [new.settled for new in news]
        self._watch.started += len(news)
        await run_group(news, self._score)
        for new, saved in zip(news, earlier, strict=True):
            if not saved:
                self._folder.append(new)
        for old, new, saved in zip(olds, news, earlier, strict=True):
            self._changed += new.reward != old.reward
            self._count(new, earlier=saved)
            self._watch.note(new, earlier=saved)

    def _copy_failures(self, failures: Iterable[Rollout]) -> None:
        for failure in failures:
            if _key(failure) not in self._saved_failures:
                self._folder.append(failure)
            self._count(failure, earlier=True)

    def _unscored(self, old: Rollout) -> Rollout:
        new = _GuardedRollout(**{field.name: getattr(old, field.name) for field in fields(old)})
        new.status = old.ending or old.status
        new.ending = new.score = new.error = None
        new.crashed = False
        return new

    async def _score(self, rollout: Rollout) -> None:
        assert isinstance(rollout, _GuardedRollout)
        if rollout.masked_reply:  # not the model's doing, so it is no crash
            rollout.ending, rollout.status = rollout.status, Status.REWARD_FAILED
            rollout.error = "A secret was masked in its reply, so it cannot be scored again."
            return
        with rollout.guarding():
            await apply_reward(self._reward, rollout, self._limits)

    def _count(self, rollout: Rollout, *, earlier: bool) -> None:
        # Training tasks and held-out tasks may have the same ids.
        task = replace(rollout.task, id=f"{rollout.phase} {rollout.task.id}")
        self._tally.add(replace(rollout, task=task))
        self._progress.advance(earlier=earlier)


def _reward_of(given: Reward | Environment | str | Path) -> tuple[Reward, Environment | None]:
    found = load_environment(given) if isinstance(given, str | Path) else given
    if isinstance(found, Environment):
        return found.reward, found
    if not callable(found):
        raise InputError(f"Give a reward function or an environment, not {given!r}.")
    return found, None


def _harness_finished(rollout: Rollout) -> bool:
    return not rollout.status.failed or rollout.status is Status.REWARD_FAILED


def _key(rollout: Rollout) -> tuple[object, ...]:
    return rollout.step, rollout.phase, rollout.task.id, rollout.sample


def _discard(folder: Path, *, keep_folder: bool) -> None:
    """Remove what a refused reward began, which would pass for a run with fewer rollouts."""
    with suppress(OSError):
        for name in (ROLLOUTS_FILE, RUN_FILE, ".lock"):
            (folder / name).unlink(missing_ok=True)
        if not keep_folder:
            shutil.rmtree(folder / MEDIA_FOLDER, ignore_errors=True)
            folder.rmdir()


class _GuardedRollout(Rollout):
    """Keeps a reward from reading what was not stored, or changed when it was.

    It remembers a refused read, which a reward with `except Exception: return 0` would hide.
    """

    _refusal: InputError | None = None

    @property
    def state(self) -> Any:
        try:
            return super().state
        except InputError as error:
            self._refuse(error)

    @state.setter
    def state(self, value: Any) -> None:
        self._state = value

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Raises, at its end, the InputError of any read that was refused meanwhile."""
        task = self.task
        if isinstance(task, InexactTask):
            self.task = _guarded(task, self._refuse)
        yield
        self.task = task
        if self._refusal:
            raise self._refusal

    def _refuse(self, error: InputError) -> NoReturn:
        self._refusal = error
        raise error


def _guarded(task: InexactTask, refuse: Callable[[InputError], None]) -> Task:
    """The same task, but `refuse` is called when such a value is read."""

    def check(name: str) -> None:
        if name in task.inexact:
            refuse(
                InputError(
                    f"This reward reads the {name} of task {task.id}, which changed when it was "
                    "stored as JSON, as secrets, tuples, sets and keys that are not text do. "
                    "Collect new rollouts with `pentagym eval` instead."
                )
            )

    guard = _GuardedTask(task.prompt, task.answer, task.id, _GuardedData(task.data, check))
    object.__setattr__(guard, "check", check)
    return guard


class _GuardedTask(Task):
    def __getattribute__(self, name: str) -> Any:
        if name in ("answer", "data") and (check := vars(self).get("check")):
            check(name)
        return super().__getattribute__(name)


class _GuardedData(Mapping[str, Any]):
    def __init__(self, data: Mapping[str, Any], check: Callable[[str], None]) -> None:
        self._data, self._check = data, check

    def __getitem__(self, name: str) -> Any:
        self._check(f"data.{name}")
        return self._data[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)
