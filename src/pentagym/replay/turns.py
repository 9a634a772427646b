"""Cut logged conversations into tasks: one for each assistant turn."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, get_args

from pentagym.core.chat_completions import write_tool
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.task import Task
from pentagym.reward.json_reply import parse_json
from pentagym.rollout.curation import Curated, Side
from pentagym.rollout.logged_turns import LoggedTurn
from pentagym.rollout.progress import counting
from pentagym.rollout.targets import TAMPERED, is_tampered
from pentagym.tasks.rows import Located
from pentagym.tasks.stream import TaskSource
from pentagym.traces.digests import digest, message_digest

UNSCORED = "in words, unscored without a judge"
SEEN = "held-out repeats of a training turn"


@dataclass(frozen=True)
class TurnCounts:
    tasks: Counter[Side] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    """By reason, on all sides. `UNSCORED` is one."""

    def tally(self) -> str:
        kept = ", ".join(f"{self.tasks[side]:,} {side}" for side in get_args(Side))
        return kept + "".join(f"; {n:,} left out, {why}" for why, n in self.left_out.items())


def turn_tasks(curated: Curated, side: Side, *, with_text: bool) -> TaskSource:
    """The prompt is the history. The answer is the logged calls, or else the logged text."""

    def read(_: object) -> Iterator[Located]:
        for rollout in curated.conversations(side):
            for index, reason in enumerate(_objections(rollout, curated, side, with_text)):
                if not reason:
                    task = _task(rollout, index)
                    yield f"{curated.run}, turn {task.id}", task

    which = "turns" if with_text else "turns with a tool call"
    return TaskSource(f"the {side} side of {curated.run} ({which})", read)


def count_turns(curated: Curated, *, with_text: bool) -> TurnCounts:
    counts = TurnCounts()
    for side in get_args(Side):
        total, unit = curated.counts[side], f"{side} conversations"
        for rollout in counting(curated.conversations(side), "Counting turns", total, unit):
            for reason in _objections(rollout, curated, side, with_text):
                if reason:
                    counts.left_out[reason] += 1
                else:
                    counts.tasks[side] += 1
    return counts


def _objections(
    rollout: Rollout, curated: Curated, side: Side, with_text: bool
) -> list[str | None]:
    """Conversations with different task ids may still begin alike, or be the same throughout."""
    reasons = [_objection(turn, with_text) for turn in rollout.turns]
    if side == "train":
        return reasons
    trained, pairs = _trained_histories(curated), zip(reasons, _histories(rollout), strict=True)
    return [reason or (SEEN if history in trained else None) for reason, history in pairs]


@lru_cache(maxsize=4)
def _trained_histories(curated: Curated) -> set[int]:
    return {key for rollout in curated.conversations("train") for key in _histories(rollout)}


def _histories(rollout: Rollout) -> Iterator[int]:
    """For each turn, a key for all that the model was shown."""
    after: dict[int | None, int] = {None: 0}
    for index, turn in enumerate(rollout.turns):
        yield (key := digest(after[turn.parent], *map(message_digest, turn.inputs)))
        after[index] = digest(key, message_digest(turn.reply))


def _objection(turn: Turn, with_text: bool) -> str | None:
    if not turn.inputs or turn.inputs[-1].role == "assistant":
        return "with nothing to reply to"
    if turn.stop != "end":
        return "cut off"
    if is_tampered(turn.reply):
        return TAMPERED
    if turn.reply.tool_calls:
        return None if _calls(turn.reply) else "with arguments that are not a JSON object"
    if not turn.reply.content.strip():
        return "empty"
    return None if with_text else UNSCORED


def _calls(reply: Message) -> list[dict[str, Any]]:
    """None of them, if any cannot be read."""
    try:
        calls = [
            {"name": call.name, "arguments": parse_json(call.arguments.strip() or "{}")}
            for call in reply.tool_calls
        ]
    except ValueError:
        return []
    return calls if all(isinstance(call["arguments"], dict) for call in calls) else []


def _task(rollout: Rollout, index: int) -> Task:
    turn = rollout.turns[index]
    *history, reply = (m for each in rollout.branch(index) for m in (*each.inputs, each.reply))
    names = [call.name for call in reply.tool_calls]
    logged = LoggedTurn(rollout.task.id, names, turn.usage, _cost(rollout, turn))
    # In a training run a task comes back at many steps, with the same sample numbers.
    step = "" if rollout.step is None else f"{rollout.phase}{rollout.step}."
    return Task(
        history,
        answer=_calls(reply) or reply.content,
        id=f"{rollout.task.id}/{step}{rollout.sample}/{index}",
        data=logged.as_data() | {"tools": [write_tool(tool) for tool in turn.tools]},
    )


def _cost(rollout: Rollout, turn: Turn) -> float | None:
    """A conversation's cost is kept as one sum, so its calls share it by their tokens."""
    if rollout.cost is None or turn.from_history:
        return None
    sizes = [_tokens(each) for each in rollout.turns if not each.from_history]
    if len(sizes) == 1:
        return rollout.cost
    return rollout.cost * _tokens(turn) / sum(sizes) if all(sizes) else None


def _tokens(turn: Turn) -> int:
    return turn.usage.prompt_tokens + turn.usage.completion_tokens if turn.usage else 0
