"""Read users' files as streams of rows: JSON Lines, JSON, CSV and Parquet, gzipped or not.

Task files and logs are both read through this module. Start at `TextFile`. Damage in one row is
yielded as a `ReadError`, so that the caller chooses between stopping and skipping the row. Damage
that hides the rest of the file is raised.
"""

import codecs
import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar, cast

from pentagym.core import jsonio
from pentagym.core.errors import InputError, require

T = TypeVar("T")

# These are far beyond any real row. They refuse a file before it can exhaust memory.
MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 100
TOO_LONG = f"longer than the limit of {MAX_CHARACTERS:,} characters"
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARQUET, ZIP = "a Parquet file", "a zip archive or a workbook"

_BINARY_KINDS = {
    b"PAR1": PARQUET,
    b"PK\x03\x04": ZIP,
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"SQLite format": "a database",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}
_ZERO_BYTE = (
    "found a zero byte, so the file is damaged, is not text, or is UTF-16 with no byte-order mark. "
    "Save it as UTF-8."
)
_CHUNK = _JSON_CHUNK = 1 << 16
_SPACE = re.compile(r"[ \t\n\ufeff\x1a]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # all but the first have a byte-order mark
_CODE_PAGES = (*(f"cp{n}" for n in (*range(1250, 1258), 874, 932, 949, 950)), "gb18030")

# Bytes that do not decode become this lone surrogate, which valid text never holds. The error can
# then name the line, and the other lines can still be read.
_UNDECODED = "\udcff"
codecs.register_error("pentagym.mark", lambda error: (_UNDECODED, cast(Any, error).end))


class ReadError(InputError):
    """Damage at one place in a file, such as 'tasks.csv, line 7'."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(where, cause)
        self.where, self.cause = where, cause

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


class TextFile:
    """A seekable stream as text, in which every kind of line end reads as a newline.

    Each way of reading it starts again from the beginning.

    Args:
        encoding: None detects it.
        code_pages: Whether the detected encoding may be a Windows code page. Turn it off for JSON,
            which is Unicode, or one torn character would make a UTF-8 file pass for a code page.
        advice: What an error tells the user to do about text that does not decode.
    """

    def __init__(
        self,
        stream: BinaryIO,
        name: str,
        encoding: str | None = None,
        *,
        code_pages: bool = True,
        advice: str = "Save the file as UTF-8.",
    ) -> None:
        encoding = encoding or _detect_encoding(stream, name, code_pages)
        try:
            "a".encode(encoding)
        except LookupError:
            raise ReadError(name, f"there is no text encoding called {encoding!r}") from None
        self.name = name
        self._text = io.TextIOWrapper(stream, encoding, "pentagym.mark")
        self._invalid = f"the text is not valid {encoding.removesuffix('-sig').upper()}. {advice}"

    def rewind(self) -> TextIO:
        """Return the text from its start, with no check for damage."""
        self._text.seek(0)
        return self._text

    def json_lines(
        self, parse: Callable[[str], T], padding: str | None = None
    ) -> Iterator[tuple[str, T] | ReadError]:
        """Yield the place and value of each line that is more than `padding` (default: spaces)."""
        for number, line in enumerate(self._lines(), 1):
            where = f"{self.name}, line {number}"
            if isinstance(line, ReadError):
                yield line
            elif not (content := line.strip(padding)):
                continue
            elif damage := self.find_damage(content):
                yield ReadError(where, damage[1])
            else:
                try:
                    yield where, parse(content)
                except ValueError as error:
                    yield ReadError(where, explain_json(error))

    def csv_rows(
        self, separator: str, *, skip: int, spaced: bool, strict: bool
    ) -> Iterator[tuple[str, list[str]] | ReadError]:
        """Yield the place and cells of each row after the first `skip` lines.

        With `spaced`, spaces after a separator are dropped. With `strict`, a stray quote or a zero
        byte is an error.
        """
        # The limit is shared by the whole process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        lines = map(or_raise, islice(self._lines(), skip, None))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=strict)
        where = f"{self.name}, line {skip + 1}"
        try:
            for cells in reader:
                text = "".join(cells)
                damage = self.find_damage(text if strict else text.replace("\0", ""))
                yield ReadError(where, damage[1]) if damage else (where, cells)
                where = f"{self.name}, line {skip + reader.line_num + 1}"
        except csv.Error as error:
            raise ReadError(where, _explain_csv(error)) from None

    def find_damage(self, text: str) -> tuple[int, str] | None:
        """Return the position and cause of any damage in `text`, which was read from this file."""
        if (at := text.find(_UNDECODED)) >= 0:
            return at, self._invalid
        if (at := text.find("\0")) >= 0:
            return at, _ZERO_BYTE
        return None

    def close(self) -> None:
        self._text.close()

    def _lines(self) -> Iterator[str | ReadError]:
        text = self.rewind()
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                yield ReadError(f"{self.name}, line {number}", f"the line is {TOO_LONG}")
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_CHARACTERS)
            elif line != "\x1a":  # DOS tools end a file with Ctrl-Z
                yield line.lstrip("\ufeff")  # joining files leaves byte-order marks in the middle


def read_text(stream: BinaryIO, name: str) -> str:
    """Return the whole of a small text file, and close it. Raise ReadError if it is damaged."""
    with closing(TextFile(stream, name)) as file:
        text = file.rewind().read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ReadError(name, f"the file is {TOO_LONG}")
    if damage := file.find_damage(text):
        line = text.count("\n", 0, damage[0]) + 1
        raise ReadError(f"{name}, line {line}", damage[1])
    return text


def parquet_rows(stream: BinaryIO, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and fields of each row, with one batch in memory at a time."""
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    number = 0
    try:
        file = parquet.ParquetFile(stream, buffer_size=_CHUNK, pre_buffer=False)
        for column, uses in Counter(file.schema_arrow.names).items():
            if uses > 1:
                raise ReadError(name, f"duplicate column {column!r}. Remove or rename one.")
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            for fields in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield f"{name}, row {number}", fields
    except (arrow.ArrowException, OSError, KeyError, ValueError) as error:
        where = f"{name}, after row {number}" if number else name
        cause = " ".join(str(error).split())
        raise ReadError(where, f"the Parquet data is cut off or damaged ({cause})") from None


def decompressed(file: BinaryIO) -> BinaryIO:
    """Return the content of a file that may be gzipped. Reading it can raise GZIP_ERRORS."""
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if zipped else file


def binary_kind(stream: BinaryIO) -> str | None:
    """Say what the file is, such as PARQUET or 'a PDF', if its first bytes rule out text rows."""
    start = stream.read(32)
    stream.seek(0)
    return next((kind for magic, kind in _BINARY_KINDS.items() if start.startswith(magic)), None)


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def or_raise(row: T | ReadError) -> T:
    if isinstance(row, ReadError):
        raise row
    return row


def check_depth(value: Any) -> None:
    if jsonio.is_deeper(value, MAX_DEPTH):
        raise ValueError(_TOO_DEEP)


def _detect_encoding(stream: BinaryIO, name: str, code_pages: bool) -> str:
    # The sample starts at the first chunk that is more than ASCII, since ASCII suits any encoding
    # and a long file's first accent may come late.
    sample = b""
    with suppress(*GZIP_ERRORS):  # reading the rows will meet the damage again
        chunks = iter(lambda: stream.read(_CHUNK), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii()), b"")
        sample += stream.read(_CHUNK)
    if not sample:
        return "utf-8"
    import chardet  # slow to import

    allowed = _UNICODE + _CODE_PAGES if code_pages else _UNICODE
    found = chardet.detect(
        sample, include_encodings=allowed, no_match_encoding="utf-8", compat_names=False
    )
    encoding = found["encoding"] or "utf-8"  # None is for binary data, which then fails to decode
    if encoding not in _UNICODE:
        _warn_of_code_page(name, encoding, sample)
    return encoding


