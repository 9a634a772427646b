"""Filter a run's conversations for training, and split them into train and held-out sides."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from math import ceil
from pathlib import Path
from random import Random
from typing import Any, Literal, get_args

from pentagym.core.errors import InputError, unknown
from pentagym.core.messages import ToolSpec, text_with_hashes
from pentagym.core.rollout import Rollout
from pentagym.core.settings import LogFilters
from pentagym.runs.index import ROLLOUTS_FILE, read_rollouts, read_run, rollouts_checksum
from pentagym.runs.logs import conversations, targets
from pentagym.runs.logs.call_types import KnownTypes, system_text, turn_types
from pentagym.runs.logs.repeats import Repeats, compare_ids, numbered_texts, words
from pentagym.runs.logs.targets import ScoreRange, turn_scores

Side = Literal["train", "validation", "calibration", "test"]
_Classified = tuple[Rollout, Side, str | None, bool]
"""A conversation, its side, why it is left out, and whether that is for its score."""

OTHER_TYPE = "of another call type"
REPEATS_TEST = "a repeat of a test task"

# A share of the tasks, up to a number past which more would only slow evaluation down. They are
# fixed, so that every command holds the same tasks out of one run.
_HELD_OUT: dict[Side, tuple[float, int]] = {
    "test": (0.2, 1000),
    "validation": (0.1, 200),
    "calibration": (0.2, 1500),
}
CALIBRATION_SHARE, MAX_CALIBRATION = _HELD_OUT["calibration"]
_MANY_REPEATS = 10
_MAX_BYTES_IN_MEMORY = 64_000_000


@dataclass(frozen=True)
class Curation(LogFilters):
    """Applies the filters. `min_reward` replaces the rule for known failures."""

    def exclusion_reason(self, rollout: Rollout) -> str | None:
        """Why the conversation is left out whatever its score, or None."""
        if rollout.status.failed:
            return "failed"
        if is_training_evaluation(rollout):
            return "a training run's held-out task"
        if not rollout.turns:
            return "no assistant turn"
        if _is_all_distilled(rollout):
            return targets.DISTILLED
        if self.call_type is not None and self.call_type not in turn_types(rollout):
            return OTHER_TYPE
        if self.max_logged_turns is not None and len(rollout.turns) > self.max_logged_turns:
            return f"more than {self.max_logged_turns} turns"
        return "has an error" if self.drop_errors and _has_error(rollout) else None

    def failure(self, reward: float | None, scores: ScoreRange) -> str | None:
        """Why this score marks a failure, or None."""
        if self.min_reward is None or reward is None:
            return scores.failure(reward)
        return f"reward below {self.min_reward:g}" if reward < self.min_reward else None


@dataclass(frozen=True)
class HoldOut:
    """What `distill` asks of the split beyond a validation and a test side."""

    min_calibration: int | None = None
    """A calibration side is taken from the training tasks if it would have this many."""
    seen: frozenset[int] = frozenset()
    """The `conversation_digest`s that the starting model was trained or chosen on."""
    newest: bool = False
    """The test tasks are the latest ones, where the logs have times."""


_USUAL = HoldOut()


class Curated:
    """A run's conversations, filtered and split. A large run's are read from disk each time.

    Repeats of a task come with one task id, though they may have been stored with several.
    """

    def __init__(
        self,
        run: str | Path,
        curation: Curation,
        side_of: Callable[[Rollout], Side] | None = None,
        test: str | Path | None = None,
        hold_out: HoldOut = _USUAL,
    ) -> None:
        """`side_of` replaces the split by task. `test` is a run folder that is the test side."""
        self.run, self.curation = Path(run).expanduser(), curation
        self.test = None if test is None else Path(test).expanduser()
        self.own_test, self.hold_out = self.test is not None, hold_out
        _check_trainable(self.run)
        if self.test is not None:
            check_finished(self.test)
        self._tools = current_tools(self.run)
        self._split = Split(self.run, self.test, side_of, hold_out)
        self.side_of = self._split.side_of
        self.tasks = self._split.tasks_to_split
        self.warnings = [] if side_of else list(_imbalance_warnings(self._split.sizes))
        self.left_out: Counter[str] = Counter()
        self.counts: Counter[Side] = Counter()
        self._in_memory: list[_Classified] | None = None
        if _stored_bytes(self.run, self.test) <= _MAX_BYTES_IN_MEMORY:
            self._in_memory = list(self._classified("train", "test"))
        for _, side, reason, _ in self._classified("train", "test"):
            if reason:
                self.left_out[reason] += 1
            else:
                self.counts[side] += 1
        if not self.counts["train"]:
            self._check_call_type()
            raise InputError(
                " ".join([f"{self.run} has nothing to train on: {self.tally()}.", *self._advice()])
                + (" A conversation is held out if it opens like a held-out task." * bool(side_of))
            )

    def conversations(self, side: Side) -> Iterator[Rollout]:
        return (r for r, s, reason, _ in self._classified(side) if s == side and not reason)

    def failures(self, side: Side) -> Iterator[Rollout]:
        """The conversations that are left out only for their score."""
        return (r for r, s, _, failed in self._classified(side) if s == side and failed)

    def with_failures(self) -> Iterator[tuple[Rollout, Side, bool]]:
        """In one pass: the `conversations` and `failures` of every side, and which failed."""
        classified = self._classified("train", "test")
        return ((r, side, failed) for r, side, reason, failed in classified if failed or not reason)

    def stored_on(self, side: Side) -> Iterator[Rollout]:
        """The run's conversations of a side, unfiltered, and under the ids that it stores."""
        for rollout in read_rollouts(self.run):
            if (named := self._split.named(rollout)) and self.side_of(named) == side:
                yield rollout

    def sample(self, side: Side, limit: int | None) -> Iterator[Rollout]:
        """`limit` conversations, or all if there are fewer, evenly spread and always the same.

        Those of a run that is held in memory are shuffled, so that the first few are a sample too.
        """
        if not limit:
            return self.conversations(side)
        random = Random(0)
        wanted = _stratified_positions(self.counts[side], min(limit, self.counts[side]), random)
        chosen = (each for at, each in enumerate(self.conversations(side)) if at in wanted)
        return chosen if self._in_memory is None else iter(random.sample([*chosen], len(wanted)))

    def objections(self, rollout: Rollout) -> list[str | None]:
        """For each turn, why its reply is neither a target nor an answer key, or None."""
        scale = self._split.turn_scores
        reasons = targets.objections(
            rollout, self._tools, lambda score: self.curation.failure(score, scale)
        )
        if (chosen := self.curation.call_type) is None:
            return reasons
        pairs = zip(turn_types(rollout), reasons, strict=True)
        return [reason if kind == chosen else OTHER_TYPE for kind, reason in pairs]

    def describe(self) -> dict[str, Any]:
        """What a resumed run must agree on."""
        checksums = {"conversations": rollouts_checksum(self.run)}
        if self.test is not None:
            checksums["test_conversations"] = rollouts_checksum(self.test)
        return checksums | asdict(self.curation)

    def tally(self) -> str:
        return tally(self.counts, self.left_out)

    def _classified(self, *sides: Side) -> Iterator[_Classified]:
        """Yields at least the conversations of these sides, and perhaps others."""
        if self._in_memory is not None:
            yield from self._in_memory
            return
        for rollout, of_test in self._read(sides):
            side, reason = self.side_of(rollout), self.curation.exclusion_reason(rollout)
            if self.own_test and side == "test" and not of_test:
                reason = reason or REPEATS_TEST
            if rollout.reward is None and self.curation.min_reward is not None and not of_test:
                reason = reason or "not scored"
            failure = None if reason else self.curation.failure(rollout.reward, self._split.scores)
            yield rollout, side, reason or failure, bool(failure)

    def _read(self, sides: tuple[Side, ...]) -> Iterator[tuple[Rollout, bool]]:
        folders = [] if self.own_test and sides == ("test",) else [(self.run, False)]
        folders += [(self.test, True)] if self.test is not None and "test" in sides else []
        for folder, of_test in folders:
            for rollout in read_rollouts(folder):
                if named := self._split.named(rollout, of_test=of_test):
                    yield named, of_test

    def _check_call_type(self) -> None:
        if (chosen := self.curation.call_type) is not None:
            known = Counter(kind for r in read_rollouts(self.run) for kind in turn_types(r))
            if chosen not in known:
                raise InputError(unknown("call type", chosen, dict(known.most_common(50))))

    def _advice(self) -> Iterator[str]:
        yield from self.warnings
        if any("known failure" in reason for reason in self.left_out):
            yield "If those scores do not mean failure, give the lowest good one as --min-reward."


