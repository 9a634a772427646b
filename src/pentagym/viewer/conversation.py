"""One branch of a rollout, laid out for reading: each tool call beside its result."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Rollout, Turn
from pentagym.viewer.showing import as_text

_SHORT_ARGUMENTS = 90
_SHORT_PROMPT = 4
_HEAD_LINES, _HEAD_CHARACTERS, _WORTH_FOLDING = 12, 1200, 400


@dataclass
class Call:
    call: ToolCall
    result: str | None = None

    @property
    def fields(self) -> list[tuple[str, str]] | None:
        """None unless the arguments are a JSON object."""
        try:
            value = json.loads(self.call.arguments.strip() or "{}")
            return [(key, as_text(item)) for key, item in value.items()]
        except (ValueError, AttributeError, RecursionError):
            return None

    @property
    def short(self) -> bool:
        return len(self.call.arguments) <= _SHORT_ARGUMENTS


@dataclass
class Entry:
    message: Message
    turn: Turn | None = None
    """Where it is a reply of the model in this rollout, and not part of a prompt."""
    calls: list[Call] = field(default_factory=list)
    forks: list[int] = field(default_factory=list)
    """The other branches that share everything up to here, and no more."""


class Branch(NamedTuple):
    number: int
    turns: list[int]


def branches(rollout: Rollout) -> list[Branch]:
    found = []
    for number, leaf in enumerate(rollout.leaves(), 1):
        turns = [leaf]
        while (parent := rollout.turns[turns[-1]].parent) is not None and parent < turns[-1]:
            turns.append(parent)
        found.append(Branch(number, turns[::-1]))
    return found


def entries(rollout: Rollout, branch: Branch | None = None) -> list[Entry]:
    """By default, of the branch that ended last."""
    every = branches(rollout)
    if not every:
        return _with_results([Entry(m) for m in (*rollout.task.messages, *rollout.tail)])
    branch = branch or every[-1]
    forks, own = defaultdict(list), set(branch.turns)
    for other in every:
        if other != branch and (shared := own.intersection(other.turns)):
            forks[max(shared)].append(other.number)
    found = []
    for index in branch.turns:
        turn = rollout.turns[index]
        found += [*map(Entry, turn.inputs), Entry(turn.reply, turn, forks=forks[index])]
    return _with_results(found + [Entry(m) for m in rollout.tail if branch == every[-1]])


def common_opening(conversations: list[list[Entry]]) -> int:
    """How many entries, before any reply, they all start with."""
    count = 0
    for first, *others in zip(*conversations, strict=False):
        if first.turn or any(entry != first for entry in others):
            break
        count += 1
    return count


def earlier(entries: list[Entry]) -> int:
    """How many to fold away: of a long prompt, such as one with examples, all but the last."""
    prompt = next((at for at, entry in enumerate(entries) if entry.turn), len(entries))
    return prompt - 1 if prompt > _SHORT_PROMPT else 0


def head_and_rest(text: str) -> tuple[str, str]:
    """A long text's first lines, and what follows. The rest is empty for a short one."""
    head = "".join(text[:_HEAD_CHARACTERS].splitlines(keepends=True)[:_HEAD_LINES])
    if len(head) == _HEAD_CHARACTERS:
        head = head[: head.rfind(" ") + 1] or head
    rest = text[len(head) :]
    return (head, rest) if len(rest) > _WORTH_FOLDING else (text, "")


def question(rollout: Rollout) -> str:
    messages = rollout.task.messages
    return next((m.content for m in reversed(messages) if m.role == "user"), "")


def _with_results(found: list[Entry]) -> list[Entry]:
    """A result that answers no call of the message before it stays where it is."""
    kept: list[Entry] = []
    for entry in found:
        message = entry.message
        waiting = kept[-1].calls if kept and message.role == "tool" else []
        asked = (c for c in waiting if c.result is None and c.call.id == message.tool_call_id)
        if call := next(asked, None):
            call.result = message.content
        else:
            entry.calls = [Call(call) for call in message.tool_calls]
            kept.append(entry)
    return kept
