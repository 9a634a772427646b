"""Fast JSON that still handles what orjson refuses: lone surrogates and very large integers."""

import json
from collections.abc import Iterable
from typing import Any

import orjson

from pentagym.core.media import Media

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def dumps(value: Any) -> bytes:
    """Compact JSON. NumPy's values go as Python's, media as its URL, and the rest as its `str`."""
    try:
        return orjson.dumps(value, default=_fallback)
    except orjson.JSONEncodeError:
        return json.dumps(_with_json_keys(value), default=_fallback, separators=(",", ":")).encode()


def loads(text: bytes | str) -> Any:
    """Parse JSON, or raise ValueError. An integer past 64 bits becomes a float."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return _loads_slowly(text)


def loads_exact(text: bytes) -> Any:
    """As `loads`, but integers of any size stay exact."""
    return _loads_slowly(text) if b"0" * 19 in text.translate(_DIGITS_AS_ZERO) else loads(text)


def is_deeper(value: Any, levels: int) -> bool:
    """Whether lists and objects nest more deeply than this. It does not recurse."""
    level: Iterable[Any] = [value]
    for _ in range(levels + 1):
        # Keyed by identity, so that a list that holds itself twice does not double each time.
        containers = {id(v): v for v in level if isinstance(v, dict | list | tuple)}.values()
        if not containers:
            return False
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    return True


def _loads_slowly(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def _fallback(value: Any) -> Any:
    if isinstance(value, Media):
        return value.to_url()
    plain = value.tolist() if hasattr(type(value), "tolist") else value
    # A long double's `tolist` gives a long double again.
    return str(value) if type(plain) is type(value) else plain


def _with_json_keys(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_json_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key if isinstance(key, str | int | float | None) else str(key): _with_json_keys(item)
        for key, item in value.items()
    }
