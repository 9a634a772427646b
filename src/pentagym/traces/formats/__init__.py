"""The envelopes that logs come in, a module each. To add one, write it and list it here."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from pentagym.traces.formats import (
    atif,
    claude_code,
    codex,
    conversations,
    langfuse,
    langsmith,
    litellm,
    otlp,
    request_logs,
    span_rows,
    verifiers,
)
from pentagym.traces.records import BAD_ROW, Found, Json, Place, Skip, cause_of
from pentagym.traces.shapes.messages import are_messages
from pentagym.traces.shapes.values import decoded


class Format(Protocol):
    NAME: str

    def matches(self, row: Json, place: Place) -> bool: ...

    def read(self, row: Json, place: Place) -> Iterable[Found]: ...


# The most particular come first.
FORMATS: tuple[Format, ...] = (
    *(atif, otlp, langsmith, span_rows, langfuse, litellm, claude_code, codex, verifiers),
    *(request_logs, conversations),
)
UNKNOWN = "it is in no known format"

_DEEPEST_WRAPPER = 3


def read_row(value: Any, place: Place, depth: int = 0) -> Iterator[tuple[str, list[Found]]]:
    """What a row holds, by the name of its format. One in no format may be a wrapper for rows."""
    row = {"messages": value} if are_messages(value := decoded(value)) else value
    name = ""
    try:
        if isinstance(row, dict) and (known := _format_of(row, place)):
            name = known.NAME
            yield name, list(known.read(row, place))
            return
    except BAD_ROW as error:
        yield name, [Skip(place.where, cause_of(error))]
        return
    if depth < _DEEPEST_WRAPPER and isinstance(row, list) and row:
        for number, item in enumerate(row, 1):
            inner = replace(place, where=f"{place.where} (item {number})")
            yield from read_row(item, inner, depth + 1)
        return
    for member in row.values() if depth < _DEEPEST_WRAPPER and isinstance(row, dict) else ():
        if isinstance(member, list | dict):
            found = list(read_row(member, place, depth + 1))
            if any(name for name, _ in found):
                yield from found
                name = "wrapper"
    if not name:
        yield "", [Skip(place.where, UNKNOWN)]


def _format_of(row: Json, place: Place) -> Format | None:
    return next((known for known in FORMATS if known.matches(row, place)), None)
