"""Langfuse: trace downloads, API responses, ingestion events, and table and blob exports."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pentagym.core import jsonio
from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Usage
from pentagym.traces.records import Call, Found, Json, Place
from pentagym.traces.shapes.replies import read_usage, usage
from pentagym.traces.shapes.requests import (
    read_response_format,
    read_system,
    read_tools,
    read_tools_of,
)
from pentagym.traces.shapes.spans import TASK_IDS, Span, assemble_or_defer
from pentagym.traces.shapes.values import decoded, first, number, obj, objects, seconds, snake, text

NAME = "Langfuse"

_KINDS = {"GENERATION": "call", "TOOL": "tool", "AGENT": "", "SPAN": "", "EVENT": "", "CHAIN": ""}
_KINDS |= dict.fromkeys(("RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"), "")
_EVENTS = {f"{kind}-{verb}" for kind in ("generation", "span") for verb in ("create", "update")}
_EVENTS |= {"trace-create", "score-create", "event-create"}


def matches(row: Json, place: Place) -> bool:
    if _is_trace(trace := obj(row.get("trace"))) or ("observations" in row and "id" in trace):
        return True
    if any(map(_is_observation, objects(row.get("observations"))[:1])):
        return True
    is_event = text(row.get("type")) in _EVENTS and "body" in row
    return is_event or _is_observation(row) or _is_score(row) or _is_trace(row)


def read(row: Json, place: Place) -> Iterator[Found]:
    for span in _spans(row, place):
        yield from assemble_or_defer(span)


def _spans(row: Json, place: Place) -> Iterator[Span]:
    if (event := text(row.get("type"))) in _EVENTS:
        row, kind = obj(row["body"]), event.partition("-")[0]
        readers = {"trace": _trace, "score": _score}
        yield readers.get(kind, _observation)(row | {"type": kind}, place)
    elif _is_observation(row):
        yield _observation(row, place)
    elif _is_score(row):
        yield _score(row, place)
    else:
        trace = obj(row.get("trace")) or row
        # The copies under `trace` have no input or output.
        observations = objects(row.get("observations")) or objects(trace.get("observations"))
        named = text(trace.get("id") or next(map(_trace_id, observations), "")) or place.where
        if "id" in trace:
            yield _trace(trace, place)
        for score in objects(first(row, "scores") or trace.get("scores")):
            yield _score({"trace_id": named} | score, place)
        for observation in observations:
            yield _observation({"trace_id": named} | observation, place)


def _is_observation(row: Json) -> bool:
    return text(row.get("type")).upper() in _KINDS and (
        not row.keys().isdisjoint(("traceId", "trace_id", "startTime", "start_time"))
    )


def _is_score(row: Json) -> bool:
    typed = "dataType" in row or "data_type" in row or ("source" in row and _trace_id(row))
    return bool(typed) and "name" in row and "value" in row


def _is_trace(row: Json) -> bool:
    signs = ("bookmarked", "htmlPath", "html_path")
    return "id" in row and "timestamp" in row and not row.keys().isdisjoint(signs)


def _trace_id(row: Json) -> str:
    return text(first(row, "traceId", "trace_id"))


def _observation(raw: Json, place: Place) -> Span:
    row = snake(raw)
    metadata = obj(row.get("metadata"))
    span = Span(
        f"{place.where} (observation {text(row.get('id'))[:40]})",
        trace=text(row.get("trace_id")),
        id=text(row.get("id")),
        parent=text(row.get("parent_observation_id")),
        kind=_KINDS.get(text(row.get("type")).upper(), ""),
        name=text(row.get("name")),
        time=seconds(row.get("start_time")),
        ended=seconds(row.get("end_time")),
        session=text(row.get("session_id")),
        task_id=text(first(metadata, *TASK_IDS, "experiment_item_id")),
        scores=_score_columns(raw),
    )
    if text(row.get("type")).upper() not in _KINDS:
        place.notes.add("an observation of an unknown type was passed over")
    if span.kind == "call":
        model = text(first(row, "model", "provided_model_name")) or None
        span.call = Call("", model, _usage(row), _cost(row))
        parameters = obj(row.get("model_parameters"))
        span.call.response_format = read_response_format(parameters, metadata)
        span.tools = read_tools_of(metadata) or read_tools_of(parameters) or _definitions(row)
    sent, got = _unquoted(row.get("input")), _unquoted(row.get("output"))
    span.read_attributes(obj(metadata.get("attributes")) or metadata, place, sent, got)
    if span.kind == "call" and text(row.get("type")).upper() != "GENERATION" and not span.reply:
        span.kind = ""
    if span.name == "claude.conversation":
        span.kind, span.system = "agent", read_system(obj(sent), place.notes)
    span.note_failure(row.get("level") == "ERROR")
    return span


def _trace(raw: Json, place: Place) -> Span:
    row = snake(raw)
    span = Span(place.where, text(row.get("id")), "the trace", kind="trace")
    span.session, span.scores = text(row.get("session_id")), _score_columns(raw)
    span.task_id = text(first(obj(row.get("metadata")), *TASK_IDS))
    span.read_call([_unquoted(row.get("input"))], [_unquoted(row.get("output"))], set())
    # It can stand in for missing observations only where it holds real messages.
    if not span.request or span.request.guessed or not span.reply:
        span.request = span.reply = None
    return span


def _score(raw: Json, place: Place) -> Span:
    row = snake(raw)
    span = Span(place.where, text(row.get("trace_id")), f"score {row.get('id') or place.where}")
    span.id += "" if row.get("id") else text([row.get("name"), row.get("value")])
    span.session, span.scored = text(row.get("session_id")), text(row.get("observation_id"))
    numeric = row.get("data_type") in (None, "", "NUMERIC", "BOOLEAN")
    if numeric and (value := number(row.get("value"))) is not None:
        span.scores = [(text(row.get("name")), value)]
    return span


def _score_columns(row: Json) -> list[tuple[str, float]]:
    """A table's export has a column for each score's name, with a list of its values."""
    cells = ((k, decoded(v)) for k, v in row.items() if k not in ("input", "output", "metadata"))
    return [
        (name, value)
        for name, cell in cells
        if isinstance(cell, list) and all(type(value) in (int, float) for value in cell)
        for value in map(number, cell)
        if value is not None
    ]


def _usage(row: Json) -> Usage | None:
    """Cached and reasoning tokens are logged apart from `input` and `output`."""
    details = obj(row.get("usage_details"))
    sums = [
        sum(number(count) or 0 for key, count in details.items() if side in key)
        for side in ("input", "output")
    ]
    cached = {key: number(count) or 0 for key, count in details.items() if "cache" in key}
    written = sum(count for key, count in cached.items() if "creation" in key or "write" in key)
    older = obj(row.get("usage"))
    found = usage(sums[0], sums[1], sum(cached.values()) - written, written) if sums[0] else None
    found = found or usage(older.get("input"), older.get("output"))
    return found or read_usage(details) or read_usage(older) or read_usage(row)


def _cost(row: Json) -> float | None:
    total = obj(row.get("cost_details")).get("total")
    return number(total or first(row, "total_cost", "calculated_total_cost")) or None


def _definitions(row: Json) -> tuple[ToolSpec, ...] | None:
    named = obj(row.get("tool_definitions")).items()
    return read_tools([obj(tool) | {"name": name} for name, tool in named]) or None


def _unquoted(value: Any) -> Any:
    """Plain text is stored as a JSON string by some SDKs, and as it is by others."""
    if isinstance(value, str) and value[:1] == '"':
        with suppress(ValueError):
            return jsonio.loads(value)
    return value