@cache  # a task file is read on every pass, and one warning is enough
def _warn_of_code_page(name: str, encoding: str, sample: bytes) -> None:
    """Detection can be wrong on a few lines of text, so the user is shown what it gives."""
    words = re.findall(r"\w{0,8}[^\0-\x7f]\w{0,8}", sample.decode(encoding, "replace"))
    logging.getLogger("pentagym").warning(
        "%s is not UTF-8, so it is read as %s, which gives %s. If that is wrong, save it as UTF-8.",
        name,
        encoding,
        ", ".join(map(repr, list(dict.fromkeys(words))[:5])),
    )


def _explain_csv(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a cell is {TOO_LONG}. Is a closing quote missing?"
    cause = "is never closed" if "end of data" in str(error) else "does not close at its cell's end"
    return f'a quote {cause}. Put quotes round the whole cell, and write a quote inside it as "".'


class JsonCursor:
    """Reads a JSON document one value at a time, so that a long array is never in memory."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._text = file, file.rewind()
        self._damage: str | None = None  # of the text that follows the buffer
        self._buffer = ""
        self._at = 0
        self._line = 1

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
                self._advance(error.pos)
                raise ReadError(self._place(), explain_json(error)) from None
            except ValueError as error:
                raise ReadError(where, explain_json(error)) from None
            # A number at the end of the buffer may have more digits to come.
            if not (isinstance(value, int | float) and self._near_end(end) and self._fill()):
                self._advance(end)
                return value, as_typed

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
                raise ReadError(self.where(), _duplicate(key))
            seen.add(key)
            self._take(":")
            yield key

    def _place(self) -> str:
        return f"{self._file.name}, line {self._line}"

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

    def _expected(self, what: str) -> ReadError:
        found = repr(self.peek()) if self.peek() else "the end of the file"
        return ReadError(self.where(), f"not valid JSON: expected {what}, found {found}")

    def _near_end(self, position: int) -> bool:
        return len(self._buffer) - position <= _LONGEST_TOKEN

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _fill(self) -> bool:
        if self._damage:
            self._advance(len(self._buffer))
            raise ReadError(self._place(), self._damage)
        held = len(self._buffer) - self._at
        if held > MAX_CHARACTERS:
            raise ReadError(self._place(), f"the row is {TOO_LONG}")
        # Doubling keeps the time spent on parsing a long value again linear.
        more = self._text.read(min(max(_JSON_CHUNK, held), MAX_CHARACTERS + 1 - held))
        if not more:
            return False
        end, self._damage = self._file.find_damage(more) or (len(more), None)
        self._buffer, self._at = self._buffer[self._at :] + more[:end], 0
        return True


def parse_json(text: str, start: int) -> tuple[Any, Any, int]:
    """Return the value at `start`, a copy with its numbers as text, and where the value ends.

    The copy is None unless parsing could change a field, as from 1.50 to 1.5. The standard library
    does the parsing, because orjson would hide duplicate keys and round long integers.
    """
    try:
        value, end = _VALUES.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        check_depth(value)
    if isinstance(value, dict) and float in map(type, value.values()):
        return value, _AS_TYPED.raw_decode(text, start)[0], end
    return value, None, end


def explain_json(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"not valid JSON: {cause}, near {near!r}"
    if "integer string conversion" in str(error):
        return "a number has too many digits. Put it in quotes."
    return str(error)


def _duplicate(key: str) -> str:
    return f"duplicate key {key[:60]!r}. Remove or rename one."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(_duplicate(key))
    return fields


_VALUES = json.JSONDecoder(object_pairs_hook=_unique)
_AS_TYPED = json.JSONDecoder(parse_float=str, parse_int=str)
