"""OpenTelemetry's exports: OTLP spans and logs, also as Tempo writes them, and Jaeger's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pentagym.traces.records import Found, Fragment, Json, Place, Skip, Trace
from pentagym.traces.shapes.spans import Span, assemble
from pentagym.traces.shapes.values import dig, first, number, obj, objects, seconds, snake, text

NAME = "OpenTelemetry"

_RESOURCES = ("resourceSpans", "resource_spans", "batches", "resourceLogs", "resource_logs")
_SCOPES = ("scope_spans", "instrumentation_library_spans", "scope_logs")
_MESSAGES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_DETAILS = "gen_ai.client.inference.operation.details"


@dataclass(frozen=True, slots=True)
class _Event:
    """One message of a call. Exported as a log record, it arrives apart from its span."""

    span: Span
    name: str
    body: Json


def matches(row: Json, place: Place) -> bool:
    resources = objects(first(row, *_RESOURCES))[:1]
    is_otlp = any(not snake(resource).keys().isdisjoint(_SCOPES) for resource in resources)
    return is_otlp or ("traceID" in row and "spans" in row)


def read(row: Json, place: Place) -> Iterator[Found]:
    for raw in objects(row.get("spans")):
        yield from read_span(_from_jaeger(raw), place)
    for resource in objects(first(row, *_RESOURCES)):
        for scope in map(snake, objects(first(snake(resource), *_SCOPES))):
            for raw in objects(scope.get("spans")):
                yield from read_span(snake(raw), place)
            for raw in objects(scope.get("log_records")):
                yield from _read_log(snake(raw), place)


def read_span(row: Json, place: Place, kind: str = "") -> Iterator[Found]:
    """`row` has OTLP's fields, in snake_case."""
    span = _span(row, place)
    span.kind, span.parent = kind, text(row.get("parent_span_id"))
    attributes = _attributes(row.get("attributes"))
    listed = objects(row.get("events"))
    events = [(text(event.get("name")), _attributes(event.get("attributes"))) for event in listed]
    for name, body in events:
        if name in (_DETAILS, "gen_ai.content.prompt", "gen_ai.content.completion"):
            attributes |= body
    span.read_attributes(attributes, place)
    status = text(first(snake(obj(row.get("status"))), "code", "status_code"))
    span.note_failure(status in ("2", "STATUS_CODE_ERROR", "ERROR"))
    yield _fragment(span, span)
    for name, body in events:
        if name in _MESSAGES or name == "gen_ai.choice":
            body = obj(body.get("gen_ai.event.content")) or body
            yield _fragment(span, _Event(_span(row, place), name, body))


def _read_log(row: Json, place: Place) -> Iterator[Found]:
    attributes = _attributes(row.get("attributes"))
    name = text(row.get("event_name") or attributes.get("event.name"))
    if name == _DETAILS:
        yield from read_span(row, place, "call")
    elif name in _MESSAGES or name == "gen_ai.choice":
        span = _span(row, place)
        if not span.id:
            yield Skip(place.where, "a message was logged outside any span")
        else:
            yield _fragment(span, _Event(span, name, obj(_value(row.get("body")))))


def _span(row: Json, place: Place) -> Span:
    id_ = text(row.get("span_id"))
    time = seconds(first(row, "start_time_unix_nano", "start_time", "time_unix_nano", "timestamp"))
    ended = seconds(first(row, "end_time_unix_nano", "end_time"))
    if ended is None and time is not None and (micros := number(row.get("duration"))):
        ended = time + micros / 1e6  # Jaeger, and the JavaScript SDK's console
    return Span(
        f"{place.where} (span {id_[:40]})",
        trace=text(row.get("trace_id")),
        id=id_,
        name=text(row.get("name")),
        time=time,
        ended=ended,
    )


def _fragment(span: Span, value: Span | _Event) -> Fragment:
    return Fragment(_assemble, span.trace or span.where, value)


def _assemble(fragments: Iterable[Span | _Event]) -> Iterator[Trace | Skip]:
    events: dict[str, list[_Event]] = {}

    def spans() -> Iterator[Span]:
        for fragment in fragments:
            if isinstance(fragment, Span):
                yield fragment
            else:
                events.setdefault(fragment.span.id, []).append(fragment)
        yield from map(_from_events, events.values())

    return assemble(spans())


def _from_events(events: list[_Event]) -> Span:
    sent, got = [], []
    for event in events:
        body = event.body
        if event.name == "gen_ai.choice":
            message = {"content": None, "tool_calls": body.get("tool_calls")}
            message |= obj(body.get("message")) | {"role": "assistant"}
            got.append(body | {"message": message})
        elif not got and first(body, "content", "tool_calls", "id"):  # after a choice: a copy
            sent.append(body | {"role": _MESSAGES[event.name], "tool_call_id": body.get("id")})
    span = events[0].span
    span.kind = "call"
    span.read_call([[{"content": None} | m for m in sent]], [{"choices": got[:1]}], set())
    return span


def _attributes(raw: Any) -> Json:
    if isinstance(raw, dict):
        return raw
    return {text(entry.get("key")): _value(entry.get("value")) for entry in objects(raw)}


def _value(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    kind, value = next(iter(snake(raw).items()), ("", None))
    if kind == "array_value":
        return list(map(_value, dig(value, "values") or ()))
    if kind == "kvlist_value":
        return _attributes(dig(value, "values"))
    if kind == "int_value" and isinstance(value, str) and value.lstrip("-").isdecimal():
        return int(value)
    return value if kind.endswith("_value") or not raw else raw


def _from_jaeger(raw: Json) -> Json:
    tags = _attributes(raw.get("tags"))
    logs = [_attributes(log.get("fields")) for log in objects(raw.get("logs"))]
    return {
        "trace_id": raw.get("traceID"),
        "span_id": raw.get("spanID"),
        "parent_span_id": next((to.get("spanID") for to in objects(raw.get("references"))), None),
        "name": raw.get("operationName"),
        "start_time": raw.get("startTime"),
        "duration": raw.get("duration"),
        "attributes": tags,
        "events": [{"name": log.get("event"), "attributes": log} for log in logs],
        "status": {"code": tags.get("otel.status_code")},
    }
