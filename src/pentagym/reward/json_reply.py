"""Find the one JSON value in a reply."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_DEPTH = 64

_OPENING = re.compile(r'\{\s*["}]|\[\s*(?:[\[\]{"\d-]|true|false|null)')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_STEP = {"{": 1, "[": 1, "}": -1, "]": -1}


def parse_json(text: str) -> Any:
    """Strictly, or ValueError. A key given twice would be two answers for one field."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += _STEP.get(token[0], 0)
        if depth > MAX_DEPTH:
            raise ValueError(f"the JSON is nested more than {MAX_DEPTH} deep")
    return json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)


def find_json(reply: str) -> Any:
    """The whole reply, or the one object or array among its words. ValueError says why not."""
    with suppress(ValueError):
        return parse_json(_FENCE.sub("", reply))
    spans = list(dict.fromkeys(_spans(reply)))
    # Beside an object, "[1]" is a footnote.
    spans = [span for span in spans if "{" in span] or spans
    if not spans:
        raise ValueError("the reply holds no JSON")
    first = parse_json(spans[0])
    if any(json.dumps(parse_json(span)) != json.dumps(first) for span in spans[1:]):
        raise ValueError("the reply holds several JSON values")
    return first


def _spans(text: str) -> Iterator[str]:
    """Outermost brackets only, so that a piece of a broken value is never taken for the whole."""
    end = 0
    while opening := _OPENING.search(text, end):
        depth, end = 0, len(text)
        for token in _TOKEN.finditer(text, opening.start()):
            depth += _STEP.get(token[0], 0)
            if not depth:
                end = token.end()
                break
        yield text[opening.start() : end]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("the JSON gives a key twice")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("the JSON holds a number that is not finite")
    return number
