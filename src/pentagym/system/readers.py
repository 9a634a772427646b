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
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar, cast

from pentagym.core import jsonio
from pentagym.core.errors import InputError, require

T = TypeVar("T")

# These are far beyond any real row. They refuse a file before it can exhaust memory.
MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 100
NOT_JSON = "not valid JSON"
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
_ZERO_BYTE = "found a zero byte, so the file is damaged or is not text."
_CHUNK = 1 << 16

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
        encoding: None is UTF-8, or UTF-16 or 32 if the first bytes show that. A code page is never
            guessed: the same bytes are valid words in several, so a guess misreads some files.
        advice: What an error tells the user to do about text that does not decode.
        limit: The most characters in a row.
    """

    def __init__(
        self,
        stream: BinaryIO,
        name: str,
        encoding: str | None = None,
        *,
        advice: str = "Save the file as UTF-8 (in Excel, as CSV UTF-8).",
        limit: int = MAX_CHARACTERS,
    ) -> None:
        encoding = encoding or json.detect_encoding(stream.read(4))
        try:
            "a".encode(encoding)
        except LookupError:
            raise ReadError(name, f"there is no text encoding called {encoding!r}") from None
        self.name, self.limit = name, limit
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
        self, separator: str, *, skip: int, spaced: bool
    ) -> Iterator[tuple[str, list[str]] | ReadError]:
        """Yield the place and cells of each row after the first `skip` lines.

        With `spaced`, spaces after a separator are dropped. A stray quote costs its own row: the
        lines that it ran over are read again, and kept if they are as wide as the first row.
        """
        # The limit is shared by the whole process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        lines = _CsvLines(islice(self._lines(), skip, None), skip + 1)
        parse = partial(csv.reader, delimiter=separator, skipinitialspace=spaced)
        reader, width = parse(lines, strict=True), 0

        def is_row(cells: list[str]) -> bool:
            """In prose, a space follows a comma."""
            return not cells or (len(cells) == width and all(c[:1] != " " for c in cells))

        while True:
            where, again = f"{self.name}, line {lines.start_row()}", lines.is_repeating()
            try:
                if (cells := next(reader, None)) is None:
                    return
            except ReadError as error:
                yield error
            except csv.Error as error:
                yield ReadError(where, _explain_csv(error))
                # Where a file is cut off inside a cell, the lines of that cell are not rows.
                if not lines.is_cut_off() or all(map(is_row, parse(lines.row[1:]))):
                    lines.repeat(where)
            else:
                width = width or len(cells)
                if damage := self.find_damage("".join(cells)):
                    yield ReadError(where, damage[1])
                elif again and not is_row(cells):
                    yield ReadError(where, "the line is part of a cell whose quote is not closed.")
                else:
                    yield where, cells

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
        text, limit = self.rewind(), self.limit
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit and not line.endswith("\n"):
                yield ReadError(f"{self.name}, line {number}", f"the line is {too_long(limit)}")
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_CHARACTERS)
            elif line != "\x1a":  # DOS tools end a file with Ctrl-Z
                yield line.lstrip("\ufeff")  # joining files leaves byte-order marks in the middle


class _CsvLines:
    """Feeds the CSV parser, and keeps the lines of its current row to feed them again."""

    def __init__(self, lines: Iterator[str | ReadError], number: int) -> None:
        self.row: list[str] = []
        self._lines, self._again = lines, deque[str]()
        self._number, self._length = number, 0
        self._ended, self._repeated = False, 0

    def __iter__(self) -> "_CsvLines":
        return self

    def __next__(self) -> str:
        if self._length > MAX_CHARACTERS:
            raise csv.Error("row limit")
        line = self._again.popleft() if self._again else next(self._lines, None)
        self._ended = line is None
        if line is None:
            raise StopIteration
        self._number += 1
        self.row.append(text := or_raise(line))
        self._length += len(text)
        return text

    def start_row(self) -> int:
        """Return the number of the row's first line."""
        self.row, self._length = [], 0
        return self._number

    def is_repeating(self) -> bool:
        return bool(self._again)

    def is_cut_off(self) -> bool:
        return self._ended and not self.row[-1].endswith("\n")

    def repeat(self, where: str) -> None:
        """Feed all but the first line of the row again."""
        self._repeated += len(self.row) - 1
        if self._repeated > 20 * self._number:  # or the time would be quadratic
            raise ReadError(where, "too many rows have a quote that is not closed.")
        self._again.extendleft(reversed(self.row[1:]))
        self._number -= len(self.row) - 1


def too_long(limit: int = MAX_CHARACTERS) -> str:
    return f"longer than the limit of {limit:,} characters"


def read_text(stream: BinaryIO, name: str) -> str:
    """Return the whole of a small text file, and close it. Raise ReadError if it is damaged."""
    with closing(TextFile(stream, name)) as file:
        text = file.rewind().read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ReadError(name, f"the file is {too_long()}")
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
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        size = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
        if size > 4 * MAX_CHARACTERS:
            raise ReadError(name, f"a row is {too_long()}")
        count = min(256, 1 + MAX_CHARACTERS // max(size, 1))  # rows with images are large
        for batch in file.iter_batches(batch_size=count, use_threads=False):
            for fields in without_padding(batch.to_pylist(maps_as_pydicts="strict"), batch.schema):
                number += 1
                yield f"{name}, row {number}", fields
    except (arrow.ArrowException, OSError, KeyError, ValueError) as error:
        where = f"{name}, after row {number}" if number else name
        cause = " ".join(str(error).split())
        raise ReadError(where, f"the Parquet data is cut off or damaged ({cause})") from None


def without_padding(rows: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """Arrow gives each object the keys of all the others in its column, as nulls. Remove those."""
    nested = {column.name: column.type for column in schema if column.type.num_fields}
    for row in rows:
        yield row | {name: _unpadded(row[name], kind) for name, kind in nested.items()}


def _unpadded(value: Any, kind: Any) -> Any:
    """`kind` is the value's Arrow type. A null in a list or a map was really there."""
    if not kind.num_fields or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_unpadded(item, kind.field(0).type) for item in value]
    if isinstance(kind, require("pyarrow", "data").MapType):
        return {key: _unpadded(item, kind.item_type) for key, item in value.items()}
    kinds = {field.name: field.type for field in kind}
    filled = ((key, item) for key, item in value.items() if item is not None)
    return {key: _unpadded(item, kinds[key]) if key in kinds else item for key, item in filled}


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


def _explain_csv(error: csv.Error) -> str:
    if "limit" in str(error):
        return f"a row is {too_long()}. Is a closing quote missing?"
    cause = "is never closed" if "end of data" in str(error) else "does not close at its cell's end"
    return f'a quote {cause}. Put quotes round the whole cell, and write a quote inside it as "".'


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
        return f"{NOT_JSON}: {cause}, near {near!r}"
    if "integer string conversion" in str(error):
        return "a number has too many digits. Put it in quotes."
    return str(error)


def explain_duplicate(key: str) -> str:
    return f"duplicate key {key[:60]!r}. Remove or rename one."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(explain_duplicate(key))
    return fields


_VALUES = json.JSONDecoder(object_pairs_hook=_unique)
_AS_TYPED = json.JSONDecoder(parse_float=str, parse_int=str)
