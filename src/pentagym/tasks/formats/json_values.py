"""JSON values one at a time, so that a long array is never in memory at once.

The standard library parses each value: orjson would hide duplicate keys and round long integers.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from pentagym.core.errors import InputError
from pentagym.tasks.limits import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, TOO_LONG, check_depth

_CHUNK = 1 << 16
_SPACE = re.compile(r"[ \t\n\ufeff\x1a]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(_duplicate(key))
    return fields


_VALUES = json.JSONDecoder(object_pairs_hook=_unique)
_SPELLINGS = json.JSONDecoder(parse_float=str, parse_int=str)


def decode(text: str, start: int) -> tuple[Any, Any, int]:
    """The value at `start`, a copy with numbers as typed if that could matter, and its end."""
    try:
        value, end = _VALUES.raw_decode(text, start)
    except RecursionError:
        raise ValueError(f"the row is {TOO_DEEP}") from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        check_depth(value)
    if isinstance(value, dict) and float in map(type, value.values()):
        return value, _SPELLINGS.raw_decode(text, start)[0], end
    return value, None, end


def explain(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"not valid JSON: {cause}, near {near!r}"
    if "integer string conversion" in str(error):
        return "a number has too many digits. Put it in quotes."
    return str(error)


class Cursor:
    """A place in a JSON document."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._at = 0
        self._line = 1

    def where(self) -> str:
        self.peek()
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> tuple[Any, Any]:
        """The next value and its spellings."""
        where = self.where()
        while True:
            try:
                value, spellings, end = decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = self._near_end(error.pos) or error.msg.startswith("Unterminated")
                if cut and self._fill():
                    continue
                self._advance(error.pos)
                raise InputError(f"{self._name}, line {self._line}: {explain(error)}") from None
            except ValueError as error:
                raise InputError(f"{where}: {explain(error)}") from None
            # A number at the end of the buffer may have more digits to come.
            if not (isinstance(value, int | float) and self._near_end(end) and self._fill()):
                self._advance(end)
                return value, spellings

    def items(self) -> Iterator[int]:
        """Stops before each item of an array, which the caller must then read."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Stops before each value of an object, which the caller must then read."""
        seen = set()
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._expected("a key in double quotes")
            key, _ = self.value()
            if key in seen:
                raise InputError(f"{self.where()}: {_duplicate(key)}")
            seen.add(key)
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[int]:
        self._take(opening)
        for index in count():
            if self.peek() == closing:
                break
            if index:
                self._take(",")
            yield index
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._expected(repr(character))
        self._at += 1

    def _expected(self, what: str) -> InputError:
        found = repr(self.peek()) if self.peek() else "the end of the file"
        return InputError(f"{self.where()}: not valid JSON: expected {what}, found {found}")

    def _near_end(self, position: int) -> bool:
        return len(self._buffer) - position <= _LONGEST_TOKEN

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _fill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_CHARACTERS:
            raise InputError(f"{self._name}, line {self._line}: the row is {TOO_LONG}")
        # Doubling keeps the time spent on parsing a long value again linear.
        more = self._text.read(min(max(_CHUNK, held), MAX_CHARACTERS + 1 - held))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _duplicate(key: str) -> str:
    return f"duplicate key {key[:60]!r}. Remove or rename one."
