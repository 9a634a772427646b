"""Cut logged conversations into tasks: one for each assistant turn."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, get_args

import orjson

from pentagym.core.dialects.chat import write_tool
from pentagym.core.history import digest
from pentagym.core.messages import Message, text_with_hashes
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.task import Task
from pentagym.replay.prose import ProseRule
from pentagym.replay.replies import Path, Reply, read_reply, texts_in
from pentagym.replay.self_agreement import ReadTurn, SelfAgreement, Shares, conversation_id
from pentagym.runs.curation import OTHER_TYPE, Curated, Side, tally
from pentagym.runs.logs.call_types import turn_costs, turn_types
from pentagym.runs.logs.turns import LoggedTurn, Untested
from pentagym.system.progress import counting
from pentagym.tasks.rows import Located
from pentagym.tasks.source import TaskSource

SEEN = "held-out repeats of a training turn"


@dataclass(frozen=True)
class TurnCounts:
    tasks: Counter[Side] = field(default_factory=Counter)
    prose: Counter[Side] = field(default_factory=Counter)
    """Those of the tasks that hold prose, which only a judge can verify."""
    left_out: Counter[str] = field(default_factory=Counter)
    """By reason, on all sides."""

    def tally(self) -> str:
        return tally(self.tasks, self.left_out)


def turn_tasks(curated: Curated, side: Side) -> TaskSource:
    """Tasks in conversation order. An answer is the logged calls, or else the logged text."""

    def read(_: object) -> Iterator[Located]:
        for task in _turns_of(curated).tasks(side):
            yield f"{curated.run}, turn {task.id}", task

    return TaskSource(f"the {side} side of {curated.run} (turns)", read)


def count_turns(curated: Curated) -> TurnCounts:
    return _turns_of(curated).counts


def prose_texts(curated: Curated, rollout: Rollout) -> list[list[str]]:
    """For each turn, the texts in its reply that could have been worded otherwise."""
    turns = _turns_of(curated).read(rollout)
    return [[text for path, text in texts_in(turn.reply) if path in turn.prose] for turn in turns]


def training_replies(curated: Curated) -> Iterator[ReadTurn]:
    """The logged replies of the training tasks, read without the cost of making the tasks."""
    turns = _turns_of(curated)
    for rollout in curated.conversations("train"):
        pairs = zip(turns.read(rollout), turns.objections(rollout, "train"), strict=True)
        yield from (read for read, reason in pairs if not reason)


def prose_rule(curated: Curated) -> ProseRule:
    return _turns_of(curated).rule


def has_prose(task: Task) -> bool:
    return bool(task.data.get("prose"))


def prose_paths(task: Task) -> set[Path]:
    return set(map(tuple, task.data.get("prose", ())))


class _Turns:
    """Makes a run's tasks, and caches what they need: the prose rule and the repeats."""

    def __init__(self, curated: Curated) -> None:
        self._curated, self.rule = curated, ProseRule()
        self._trained: set[int] = set()
        self._repeats: dict[Side, SelfAgreement] = {}
        self._untested: dict[Side, Untested | None] = {}
        for rollout in self._counting("train", "Reading turns"):
            self._trained.update(_histories(rollout))
            kinds = turn_types(rollout)
            for index, reason in enumerate(curated.objections(rollout)):
                if not reason:
                    reply = read_reply(rollout.turns[index].reply)
                    self.rule.learn(reply, kinds[index], partial(shown_before, rollout, index))

    @cached_property
    def counts(self) -> TurnCounts:
        counts = TurnCounts()
        for side in get_args(Side):
            for rollout in self._counting(side, "Counting turns"):
                reasons = self.objections(rollout, side)
                counts.left_out.update(filter(None, reasons))
                for read, reason in zip(self.read(rollout), reasons, strict=True):
                    counts.tasks[side] += not reason
                    counts.prose[side] += not reason and bool(read.prose)
        return counts

    def tasks(self, side: Side) -> Iterator[Task]:
        if side not in self._repeats:
            # Without its failures, the logged agent would look steadier than it is.
            repeats = chain(self._curated.conversations(side), self._failures(side))
            self._untested[side] = None if side == "train" else self._count_untested(side)
            self._repeats[side] = SelfAgreement((each, self.read(each)) for each in repeats)
        for rollout in self._curated.conversations(side):
            turns, costs = self.read(rollout), turn_costs(rollout)
            agreement, untested = list(self._repeats[side].of(rollout, turns)), self._untested[side]
            for index, reason in enumerate(self.objections(rollout, side)):
                if not reason:
                    yield _task(
                        rollout, index, turns[index], costs[index], agreement[index], untested
                    )

    def read(self, rollout: Rollout) -> list[ReadTurn]:
        turns = []
        for turn, kind in zip(rollout.turns, turn_types(rollout), strict=True):
            reply = read_reply(turn.reply)
            turns.append(ReadTurn(reply, kind, self.rule.find(reply, kind, turn)))
        return turns

    def objections(self, rollout: Rollout, side: Side) -> list[str | None]:
        """Conversations of different tasks may still begin alike, or be the same throughout."""
        pairs = zip(self._curated.objections(rollout), rollout.turns, strict=True)
        reasons = [reason or _objection(turn) for reason, turn in pairs]
        if side == "train" or (side == "test" and self._curated.own_test):
            return reasons
        keyed = zip(reasons, _histories(rollout), strict=True)
        return [reason or (SEEN if key in self._trained else None) for reason, key in keyed]

    def _failures(self, side: Side) -> Iterator[Rollout]:
        return self._curated.failures(side) if self._curated.left_out else iter(())

    def _count_untested(self, side: Side) -> Untested | None:
        conversations = self._curated.conversations(side)
        reasons = Counter(why for each in conversations for why in self.objections(each, side))
        left_out = {why: count for why, count in reasons.items() if why and why != OTHER_TYPE}
        failures = sum(1 for _ in self._failures(side))
        return Untested(reasons[None], left_out, failures) if left_out or failures else None

    def _counting(self, side: Side, title: str) -> Iterator[Rollout]:
        if not self._curated.counts[side]:
            return iter(())
        total, unit = self._curated.counts[side], f"{side} conversations"
        return counting(self._curated.conversations(side), title, total, unit)


