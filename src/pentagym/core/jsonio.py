"""Fast JSON that still carries what orjson refuses: lone surrogates and very large integers."""

import json
from typing import Any

import orjson


def dumps(value: Any) -> bytes:
    """Compact JSON. Objects that JSON has no form for are written as their `str`."""
    try:
        return orjson.dumps(value, default=str)
    except orjson.JSONEncodeError:
        return json.dumps(value, default=str, separators=(",", ":")).encode()


def loads(text: bytes | str) -> Any:
    """Parse JSON, or raise ValueError."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("JSON is nested too deeply") from None
