"""Codex's session files: items of the Responses dialect, among events that repeat them."""

from collections.abc import Iterable, Iterator
from typing import Any

from pentagym.core.messages import Message, joined
from pentagym.traces.records import Branch, Call, Found, Fragment, Json, Place, Trace
from pentagym.traces.shapes.messages import read_items
from pentagym.traces.shapes.replies import read_usage
from pentagym.traces.shapes.values import dig, obj, objects, seconds, text

NAME = "Codex"

_KINDS = {"session_meta", "turn_context", "response_item", "event_msg", "compacted"}
_EXEC = ("thread.", "turn.", "item.")


def matches(row: Json, place: Place) -> bool:
    kind = text(row.get("type"))
    return ("payload" in row and (kind in _KINDS or NAME in place.memo)) or kind.startswith(_EXEC)


def read(row: Json, place: Place) -> Iterator[Found]:
    kind, payload = text(row["type"]), obj(row.get("payload"))
    if kind.startswith(_EXEC):
        raise ValueError("`codex exec --json` leaves out the prompt. Use ~/.codex/sessions")
    place.memo[NAME] = True
    value: Any = None
    if kind == "response_item":
        value = read_items([payload], place.notes)
    elif kind == "compacted":
        history = read_items(objects(payload.get("replacement_history")), place.notes)
        value = history or [Message("user", text(payload.get("message")))]
    elif kind == "session_meta":
        value = text(payload.get("id")), text(dig(payload, "base_instructions", "text"))
    elif kind == "turn_context":
        value = text(payload.get("model"))
    elif payload.get("type") == "token_count":
        kind, value = "usage", read_usage(dig(payload, "info", "last_token_usage"))
    if value:
        yield Fragment(_assemble, str(place.path), (place.where, kind, value, row.get("timestamp")))


def _assemble(lines: Iterable[tuple[str, str, Any, Any]]) -> Iterator[Trace]:
    trace = Trace("", [branch := Branch([])], standalone=True)
    model, latest, system = None, Call(), []
    for where, kind, value, time in lines:
        trace.where = trace.where or where
        if kind == "session_meta":
            trace.id, system = value[0], [Message("system", value[1])] if value[1] else []
        if kind in ("session_meta", "compacted"):
            start = [*system, *(value if kind == "compacted" else ())]
            trace.branches.append(branch := Branch(start, context=set(range(len(start)))))
        elif kind == "turn_context":
            model = value
        elif kind == "usage":
            latest.usage = value
        elif value[0].role == "assistant" and len(branch.messages) - 1 in branch.calls:
            branch.messages[-1] = joined([branch.messages[-1], *value])
        else:
            if value[0].role == "assistant":
                branch.calls[len(branch.messages)] = latest = Call(model=model, time=seconds(time))
            branch.messages += value
    trace.branches = [branch for branch in trace.branches if branch.calls] or [branch]
    yield trace