class Split:
    """Every conversation's task and side. No filter moves a task from one side to another."""

    def __init__(
        self,
        run: Path,
        test: Path | None = None,
        side_of: Callable[[Rollout], Side] | None = None,
        hold_out: HoldOut = _USUAL,
    ) -> None:
        # Replies keep their logged scores when a conversation is rescored, on whatever scale.
        self.scores, self.turn_scores = ScoreRange(), ScoreRange()
        self._types = KnownTypes()
        self._folders = [run] if test is None else [run, test]
        self._by_text = side_of is None and conversations.holds_logs(read_run(run))
        self._side_of = side_of
        keys, ids, facts = self._read(hold_out)
        tested = {id for key, id in zip(keys, ids, strict=True) if key[0]}
        seen = {id for id, (is_seen, _) in zip(ids, facts, strict=True) if is_seen}
        latest = dict(sorted(zip(ids, (time for _, time in facts), strict=True)))
        sides: list[Side] = ["validation"] if test else ["test", "validation"]
        self.tasks_to_split = len(free := set(ids) - tested - seen)
        held = _hold_out(free, sides, hold_out.min_calibration, latest)
        self._sides: dict[str, Side] = held | dict.fromkeys(tested, "test")
        self.sizes = Counter[str]()
        self._tasks: dict[tuple[Any, ...], tuple[str, int]] = {}
        for key, id in zip(keys, ids, strict=True):
            self._tasks[key] = id, self.sizes[id]
            self.sizes[id] += 1

    def named(self, rollout: Rollout, *, of_test: bool = False) -> Rollout | None:
        """The rollout under the task id that its repeats share. None if it postdates the split."""
        if (found := self._tasks.get(_key(rollout, of_test))) is None:
            return None
        rollout = self._types.renamed(rollout) if of_test else rollout
        if not self._by_text or found == (rollout.task.id, rollout.sample):
            return rollout
        return replace(rollout, task=replace(rollout.task, id=found[0]), sample=found[1])

    def side_of(self, named: Rollout) -> Side:
        side = self._sides.get(named.task.id, "train")
        if self._side_of is None or (side == "test" and len(self._folders) > 1):
            return side
        return self._side_of(named)

    def _read(
        self, hold_out: HoldOut
    ) -> tuple[list[tuple[Any, ...]], list[str], list[tuple[bool, float]]]:
        """Each conversation's key, its task, whether it cannot be held out, and its time."""
        keys, facts, repeats = [], [], Repeats()
        apart = self._by_text and len(self._folders) > 1 and _numbered_separately(*self._folders)
        for of_test, folder in enumerate(self._folders):
            for rollout in read_rollouts(folder):
                keys.append(_key(rollout, bool(of_test)))
                seen = bool(hold_out.seen) and conversation_digest(rollout) in hold_out.seen
                seen = seen or _is_all_distilled(rollout)
                times = (turn.time or 0.0 for turn in rollout.turns if hold_out.newest)
                facts.append((seen, max(times, default=0.0)))
                self.scores.add(rollout.reward)
                self.turn_scores.add(*turn_scores(rollout))
                if len(self._folders) > 1 and not of_test:
                    self._types.add(rollout)
                if self._by_text:
                    prefix = "test-" * (apart and of_test)
                    repeats.add(rollout, of_test=bool(of_test), id_prefix=prefix)
        return keys, repeats.task_ids() if self._by_text else [key[1] for key in keys], facts


