"""How often the logged agent agrees with itself, where the logs repeat a task.

Two conversations of a task are at the same point when they have made the same calls so far, and
have given the same number of replies since the last of them. A call that holds only prose counts
as a reply. So the agent has looked up and changed the same things, though the user's text differs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from pentagym.core import jsonio
from pentagym.core.history import digest
from pentagym.core.rollout import Rollout
from pentagym.replay.replies import Path, Reply, compare_replies

_MAX_COMPARED = 20


class ReadTurn(NamedTuple):
    reply: Reply
    call_type: str
    prose: list[Path]


class Shares(NamedTuple):
    """The shares of the other conversations' replies, at one point, that agree."""

    unrefuted: float
    """Those that a run without a judge would score 1."""
    exact: float
    """Those that agree in their prose too."""


class SelfAgreement:
    def __init__(self, conversations: Iterable[tuple[Rollout, Sequence[ReadTurn]]]) -> None:
        self._replies: dict[int, dict[str, Reply]] = defaultdict(dict)
        for rollout, turns in conversations:
            for point, read, turn in zip(
                _points(rollout, turns), turns, rollout.turns, strict=True
            ):
                if turn.stop == "end" and len(self._replies[point]) <= _MAX_COMPARED:
                    self._replies[point].setdefault(conversation_id(rollout), read.reply)
        self._replies = {point: each for point, each in self._replies.items() if len(each) > 1}

    def of(self, rollout: Rollout, turns: Sequence[ReadTurn]) -> Iterator[Shares | None]:
        """The agreement at each turn, or None where no other conversation reached that point."""
        own = conversation_id(rollout)
        for point, read, turn in zip(_points(rollout, turns), turns, rollout.turns, strict=True):
            found = [
                compare_replies(read.reply, other, read.prose, turn.tools)
                for name, other in self._replies.get(point, {}).items()
                if name != own
            ]
            agreed = [(not each.wrong, not (each.wrong or each.reworded)) for each in found]
            yield Shares(*map(fmean, zip(*agreed, strict=True))) if agreed else None


def conversation_id(rollout: Rollout) -> str:
    # In a training run a task comes back at many steps, with the same sample numbers.
    step = "" if rollout.step is None else f"{rollout.phase}{rollout.step}."
    return f"{rollout.task.id}/{step}{rollout.sample}"


def _points(rollout: Rollout, turns: Sequence[ReadTurn]) -> Iterator[int]:
    after: dict[int | None, tuple[int, int]] = {None: (digest(rollout.task.id), 0)}
    for index, (turn, read) in enumerate(zip(rollout.turns, turns, strict=True)):
        calls, replies = after[turn.parent]
        yield digest(calls, replies, turn.name)
        actions = sorted(_actions(read))
        after[index] = (digest(calls, *actions), 0) if actions else (calls, replies + 1)


def _actions(turn: ReadTurn) -> Iterator[bytes]:
    """Each call that holds more than prose, without the arguments that hold it."""
    for index, call in enumerate(turn.reply.calls):
        prose = {path[2] for path in turn.prose if path[:2] == ("calls", index)}
        values = sorted(item for item in (call.arguments or {}).items() if item[0] not in prose)
        if values or not prose:
            yield jsonio.dumps([call.name, values])
