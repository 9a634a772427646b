"""LiteLLM's logging payloads, and the spend logs in its database."""

from collections.abc import Iterable

from pentagym.traces.records import Call, Found, Json, Place
from pentagym.traces.shapes.replies import read_usage
from pentagym.traces.shapes.requests import read_response_format, read_system, read_tools_of
from pentagym.traces.shapes.spans import TASK_IDS, Span, assemble_or_defer
from pentagym.traces.shapes.values import dig, first, number, obj, seconds, text

NAME = "LiteLLM"

_NOT_CHAT = ("embedding", "image", "speech", "transcription", "moderation", "rerank")


def matches(row: Json, place: Place) -> bool:
    return "call_type" in row and ("messages" in row or "proxy_server_request" in row)


def read(row: Json, place: Place) -> Iterable[Found]:
    if any(word in text(row["call_type"]) for word in _NOT_CHAT):
        raise ValueError("the call is not a chat")
    parameters = obj(row.get("model_parameters"))
    labels = obj(dig(row, "metadata", "requester_metadata"))
    span = Span(
        place.where,
        trace=text(first(row, "trace_id", "session_id")),
        id=f"{first(row, 'id', 'request_id')} {row.get('startTime')} {row.get('status')}",
        kind="call",
        time=seconds(row.get("startTime")),
        ended=seconds(row.get("endTime")),
        name=text(labels.get("generation_name")),
        task_id=text(first(labels, *TASK_IDS)),
        call=Call("", text(row.get("model")) or None, read_usage(row)),
        tools=read_tools_of(parameters),
        system=read_system(parameters, place.notes),
    )
    span.call.cost = number(first(row, "response_cost", "spend"))
    span.call.response_format = read_response_format(parameters)
    span.call.usage = read_usage(dig(row, "metadata", "usage_object")) or span.call.usage
    sent = obj(row.get("proxy_server_request"))
    span.read_call(
        [sent.get("body", sent), row.get("messages")], [row.get("response")], place.notes
    )
    span.note_failure(row.get("status") == "failure" or row.get("error_str"))
    return assemble_or_defer(span)