_turns_of = lru_cache(maxsize=4)(_Turns)


def _histories(rollout: Rollout) -> Iterator[int]:
    """For each turn, a key for all that the model was shown."""
    after: dict[int | None, int] = {None: 0}
    for index, turn in enumerate(rollout.turns):
        yield (key := digest(after[turn.parent], *map(_message_key, turn.inputs)))
        after[index] = digest(key, _message_key(turn.reply))


def _message_key(message: Message) -> int:
    """Not `history.normal_form`: this picks the held-out tasks, whose digest stored runs hold."""
    if not message.tool_calls:
        return digest(message.role, text_with_hashes(message).strip())
    return digest(*((call.name, _sorted_json(call.arguments)) for call in message.tool_calls))


def _sorted_json(text: str) -> str | bytes:
    try:
        return orjson.dumps(orjson.loads(text.strip() or "{}"), option=orjson.OPT_SORT_KEYS)
    except (ValueError, TypeError):
        return text


def shown_before(rollout: Rollout, index: int) -> list[Message]:
    return [m for turn in rollout.branch(index) for m in (*turn.inputs, turn.reply)][:-1]


def _objection(turn: Turn) -> str | None:
    if not turn.inputs or turn.inputs[-1].role == "assistant":
        return "with nothing to reply to"
    reply = read_reply(turn.reply)
    if any(call.arguments is None for call in reply.calls):
        return "with arguments that are not a JSON object"
    return "empty" if reply == Reply([], None, "") else None


def _task(
    rollout: Rollout,
    index: int,
    read: ReadTurn,
    cost: float | None,
    agreement: Shares | None,
    untested: Untested | None,
) -> Task:
    turn, calls, conversation = rollout.turns[index], read.reply.calls, conversation_id(rollout)
    logged = LoggedTurn(
        rollout.task.id,
        [call.name for call in calls],
        turn.usage,
        cost,
        conversation,
        read.call_type,
        turn.model,
        agreement.unrefuted if agreement else None,
        agreement.exact if agreement and agreement.exact < agreement.unrefuted else None,
        turn.from_history and (rollout.cost is not None or any(t.usage for t in rollout.turns)),
        untested,
        turn.weight,
    )
    data: dict[str, Any] = logged.as_data() | {"tools": list(map(write_tool, turn.tools))}
    if turn.response_format:
        data["response_format"] = turn.response_format
    if read.prose:
        data["prose"] = list(map(list, read.prose))
    if calls and read.reply.text:
        data["logged_text"] = read.reply.text
    answer = [call._asdict() for call in calls] or turn.reply.content
    return Task(shown_before(rollout, index), answer, f"{conversation}/{index}", data)
