"""Values as JSON, between the tests and the solution. Only plain data is ever copied.

So whatever a solution returns, it is Python's own `==` on built-in types that judges it.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# For each type: itself, to JSON, and back. A subclass comes before its base.
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "int": (int, hex, lambda text: int(text, 16)),  # Python refuses long decimal numbers
    "float": (float, float.hex, float.fromhex),
    "complex": (complex, complex.__repr__, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, Fraction.as_integer_ratio, lambda p: Fraction(p[0], p[1])),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "timedelta": (
        timedelta,
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda p: timedelta(*p),
    ),
}


def encode(value: Any, other: Callable[[Any], list[Any]]) -> Any:
    """`other` encodes whatever is not plain data."""
    if value is None or isinstance(value, (bool, str)):
        return value
    for name, (kind, write, _) in _SCALARS.items():
        if isinstance(value, kind):
            return [name, write(value)]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item, other) for item in value]]
    if isinstance(value, dict):
        return ["dict", [[encode(key, other), encode(item, other)] for key, item in value.items()]]
    return other(value)


def decode(data: Any, other: Callable[[str, Any], Any]) -> Any:
    if data is None or isinstance(data, (bool, str)):
        return data
    name, content = data
    if name in _SCALARS:
        return _SCALARS[name][2](content)
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](decode(item, other) for item in content)
    if name == "dict":
        return {decode(key, other): decode(item, other) for key, item in content}
    return other(name, content)


class Channel:
    """Talks to the host without the standard streams, which the code under test may use."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(3, "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        sys.stdin = os.fdopen(0, closefd=False)

    def exchange(self, message: Any) -> bytes:
        self._out.write(json.dumps(message).encode() + b"\n")
        self._out.flush()
        return self._in.readline()
