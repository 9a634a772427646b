"""Rows out of files and folders: JSON Lines, JSON, CSV and Parquet, gzipped or not."""

import ast
import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from pentagym.core import jsonio
from pentagym.core.errors import InputError, near_path
from pentagym.runs.index import ROLLOUTS_FILE, RUN_FILE
from pentagym.tasks.formats import parquet
from pentagym.tasks.formats.json_values import Cursor
from pentagym.tasks.formats.text import open_text
from pentagym.tasks.limits import MAX_CHARACTERS, TOO_LONG
from pentagym.traces.records import Skip
from pentagym.traces.shapes.messages import is_message

Row = tuple[str, Any] | Skip
"""Where it is and its value, or why it could not be read."""

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".log")
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"SQLite format": "a database",
    b"version https://git-lfs": "a Git LFS pointer",
}
_DAMAGED_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_UNDECODED = re.compile("[\udc80-\udcff]")
# The lists that an object may hold any number of rows in.
_BATCHES = {"data", "observations", "scores", "traces", "resourceSpans", "batches"}
_BATCHES |= {"resourceLogs", "runs", "post", "patch", "batch", "results", "rows", "items"}
_HELD = 100


def find_files(paths: Iterable[str | os.PathLike[str]]) -> dict[Path, bool]:
    """Each file once, and whether it was named and not just found in a folder."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path in (Path(os.path.expanduser(given)) for given in paths):  # noqa: PTH111
        if _is_run(path):
            raise InputError(f"{path} is a run folder already, and needs no importing.")
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. {near_path(path)}".rstrip())
        if not (path.is_dir() or path.is_file()):
            raise InputError(f"{path} is a pipe or a device. Save the logs to a file.")
        if not (files := list(_walk(path)) if path.is_dir() else [path]):
            raise InputError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}.")
        for file in files:
            found.setdefault(file.resolve(), (file, file is path))
    if not found:
        raise InputError("Name at least one file or folder of logs.")
    return dict(found.values())


def read_rows(file: BinaryIO, name: str) -> Iterator[Row]:
    """Damage that nothing can be read past ends the rows with a Skip."""
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if zipped else file
    try:
        yield from _rows(stream, name)
    except _DAMAGED_GZIP:
        yield Skip(name, "the gzip data is cut off or damaged, so the rest of the file is lost")
    except InputError as error:
        if not str(error).startswith(name):
            raise
        where, _, cause = str(error)[len(name) :].partition(": ")
        # What stood near the fault is not repeated: it could be half of a secret.
        cause = cause.partition(", near ")[0].removesuffix(".")
        yield Skip(name + where, f"{cause}. Nothing after that could be read")


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        folders[:] = sorted(f for f in folders if f[0] != "." and not _is_run(here / f))
        for name in sorted(names):
            # Rotated logs end in a number or a date.
            plain = re.sub(r"[.\d_-]*(\.gz)?$", "", name.lower())
            if name[0] != "." and plain.endswith(_SUFFIXES) and (here / name).is_file():
                yield here / name


def _is_run(path: Path) -> bool:
    return (path / RUN_FILE).is_file() and (path / ROLLOUTS_FILE).is_file()


def _rows(stream: BinaryIO, name: str) -> Iterator[Row]:
    start = stream.read(32)
    stream.seek(0)
    for magic, kind in _UNREADABLE.items():
        if start.startswith(magic):
            return iter([Skip(name, f"the file is {kind}, and not JSON, CSV or Parquet")])
    if start.startswith(b"PAR1"):
        return ((row.where, row.fields) for row in parquet.read(stream, name))
    text = _open(stream, name)
    if Path(name.lower().removesuffix(".gz")).suffix in (".csv", ".tsv"):
        return _table_rows(text, name)
    return _document_rows(text, name) if _is_document(text) else _line_rows(text, name)


def _open(stream: BinaryIO, name: str) -> TextIO:
    """A crash leaves half a character, or zeros, in a log. Only the rows with those are lost."""
    with suppress(InputError, *_DAMAGED_GZIP):
        return open_text(stream, name, None)
    stream.seek(0)
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")


def _is_document(text: TextIO) -> bool:
    """Whether it is an array, or an object that is not on one short line."""
    line = ""
    with suppress(*_DAMAGED_GZIP):
        lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
        line = next((line.strip() for line in lines if line.strip()), "")
        more = next((line for line in lines if line.strip()), "")
        if line.startswith("{") and len(line) <= MAX_CHARACTERS:
            line = "" if line.endswith("}") or more.startswith("{") else line
        elif line.endswith("]") and more.startswith(("[", "{")):
            line = ""
    text.seek(0)
    return bool(re.match(r'\{|\[\s*(?:[\[\]{"]|$)', line))


def _line_rows(text: TextIO, name: str) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        where = f"{name}, line {number}"
        if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(MAX_CHARACTERS)
            yield Skip(where, f"the line is {TOO_LONG}")
        elif line := line.strip(" \t\n\ufeff\x1a\0"):
            yield _parsed(where, line.removesuffix(","), text.errors != "strict")


def _parsed(where: str, line: str, damaged: bool) -> Row:
    if damaged and _UNDECODED.search(line):
        return Skip(where, "the line is not valid UTF-8")
    try:
        return where, jsonio.loads(line)
    except ValueError:
        return Skip(where, "the line is not valid JSON")


def _document_rows(text: TextIO, name: str) -> Iterator[Row]:
    cursor = Cursor(text, name)
    while start := cursor.peek():
        if start == "[":
            yield from _array_rows(cursor)
        elif start == "{":
            yield from _object_rows(cursor)
        else:
            yield cursor.where(), cursor.value()[0]


def _array_rows(cursor: Cursor) -> Iterator[Row]:
    """A row for each item, unless the array is the messages of one conversation."""
    where, messages = cursor.where(), list[Any]()
    for index in cursor.items():
        place, value = f"{cursor.where()} (item {index + 1})", cursor.value()[0]
        if messages or (index == 0 and is_message(value) and len(value) < 6):
            messages.append(value)
        else:
            yield place, value
    if messages:
        yield where, messages


def _object_rows(cursor: Cursor) -> Iterator[Row]:
    """One row, but a list of rows that grows long is handed over a part at a time."""
    where, row, parted = cursor.where(), dict[str, Any](), False
    for key in cursor.members():
        if key not in _BATCHES or cursor.peek() != "[":
            row[key] = cursor.value()[0]
            continue
        items = (cursor.value()[0] for _ in cursor.items())
        row[key] = list(islice(items, _HELD))
        if len(row[key]) < _HELD or is_message(row[key][0]):
            row[key] += items
            continue
        rows = enumerate(chain(row.pop(key), items), 1)
        # A resource's spans mean nothing without the key that they are under.
        wrap = key.startswith(("resource", "batches", "observations"))
        yield from ((f"{where} (item {n})", {key: [item]} if wrap else item) for n, item in rows)
        parted = True
    if not parted or not row.keys().isdisjoint(("trace", "id", *_BATCHES)):
        yield where, row


def _table_rows(text: TextIO, name: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    head = [text.readline(100_000) for _ in range(20)]
    text.seek(0)
    # The header is the first line that is made of several plain names.
    for skipped, line in enumerate(head):  # noqa: B007
        separator = max(",;\t", key=line.count)
        if len([cell for cell in line.split(separator) if cell.strip('" \n')]) > 1:
            break
    else:
        skipped, separator = 0, ","
    reader = csv.reader(islice(text, skipped, None), delimiter=separator, skipinitialspace=True)
    try:
        header = list(map(_column, next(reader, [])))
        start = skipped + reader.line_num + 1
        for cells in reader:
            where, start = f"{name}, line {start}", skipped + reader.line_num + 1
            if any(cells[len(header) :]):
                yield Skip(where, "the row has more cells than the header")
            elif any(map(str.strip, cells)):
                yield where, {k: _cell(v) for k, v in zip(header, cells, strict=False)}
    except csv.Error:
        where = f"{name}, line {skipped + reader.line_num}"
        yield Skip(where, f"a cell is {TOO_LONG}. Nothing after that could be read")


def _column(name: str) -> str:
    """People write "Task ID". A program's camelCase, and names with dots, stay as they are."""
    name = name.strip()
    typed = re.fullmatch(r"[A-Z][A-Za-z_ ]*|[a-z ]+", name)
    return "_".join(name.lower().split()) if typed else name


def _cell(text: str) -> Any:
    if re.fullmatch(r"-?\d+,(?:\d\d?|\d{4,})|-?0,\d+", text):  # a comma that can only be decimal
        return text.replace(",", ".")
    if text.startswith(("[{'", "{'")):  # as pandas writes lists and objects
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return jsonio.loads(jsonio.dumps(ast.literal_eval(text)))
    return None if text in ("", "null", "\\N") else text
