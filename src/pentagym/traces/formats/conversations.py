"""A conversation a row, under any key: OpenAI's fine-tuning files, ShareGPT, verifiers' results.

A file that has a message a row is one conversation, or one for each id.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from pentagym.traces.formats import row_fields
from pentagym.traces.records import Call, Found, Json, Notes, Piece, Place, Thread, Trace
from pentagym.traces.shapes.messages import (
    are_messages,
    is_item,
    is_message,
    read_message,
    read_messages,
)
from pentagym.traces.shapes.replies import read_reply, read_usage
from pentagym.traces.shapes.requests import (
    read_response_format,
    read_system,
    read_tools,
    read_tools_of,
    with_system,
)
from pentagym.traces.shapes.values import decoded, first, number, obj, snake, text

NAME = "conversations"

_USUAL = ("messages", "conversations", "conversation", "traj", "trajectory", "chosen")
_TOOLS = ("oai_tools", "tool_defs", "available_tools")
_IDS = ("conversation_id", "session_id", "thread_id", "chat_id")


def matches(row: Json, place: Place) -> bool:
    return _is_completed_prompt(row) or _find(row) is not None or is_message(row)


def read(row: Json, place: Place) -> Iterator[Found]:
    notes = place.notes
    if _is_completed_prompt(row):
        used, holder = ["prompt", "completion"], row
        thread = _completed(row, notes)
    elif found := _find(row):
        key, holder, raw = found
        used, thread = [key], _whole(raw, notes)
        if key == "chosen" and row.get("prompt"):
            used, thread = [key, "prompt"], _completed(row | {"completion": raw}, notes)
    else:
        group = text(first(snake(row), *_IDS)) or str(place.path)
        yield Piece(_assemble, group, (place.where, row))
        return
    _complete(thread, row | holder, notes)
    trace = Trace(place.where, [thread])
    row_fields.label(trace, row, [*used, *_TOOLS, "tools", "functions", "system"], notes)
    trace.session = text(first(snake(row), *_IDS))
    yield trace


def _is_completed_prompt(row: Json) -> bool:
    return bool(row.get("prompt")) and "completion" in row and "messages" not in row


def _find(row: Json, depth: int = 2) -> tuple[str, Json, list[Any]] | None:
    """The row's key that leads to the messages, the object that holds them, and the messages."""
    for key in _USUAL:
        if are_messages(value := decoded(row.get(key))):
            return key, row, value
    values = {key: decoded(value) for key, value in row.items()}
    if lists := [key for key, value in values.items() if are_messages(value)]:
        key = max(lists, key=lambda key: len(values[key]))
        return key, row, values[key]
    inner = ((key, _find(v, depth - 1)) for key, v in values.items() if depth and type(v) is dict)
    found = [(key, *rest[1:]) for key, rest in inner if rest]
    # Several are conversations keyed by their ids, and the row is only their wrapper.
    return found[0] if len(found) == 1 else None


def _whole(raw: list[Any], notes: Notes) -> Thread:
    thread = Thread([])
    if any(map(is_item, raw)):
        thread.messages = read_messages(raw, notes)
    else:
        for one in raw:
            at, facts = len(thread.messages), obj(one)
            thread.messages += read_message(one, notes, thread.messages)
            if number(facts.get("weight")) == 0:
                thread.context.add(at)
            elif thread.messages[at].role == "assistant":
                logged = first(facts, "usage", "usage_metadata")
                counts = read_usage(logged) if logged else None
                thread.calls[at] = Call("", text(facts.get("model")) or None, counts)
                row_fields.describe_call(thread.calls[at], facts | {"name": None})
    for at, message in enumerate(thread.messages):
        if message.role == "assistant" and at not in thread.context:
            thread.calls.setdefault(at, Call())
    return thread


def _completed(row: Json, notes: Notes) -> Thread:
    """Assistant messages in the prompt are examples that somebody wrote."""
    prompt, completion = decoded(row["prompt"]), decoded(row["completion"])
    if not are_messages(prompt):
        prompt = [{"role": "user", "content": text(row["prompt"])}]
    messages = read_messages(prompt, notes)
    thread = Thread(messages, context=set(range(len(messages))))
    if are_messages(completion):
        messages += read_messages(completion, notes)
    elif reply := read_reply(row["completion"], notes):
        messages += reply.messages
    made = (at for at, m in enumerate(messages) if m.role == "assistant")
    thread.calls = {at: Call() for at in made if at not in thread.context}
    return thread


def _complete(thread: Thread, row: Json, notes: Notes) -> None:
    """Add what the row says beside its messages."""
    system = read_system({key: row.get(key) for key in ("system", "system_prompt")}, notes)
    if len(messages := with_system(thread.messages, system)) > len(thread.messages):
        thread.messages = messages
        thread.calls = {at + 1: call for at, call in thread.calls.items()}
        thread.context = {at + 1 for at in thread.context}
    thread.tools = read_tools(first(obj(row.get("info")) | row, *_TOOLS)) or read_tools_of(row)
    for call in thread.calls.values():
        call.model = call.model or text(row.get("model")) or None
        call.response_format = read_response_format(row)
    if thread.calls:
        _describe_calls(list(thread.calls.values()), row)
        last = thread.calls[max(thread.calls)]
        last.cost = row_fields.cost(row)
        if len(thread.calls) == 1:  # else the count is for no one turn, and stays in the data
            last.usage = last.usage or read_usage(row.get("usage"))


def _describe_calls(calls: list[Call], row: Json) -> None:
    """A row's name is of all its calls, its time of the first, and its latency of an only one."""
    whole = Call()
    row_fields.describe_call(whole, row)
    for call in calls:
        call.name = call.name or whole.name
    calls[0].time = calls[0].time or whole.time
    if len(calls) == 1:
        calls[0].seconds = calls[0].seconds or whole.seconds


def _assemble(rows: Iterable[tuple[str, Json]]) -> Iterator[Trace]:
    places, raw = zip(*rows, strict=True)
    yield Trace(places[0], [_whole(list(raw), set())], whole=True)
