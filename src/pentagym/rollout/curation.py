"""Which of a run's conversations are fit to learn from, and which are held out."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any, Literal

from pentagym.core import jsonio
from pentagym.core.errors import InputError
from pentagym.core.limits import check_count
from pentagym.core.messages import ToolCall
from pentagym.core.rollout import Rollout
from pentagym.rollout.stored import read_rollouts, rollouts_checksum
from pentagym.rollout.targets import objection

Side = Literal["train", "validation", "test"]

# A share of the tasks, up to a number past which more would only slow evaluation down. They are
# fixed, so that every command holds the same tasks out of one run.
_HELD_OUT: dict[Side, tuple[float, int]] = {"test": (0.2, 1000), "validation": (0.1, 200)}
_MANY_REPEATS = 10


@dataclass(frozen=True)
class Curation:
    min_reward: float | None = None
    max_logged_turns: int | None = None
    drop_errors: bool = False

    def __post_init__(self) -> None:
        check_count(max_logged_turns=self.max_logged_turns)

    def objection(self, rollout: Rollout) -> str | None:
        if rollout.status.failed:
            return "failed"
        if rollout.phase == "eval" and rollout.step is not None:
            return "a training run's held-out task"
        if not rollout.turns:
            return "no assistant turn"
        if self.min_reward is not None and rollout.reward is None:
            return "not scored"
        if self.min_reward is not None and (rollout.reward or 0.0) < self.min_reward:
            return f"reward below {self.min_reward:g}"
        if self.max_logged_turns is not None and len(rollout.turns) > self.max_logged_turns:
            return f"more than {self.max_logged_turns} turns"
        return "has an error" if self.drop_errors and _has_error(rollout) else None


class Curated:
    """A run's conversations, filtered and split. They are read from disk each time."""

    def __init__(
        self, run: str | Path, curation: Curation, side_of: Callable[[Rollout], Side] | None = None
    ) -> None:
        """`side_of` replaces the split by task id."""
        self.run, self.curation = Path(run).expanduser(), curation
        self.left_out: Counter[str] = Counter()
        self.counts: Counter[Side] = Counter()
        # The split comes before the filter, so that changing a filter moves no task across it.
        repeats = Counter(() if side_of else (r.task.id for r in read_rollouts(self.run)))
        self.side_of = side_of or _split_by_id(repeats)
        self.warnings = list(_lopsided(repeats))
        for rollout in read_rollouts(self.run):
            if reason := curation.objection(rollout):
                self.left_out[reason] += 1
            else:
                self.counts[self.side_of(rollout)] += 1
        if not self.counts["train"]:
            why = self.warnings
            if side_of and self.counts:
                why = ["A conversation is held out if it opens like a held-out task."]
            raise InputError(
                " ".join([f"{self.run} has nothing to train on: {self.tally()}.", *why])
            )

    def conversations(self, side: Side) -> Iterator[Rollout]:
        for rollout in read_rollouts(self.run):
            if not self.curation.objection(rollout) and self.side_of(rollout) == side:
                yield rollout

    def sample(self, side: Side, limit: int | None) -> Iterator[Rollout]:
        """At most `limit` conversations, evenly spread, since repeats of a task are neighbours."""
        stride = max(1, self.counts[side] // limit) if limit else 1
        return islice(islice(self.conversations(side), 0, None, stride), limit)

    def objections(self, rollout: Rollout) -> list[str | None]:
        """For each turn, why its reply is neither a target nor an answer key, or None."""
        return [objection(turn) for turn in rollout.turns]

    def describe(self) -> dict[str, Any]:
        """What a resumed run must agree on."""
        return {"conversations": rollouts_checksum(self.run)} | asdict(self.curation)

    def tally(self) -> str:
        kept = ", ".join(f"{self.counts[side]} {side}" for side in ("train", "validation", "test"))
        return kept + "".join(f"; {n} left out, {why}" for why, n in self.left_out.items())


def _split_by_id(ids: Iterable[str]) -> Callable[[Rollout], Side]:
    """Repeats of a task share its id, and so its side. One task is always left to train on."""
    rest = sorted(set(ids), key=lambda i: hashlib.sha256(i.encode(errors="replace")).digest())
    total, held = len(rest), {}
    for side, (share, most) in _HELD_OUT.items():
        for _ in range(min(ceil(share * total), most, len(rest) - 1)):
            held[rest.pop()] = side
    return lambda rollout: held.get(rollout.task.id, "train")


def _lopsided(repeats: Counter[str]) -> Iterator[str]:
    for id, count in repeats.most_common(1):
        if count >= _MANY_REPEATS and count > _HELD_OUT["test"][0] * repeats.total():
            yield (
                f"{count:,} of the {repeats.total():,} conversations count as one task, {id!r}, "
                'and are all on one side of the split. Logs that open alike, as with "Hi", are '
                "taken for one task: if they are not, give each a task_id, as a field or in its "
                "metadata."
            )


def _has_error(rollout: Rollout) -> bool:
    sent = [*(message for turn in rollout.turns for message in turn.inputs), *rollout.tail]
    results = (message.content.lstrip().lower() for message in sent if message.role == "tool")
    return (
        rollout.error is not None
        or any(map(_is_broken, rollout.tool_calls))
        or any(text.startswith(("error", "traceback", '{"error"')) for text in results)
    )


def _is_broken(call: ToolCall) -> bool:
    try:
        return not isinstance(jsonio.loads(call.arguments or "{}"), dict)
    except ValueError:
        return True
