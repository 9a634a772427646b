"""Find log files, and read their rows. A row that cannot be read is skipped, not an error.

A crash can leave half a character, a run of zero bytes or half a row in a log.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from pentagym.core import jsonio
from pentagym.core.errors import InputError, near_path
from pentagym.runs.index import ROLLOUTS_FILE, RUN_FILE
from pentagym.system import readers
from pentagym.system.readers import MAX_CHARACTERS, JsonCursor, ReadError, TextFile
from pentagym.traces.records import Skip
from pentagym.traces.shapes.messages import is_message

Row = tuple[str, Any] | Skip
"""A row's place and value, or why it could not be read."""

_SUFFIXES = (*readers.JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".log")
_PADDING = " \t\n\ufeff\x1a\0"
# The lists that an object may hold any number of rows in.
_BATCHES = {"data", "observations", "scores", "traces", "resourceSpans", "batches"}
_BATCHES |= {"resourceLogs", "runs", "post", "patch", "batch", "results", "rows", "items"}
_LONG_LIST = 100


def find_files(paths: Iterable[str | os.PathLike[str]]) -> dict[Path, bool]:
    """Return each file once, with whether the user named it or it was found in a folder."""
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
    """Yield the file's rows. Damage that hides the rest of the file ends them with a Skip."""
    try:
        for row in _rows(readers.decompressed(file), name):
            yield Skip(row.where, row.cause.rstrip(".")) if isinstance(row, ReadError) else row
    except readers.GZIP_ERRORS:
        yield Skip(name, "the gzip data is cut off or damaged, so the rest of the file is lost")
    except ReadError as error:
        # The text near the damage is not repeated: it could be half of a secret.
        cause = error.cause.partition(", near ")[0].removesuffix(".")
        stop = "" if cause.endswith("?") else "."
        yield Skip(error.where, f"{cause}{stop} Nothing after that could be read")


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


def _rows(stream: BinaryIO, name: str) -> Iterator[Row | ReadError]:
    kind = readers.binary_kind(stream)
    if kind == readers.PARQUET:
        yield from readers.parquet_rows(stream, name)
    elif kind:
        yield Skip(name, f"the file is {kind}. Logs can be JSON, CSV or Parquet")
    else:
        is_table = readers.suffix_of(name) in (".csv", ".tsv")
        with closing(TextFile(stream, name, code_pages=is_table)) as file:
            if is_table:
                yield from _table_rows(file)
            elif _is_document(file.rewind()):
                yield from _document_rows(JsonCursor(file))
            else:
                yield from file.json_lines(_parse_line, _PADDING)


def _is_document(text: TextIO) -> bool:
    """Whether the file is an array, or an object that is not on one short line."""
    line = ""
    with suppress(*readers.GZIP_ERRORS):
        lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
        line = next((line.strip() for line in lines if line.strip()), "")
        more = next((line for line in lines if line.strip()), "")
        if line.startswith("{") and len(line) <= MAX_CHARACTERS:
            line = "" if line.endswith("}") or more.startswith("{") else line
        elif line.endswith("]") and more.startswith(("[", "{")):
            line = ""
    return bool(re.match(r'\{|\[\s*(?:[\[\]{"]|$)', line))


def _parse_line(line: str) -> Any:
    try:
        return jsonio.loads(line.removesuffix(","))
    except ValueError:  # its message would quote the line, which may hold a secret
        raise ValueError("the line is not valid JSON") from None


def _document_rows(cursor: JsonCursor) -> Iterator[Row]:
    while start := cursor.peek():
        if start == "[":
            yield from _array_rows(cursor)
        elif start == "{":
            yield from _object_rows(cursor)
        else:
            yield cursor.where(), cursor.value()[0]


def _array_rows(cursor: JsonCursor) -> Iterator[Row]:
    """Yield a row for each item, unless the array is the messages of one conversation."""
    where, messages = cursor.where(), list[Any]()
    for index in cursor.items():
        place, value = f"{cursor.where()} (item {index + 1})", cursor.value()[0]
        if messages or (index == 0 and is_message(value) and len(value) < 6):
            messages.append(value)
        else:
            yield place, value
    if messages:
        yield where, messages


def _object_rows(cursor: JsonCursor) -> Iterator[Row]:
    """Yield the object as one row, but stream the items of a long list of rows in it."""
    where, row, streamed = cursor.where(), dict[str, Any](), False
    for key in cursor.members():
        if key not in _BATCHES or cursor.peek() != "[":
            row[key] = cursor.value()[0]
            continue
        items = (cursor.value()[0] for _ in cursor.items())
        row[key] = list(islice(items, _LONG_LIST))
        if len(row[key]) < _LONG_LIST or is_message(row[key][0]):
            row[key] += items
            continue
        rows = enumerate(chain(row.pop(key), items), 1)
        # A resource's spans mean nothing without the key that they are under.
        wrap = key.startswith(("resource", "batches", "observations"))
        yield from ((f"{where} (item {n})", {key: [item]} if wrap else item) for n, item in rows)
        streamed = True
    if not streamed or not row.keys().isdisjoint(("trace", "id", *_BATCHES)):
        yield where, row


def _table_rows(file: TextFile) -> Iterator[Row | ReadError]:
    skip, separator = _find_header(file.rewind())
    rows = file.csv_rows(separator, skip=skip, spaced=True, strict=False)
    header = [_column(name) for row in islice(rows, 1) for name in readers.or_raise(row)[1]]
    for row in rows:
        if isinstance(row, ReadError):
            yield row
            continue
        where, cells = row
        if any(cells[len(header) :]):
            yield Skip(where, "the row has more cells than the header")
        elif any(map(str.strip, cells)):
            yield where, {k: _cell(v) for k, v in zip(header, cells, strict=False)}


def _find_header(text: TextIO) -> tuple[int, str]:
    """Return the index and the separator of the first line that has several cells."""
    for index in range(20):
        line = text.readline(100_000)
        separator = max(",;\t", key=line.count)
        if len([cell for cell in line.split(separator) if cell.strip('" \n')]) > 1:
            return index, separator
    return 0, ","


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
