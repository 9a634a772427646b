"""Walk through a JSON document that may be too large to hold in memory."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from pentagym.system.readers import (
    NOT_JSON,
    ReadError,
    TextFile,
    explain_duplicate,
    explain_json,
    parse_json,
    too_long,
)

_CHUNK = 1 << 16
_SPACE = re.compile(r"[ \t\n\ufeff\x1a]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_JSON_MARK = re.compile(r'\\.|["\[\]{}\n]')


class JsonCursor:
    """Reads a JSON document one value at a time, so that a long array is never in memory."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._text = file, file.rewind()
        self._buffer = ""
        self._at = 0
        self._line, self._column = 1, 0
        self._after_comma = False

    def where(self) -> str:
        self.peek()
        return self._place()

    def peek(self) -> str:
        """Return the next character that is not a space, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> tuple[Any, Any]:
        """Read the next value. Return it, and its numbers as typed (see `parse_json`)."""
        where = self.where()
        while True:
            try:
                value, as_typed, end = parse_json(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = self._near_end(error.pos) or error.msg.startswith("Unterminated")
                if cut and self._fill():
                    continue
                self._check(error.pos + 1)
                raise ReadError(self._place(error.pos), explain_json(error)) from None
            except ValueError as error:
                raise ReadError(where, explain_json(error)) from None
            # A number at the end of the buffer may have more digits to come.
            if not (isinstance(value, int | float) and self._near_end(end) and self._fill()):
                self._check(end)
                self._advance(end)
                return value, as_typed

    def item(self) -> Any:
        """Read an array's item. Return a ReadError for a broken one, if its end can be found."""
        start, column = self.peek(), self._column
        try:
            return self.value()[0]
        except ReadError as error:
            # Only broken syntax makes the brackets unreliable.
            broken = error.cause.startswith(NOT_JSON)
            if start not in ("{", "[") or not self._skip_value(column if broken else -1):
                raise
            return error

    def skip_to_object(self) -> bool:
        """Move to the next line that starts with an object. Return whether there is one."""
        if self.peek() == "{" and self._column == 0:
            return True
        while (at := self._buffer.find("\n{", self._at)) < 0:
            self._advance(max(self._at, len(self._buffer) - 1))
            if not self._fill():
                return False
        self._advance(at)
        return True

    def items(self) -> Iterator[int]:
        """Stop before each item of an array, which the caller must then read."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Stop before each value of an object, which the caller must then read."""
        seen = set()
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._expected("a key in double quotes")
            key, _ = self.value()
            if key in seen:
                raise ReadError(self.where(), explain_duplicate(key))
            seen.add(key)
            self._take(":")
            yield key

    def _place(self, position: int = 0) -> str:
        line = self._line + self._buffer.count("\n", self._at, position)
        return f"{self._file.name}, line {line}"

    def _check(self, end: int) -> None:
        if damage := self._file.find_damage(self._buffer[self._at : end]):
            raise ReadError(self._place(self._at + damage[0]), damage[1])

    def _skip_value(self, column: int) -> bool:
        """Move past the closing bracket, or to an object that is indented by at most `column`."""
        depth, quoted = 0, False
        while True:
            if not (found := _JSON_MARK.search(self._buffer, self._at)):
                self._advance(max(self._at, len(self._buffer) - 1))  # which may start an escape
                if not self._fill():
                    return False
                continue
            self._advance(found.end())
            if (mark := found[0]) == "\n":
                quoted = False
                if self.peek() == "{" and self._column <= column:
                    self._after_comma = True
                    return True
            elif mark == '"':
                quoted = not quoted
            elif not quoted and (depth := depth + (mark in "[{") - (mark in "]}")) == 0:
                return True

    def _entries(self, opening: str, closing: str) -> Iterator[int]:
        self._take(opening)
        for index in count():
            if self.peek() == closing:
                break
            if index and not self._after_comma:
                self._take(",")
            self._after_comma = False
            yield index
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._expected(repr(character))
        self._advance(self._at + 1)

    def _expected(self, what: str) -> ReadError:
        found = repr(self.peek()) if self.peek() else "the end of the file"
        self._check(self._at + 1)
        return ReadError(self.where(), f"{NOT_JSON}: expected {what}, found {found}")

    def _near_end(self, position: int) -> bool:
        return len(self._buffer) - position <= _LONGEST_TOKEN

    def _advance(self, position: int) -> None:
        if lines := self._buffer.count("\n", self._at, position):
            self._line += lines
            self._column = position - self._buffer.rfind("\n", self._at, position) - 1
        else:
            self._column += position - self._at
        self._at = position

    def _fill(self) -> bool:
        held, limit = len(self._buffer) - self._at, self._file.limit
        if held > limit:
            raise ReadError(self._place(), f"the row is {too_long(limit)}")
        # Doubling keeps the time spent on parsing a long value again linear.
        more = self._text.read(min(max(_CHUNK, held), limit + 1 - held))
        if not more:
            return False
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return True