def tally(counts: Mapping[Side, int], left_out: Mapping[str, int]) -> str:
    sides = (side for side in get_args(Side) if side != "calibration" or counts[side])
    kept = ", ".join(f"{counts[side]:,} {side}" for side in sides)
    return kept + "".join(f"; {n:,} left out, {why}" for why, n in left_out.items())


def conversation_digest(rollout: Rollout) -> int:
    """Of what the user said, so it is the same whichever model answered, and in any import."""
    said = [text_with_hashes(m) for m in rollout.messages if m.role == "user"]
    text = " ".join(words(" ".join(said or [system_text(rollout.messages)])))
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6])


def check_finished(folder: str | Path) -> None:
    """Raise InputError for an import or a rescoring that stopped part-way, or is still running."""
    run = read_run(Path(folder).expanduser())
    if run.results:
        return
    if run.kind == "rescore":
        raise InputError(
            f"{folder} is an unfinished rescoring, and holds only a part of its rollouts. To "
            f"finish it, run the same `pentagym rescore` again with --out {folder}."
        )
    if "logs_checksum" in run.settings:
        raise InputError(
            f"{folder} is an unfinished import, and holds only a part of its logs. To finish it, "
            f"run the same `pentagym import` again with --out {folder}."
        )


def is_training_evaluation(rollout: Rollout) -> bool:
    return rollout.phase == "eval" and rollout.step is not None


