"""Recognise a reply when an agent sends it back, altered, in a later request: its *echo*.

`normal_form` says when two messages are the same, and `message_digest` makes a lookup key of it.
`match_history` finds the recorded turn that a live request continues.
"""

import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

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
_OTHER, _SAME_CALLS, _SAME_IDS, _SAME_FORM, _SAME = range(5)


class NormalCall(NamedTuple):
    name: str
    arguments: str
    """Canonical JSON, or the text as written if it is not JSON."""
    is_object: bool


class NormalForm(NamedTuple):
    role: str
    text: str
    calls: tuple[NormalCall, ...]
    media: tuple[str, ...] = ()
    """The hash of each, in order."""


def normal_form(message: Message) -> NormalForm:
    """The message without what agents change in passing.

    They drop reasoning, trim text, give calls new ids and serialise arguments again.
    """
    calls = tuple(map(_normal_call, message.tool_calls))
    media = tuple(item.sha256 for _, item in message.media) if message.media else ()
    return NormalForm(message.role, message.content.strip(), calls, media)


def loose_form(reply: Message) -> NormalForm:
    """Also without its spacing and the case of its tools' names, which some agents change.

    Use it only to rank the replies that a live request could echo. As a key it would merge replies
    that differ, such as code that is indented otherwise.
    """
    role, text, calls, media = normal_form(reply)
    folded = tuple(call._replace(name=call.name.casefold()) for call in calls)
    return NormalForm(role, " ".join(text.split()), folded, media)


def message_digest(message: Message) -> int:
    """A key that is equal for a message and its echo.

    Agents drop the text beside tool calls, so the key leaves it out. A key cannot tell dropped
    text from edited text; `match_history` can.
    """
    if message.tool_calls:
        return hash(tuple(map(_normal_call, message.tool_calls)))
    form = normal_form(message)
    return hash(form if form.media else form[:3])


def digest(*parts: Hashable) -> int:
    """Python's own hash, which is fast but differs between processes. Never store it."""
    return hash(parts)


def prefixes(digests: Iterable[Hashable]) -> Iterator[int]:
    """A key for the first message, for the first two, and so on."""
    keys = accumulate(digests, digest, initial=0)
    next(keys)
    return keys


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
    """A match sends the recorded input to the model, so any change to it ends the match."""
    if sent is recorded:
        return True
    if recorded.role == "assistant":
        return _likeness(sent, recorded) >= _SAME_FORM
    same = (sent.role, sent.content, sent.name) == (recorded.role, recorded.content, recorded.name)
    return same and sent.media == recorded.media


def _likeness(echo: Message, reply: Message) -> int:
    # A call that the agent left out gets no result, so the reply cannot be put back.
    if echo.role != reply.role or len(echo.tool_calls) != len(reply.tool_calls):
        return _OTHER
    if echo is reply or echo == reply:
        return _SAME
    sent, recorded = loose_form(echo), loose_form(reply)
    if sent == recorded:
        return _SAME_FORM
    if not sent.calls or sent.media != recorded.media or (sent.text and sent.text != recorded.text):
        return _OTHER
    made = {call.id: call for call in reply.tool_calls}
    if _ids(echo) == made.keys() and all(_stands_for(c, made[c.id]) for c in echo.tool_calls):
        return _SAME_IDS
    return _SAME_CALLS if sent.calls == recorded.calls else _OTHER


def _stands_for(echo: ToolCall, call: ToolCall) -> bool:
    """Agents rename calls that they cannot run, and repair broken arguments.

    A valid call with other arguments was edited on purpose, and the model should see that.
    """
    sent, made = _normal_call(echo), _normal_call(call)
    return (
        sent.name.casefold() != made.name.casefold()
        or not made.is_object
        or sent.arguments == made.arguments
    )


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


def _normal_call(call: ToolCall) -> NormalCall:
    return NormalCall(call.name, *_normal_arguments(call.arguments))


@lru_cache(maxsize=1024)  # each request repeats the calls of the one before
def _normal_arguments(arguments: str) -> tuple[str, bool]:
    try:
        value = json.loads(arguments.strip() or "{}", parse_float=_number)
        return json.dumps(value, sort_keys=True), isinstance(value, dict)
    except (ValueError, RecursionError):
        return arguments, False


def _number(text: str) -> float:
    """JavaScript writes 1.0 back as 1."""
    value = float(text)
    return int(value) if value.is_integer() else value
