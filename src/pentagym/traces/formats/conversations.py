"""A conversation a row, under any key: OpenAI's fine-tuning files, ShareGPT, verifiers' results.

A file that has a message a row is one conversation, or one for each id.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from pentagym.traces.records import Branch, Call, Found, Fragment, Json, Notes, Place, Trace
from pentagym.traces.shapes import row_fields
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
        branch = _from_prompt(row, notes)
    elif found := _find(row):
        key, holder, raw = found
        used, branch = [key], _from_messages(raw, notes)
        if key == "chosen" and row.get("prompt"):
            used, branch = [key, "prompt"], _from_prompt(row | {"completion": raw}, notes)
    else:
        group = text(first(snake(row), *_IDS)) or str(place.path)
        yield Fragment(_assemble, group, (place.where, row))
        return
    _add_row_fields(branch, row | holder, notes)
    trace = Trace(place.where, [branch])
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


def _from_messages(raw: list[Any], notes: Notes) -> Branch:
    branch = Branch([])
    if any(map(is_item, raw)):
        branch.messages = read_messages(raw, notes)
    else:
        for one in raw:
            at, facts = len(branch.messages), obj(one)
            branch.messages += read_message(one, notes, branch.messages)
            if number(facts.get("weight")) == 0:
                branch.context.add(at)
            elif branch.messages[at].role == "assistant":
                logged = first(facts, "usage", "usage_metadata")
                counts = read_usage(logged) if logged else None
                branch.calls[at] = Call("", text(facts.get("model")) or None, counts)
                row_fields.describe_call(branch.calls[at], facts | {"name": None})
    for at, message in enumerate(branch.messages):
        if message.role == "assistant" and at not in branch.context:
            branch.calls.setdefault(at, Call())
    return branch


def _from_prompt(row: Json, notes: Notes) -> Branch:
    """Assistant messages in the prompt are examples that somebody wrote."""
    prompt, completion = decoded(row["prompt"]), decoded(row["completion"])
    if not are_messages(prompt):
        prompt = [{"role": "user", "content": text(row["prompt"])}]
    messages = read_messages(prompt, notes)
    branch = Branch(messages, context=set(range(len(messages))))
    if are_messages(completion):
        messages += read_messages(completion, notes)
    elif reply := read_reply(row["completion"], notes):
        messages += reply.messages
    made = (at for at, m in enumerate(messages) if m.role == "assistant")
    branch.calls = {at: Call() for at in made if at not in branch.context}
    return branch


def _add_row_fields(branch: Branch, row: Json, notes: Notes) -> None:
    """Add what the row says beside its messages."""
    system = read_system({key: row.get(key) for key in ("system", "system_prompt")}, notes)
    if len(messages := with_system(branch.messages, system)) > len(branch.messages):
        branch.messages = messages
        branch.calls = {at + 1: call for at, call in branch.calls.items()}
        branch.context = {at + 1 for at in branch.context}
    branch.tools = read_tools(first(obj(row.get("info")) | row, *_TOOLS)) or read_tools_of(row)
    for call in branch.calls.values():
        call.model = call.model or text(row.get("model")) or None
        call.response_format = read_response_format(row)
    if branch.calls:
        _describe_calls(list(branch.calls.values()), row)
        last = branch.calls[max(branch.calls)]
        last.cost = row_fields.cost(row)
        if len(branch.calls) == 1:  # else the count is for no one turn, and stays in the data
            last.usage = last.usage or read_usage(row.get("usage"))


def _describe_calls(calls: list[Call], row: Json) -> None:
    """Give the row's name to all its calls, its time to the first, its latency to a lone one."""
    of_row = Call()
    row_fields.describe_call(of_row, row)
    for call in calls:
        call.name = call.name or of_row.name
    calls[0].time = calls[0].time or of_row.time
    if len(calls) == 1:
        calls[0].seconds = calls[0].seconds or of_row.seconds


def _assemble(rows: Iterable[tuple[str, Json]]) -> Iterator[Trace]:
    places, raw = zip(*rows, strict=True)
    yield Trace(places[0], [_from_messages(list(raw), set())], standalone=True)