def current_tools(folder: Path) -> tuple[ToolSpec, ...]:
    """The tools that `--tools` gave when the logs were imported."""
    run = read_run(folder)
    given = run.settings.get("tools") if conversations.holds_logs(run) else None
    return tuple(ToolSpec(**tool) for tool in given or ())


def _is_all_distilled(rollout: Rollout) -> bool:
    return bool(rollout.turns) and all(turn.distilled for turn in rollout.turns)


def _check_trainable(run: Path) -> None:
    check_finished(run)
    if read_run(run).settings.get("held_out"):
        raise InputError(
            f"{run} is an evaluation of held-out tasks, which are never trained on. Collect the "
            "training tasks with `pentagym eval --split train`."
        )


def _stored_bytes(*folders: Path | None) -> int:
    files = (folder / ROLLOUTS_FILE for folder in folders if folder)
    return sum(file.stat().st_size for file in files if file.exists())


def _stratified_positions(total: int, count: int, random: Random) -> set[int]:
    """One position from each of `count` ranges. A fixed stride could match the logs' period."""
    widths = [(total + at) // count for at in range(count)]
    random.shuffle(widths)
    ends = zip(accumulate(widths), widths, strict=True)
    return {random.randrange(end - width, end) for end, width in ends}


def _key(rollout: Rollout, of_test: bool) -> tuple[Any, ...]:
    return of_test, rollout.task.id, rollout.sample, rollout.step, rollout.phase


def _hold_out(
    ids: Iterable[str], sides: list[Side], min_calibration: int | None, times: Mapping[str, float]
) -> dict[str, Side]:
    """Assign tasks to the held-out sides by a hash of their id. One is always left to train on."""
    rest = sorted(ids, key=lambda i: hashlib.sha256(i.encode(errors="replace")).digest())
    total, held = len(rest), dict[str, Side]()
    sizes = {side: min(ceil(share * total), most) for side, (share, most) in _HELD_OUT.items()}
    if min_calibration is not None and sizes["calibration"] >= min_calibration:
        sides = [*sides, "calibration"]
    for side in sides:
        order = sorted(rest, key=times.__getitem__) if side == "test" else rest
        held |= dict.fromkeys(order[max(1, len(rest) - sizes[side]) :], side)
        rest = [id for id in rest if id not in held]
    return held


def _numbered_separately(run: Path, test: Path) -> bool:
    """Two files may each count their tasks from 0, so equal ids count only if texts agree."""
    ours, theirs = (numbered_texts(read_rollouts(folder)) for folder in (test, run))
    better, worse = compare_ids(ours, theirs)
    return not ours.keys().isdisjoint(theirs) and better <= 3 * worse


def _imbalance_warnings(repeats: Counter[str]) -> Iterator[str]:
    for id, count in repeats.most_common(1):
        if count >= _MANY_REPEATS and count > _HELD_OUT["test"][0] * repeats.total():
            yield (
                f"{count:,} of the {repeats.total():,} conversations count as one task, {id!r}, "
                "and are all on one side of the split. Logs that ask the same thing are taken for "
                "one task: if they are not, give each a task_id, as a field or in its metadata."
            )


def _has_error(rollout: Rollout) -> bool:
    sent = [*(message for turn in rollout.turns for message in turn.inputs), *rollout.tail]
    results = (message.content.lstrip().lower() for message in sent if message.role == "tool")
    return (
        rollout.error is not None
        or any(targets.read_arguments(call) is None for call in rollout.tool_calls)
        or any(text.startswith(("error", "traceback", '{"error"')) for text in results)
    )
