"""Keys for messages, equal for a reply and for its echo in a later request.

They are Python's own hashes, several times faster than any other, and good for one process only.

MERGED: Find the recorded turns in a history that an agent has sent back, changed on the way.

Agents write arguments out again, rename calls that they could not run, trim text and drop
reasoning. None of that makes it another conversation.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import orjson

from pentagym.core import jsonio
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.rollout import Stop, Turn
from pentagym.core.status import Status

STATUS_AFTER: dict[Stop, Status] = {
    "end": Status.FINISHED,
    "token_limit": Status.OUT_OF_TOKENS,
    "context_limit": Status.OUT_OF_CONTEXT,
}
"""A rollout's status, from why its last reply stopped."""

# How alike an echo and a reply are. It settles which of two samples of one prompt is meant.
_OTHER, _SAME_IDS, _SAME_MEANING, _SAME = range(4)


class Match(NamedTuple):
    parent: int | None
    """The recorded turn that the conversation continues."""
    known: tuple[Message, ...]
    """The conversation up to that turn's reply, as recorded."""
    inputs: tuple[Message, ...]
    """The rest. Its tool results cite the recorded calls' ids."""


def match_history(
    turns: Sequence[Turn], messages: Sequence[Message], tools: Sequence[ToolSpec] = ()
) -> Match:
    """The turn that covers most of `messages`. Changed tools or inputs end the match there."""
    specs = tuple(tools)
    if not turns:
        return Match(None, (), tuple(messages))
    covered: dict[int | None, tuple[int, int]] = {None: (0, 0)}  # messages, and total likeness
    best = None
    for index, turn in enumerate(turns):
        if turn.parent not in covered:
            continue
        start, likeness = covered[turn.parent]
        at = start + len(turn.inputs)
        if at >= len(messages) or not (alike := _likeness(messages[at], turn.reply)):
            continue
        if turn.tools == specs and all(map(_same_input, messages[start:at], turn.inputs)):
            covered[index] = (at + 1, likeness + alike)
            best = index if covered[index] >= covered[best] else best
    known = _conversation(turns, best)
    return Match(best, known, _with_recorded_ids(messages, known))


def _conversation(turns: Sequence[Turn], index: int | None) -> tuple[Message, ...]:
    backwards: list[Message] = []
    while index is not None:
        turn = turns[index]
        backwards += turn.reply, *turn.inputs[::-1]
        index = turn.parent
    return tuple(backwards[::-1])


def _same_input(sent: Message, recorded: Message) -> bool:
    if sent is recorded:
        return True
    if recorded.role == "assistant":
        return _likeness(sent, recorded) >= _SAME_MEANING
    return sent.role == recorded.role and sent.content == recorded.content


def _likeness(echo: Message, reply: Message) -> int:
    # A call that the agent left out gets no result, so the reply cannot be put back.
    if echo.role != reply.role or len(echo.tool_calls) != len(reply.tool_calls):
        return _OTHER
    if echo is reply or echo == reply:
        return _SAME
    same_calls = list(map(_echo_meaning, echo.tool_calls)) == list(
        map(_echo_meaning, reply.tool_calls)
    )
    same_text = echo.content.split() == reply.content.split()
    if same_calls and same_text:
        return _SAME_MEANING
    made = {call.id: call for call in reply.tool_calls}
    if made and _ids(echo) == made.keys() and (same_text or not echo.content):
        return _SAME_IDS if all(_stands_for(c, made[c.id]) for c in echo.tool_calls) else _OTHER
    return _OTHER


def _stands_for(echo: ToolCall, call: ToolCall) -> bool:
    """A good call with other arguments was edited on purpose, and the model should see that."""
    (name, arguments), (their_name, theirs) = _echo_meaning(call), _echo_meaning(echo)
    return name != their_name or not isinstance(arguments, dict) or arguments == theirs


def _echo_meaning(call: ToolCall) -> tuple[str, Any]:
    try:
        return call.name.casefold(), jsonio.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return call.name.casefold(), call.arguments


def _ids(message: Message) -> set[str]:
    return {call.id for call in message.tool_calls}


def _with_recorded_ids(
    messages: Sequence[Message], known: tuple[Message, ...]
) -> tuple[Message, ...]:
    inputs = list(messages[len(known) :])
    if (
        known
        and (echo := messages[len(known) - 1]) is not known[-1]
        and _ids(echo) != _ids(known[-1])
    ):
        pairs = zip(echo.tool_calls, known[-1].tool_calls, strict=True)
        recorded: dict[str | None, str] = {theirs.id: ours.id for theirs, ours in pairs}
        for at, message in enumerate(inputs):
            if message.role == "assistant":
                break
            if message.tool_call_id in recorded:
                inputs[at] = replace(message, tool_call_id=recorded[message.tool_call_id])
    return tuple(inputs)


def digest(*parts: Hashable) -> int:
    return hash(parts)


def message_digest(message: Message) -> int:
    """Agents write arguments out again, rename calls, and drop reasoning and text beside calls."""
    if not message.tool_calls:
        return hash((message.role, message.content.strip()))
    return hash(tuple([(call.name, _meaning(call.arguments)) for call in message.tool_calls]))


def prefixes(digests: Iterable[Hashable]) -> Iterator[int]:
    """A key for the first message, for the first two, and so on."""
    keys = accumulate(digests, digest, initial=0)
    next(keys)
    return keys


def _meaning(arguments: str) -> str | bytes:
    try:
        return orjson.dumps(orjson.loads(arguments.strip() or "{}"), option=orjson.OPT_SORT_KEYS)
    except (ValueError, TypeError):
        return arguments
