"""Bytes to lines of text, in the encodings that editors and spreadsheets save."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO, TextIO

from pentagym.core.errors import InputError
from pentagym.tasks.formats import code_pages
from pentagym.tasks.limits import MAX_CHARACTERS, TOO_LONG

_CHUNK = 1 << 16
_MARKS = {  # UTF-32 comes first because its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_FIX = "Save the file as UTF-8, or name its encoding, as in from_file(..., encoding='cp1251')."


def open_text(stream: BinaryIO, name: str, encoding: str | None) -> io.TextIOWrapper:
    """The whole file is known to decode, and every kind of line end reads as a newline."""
    declared = _declared_encoding(stream.read(1024), name, encoding)
    encoding = declared or "utf-8"
    line = _first_bad_line(stream, name, encoding)
    if line is not None:
        page = None if declared else _code_page(stream, name)
        if page is None:
            shown = encoding.removesuffix("-sig").upper()
            raise InputError(f"{name}, line {line}: the text is not valid {shown}. {_FIX}")
        encoding = page
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding)


def numbered_lines(text: TextIO, name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            raise InputError(f"{name}, line {number}: the line is {TOO_LONG}")
        # Joining files leaves byte-order marks in the middle, and DOS tools end with Ctrl-Z.
        if line != "\x1a":
            yield number, line.lstrip("\ufeff")


def _declared_encoding(start: bytes, name: str, chosen: str | None) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if chosen is not None:
        try:
            "a".encode(chosen)
        except LookupError:
            raise InputError(f"{name}: there is no text encoding called {chosen!r}") from None
        return chosen
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    if re.search(rb"(?:[\t-~]\0){4}", start):
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return None


def _code_page(stream: BinaryIO, name: str) -> str | None:
    stream.seek(0)
    page = code_pages.detect(iter(lambda: stream.readline(MAX_CHARACTERS), b""))
    if page is None or _first_bad_line(stream, name, page) is not None:
        return None
    _announce(name, page)
    return page


@cache  # a file is read on every pass, and once is enough to say this
def _announce(name: str, page: str) -> None:
    logging.getLogger("pentagym.tasks").warning(
        "%s is not UTF-8, so it is read as %s. If that is wrong, save it as UTF-8.", name, page
    )


def _first_bad_line(stream: BinaryIO, name: str, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for chunk in _chunks(stream):
        state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError:
            decoder.setstate(state)
            return line + _lines_before_error(decoder, chunk)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{name}, line {line}: found a zero byte, so the file is damaged or is not text"
            )
        line += text.count("\n")
    return None


def _lines_before_error(decoder: codecs.IncrementalDecoder, chunk: bytes) -> int:
    lines = 0
    for index in range(len(chunk)):
        try:
            lines += decoder.decode(chunk[index : index + 1]).count("\n")
        except UnicodeError:
            break
    return lines


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    """The file from its start, then one empty chunk to flush a decoder."""
    stream.seek(0)
    yield from iter(lambda: stream.read(_CHUNK), b"")
    yield b""
