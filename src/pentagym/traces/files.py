"""Find log files, and read their rows. A row that cannot be read is skipped, not an error.

A crash can leave half a character, a run of zero bytes or half a row in a log.
"""

import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from pentagym.core import jsonio
from pentagym.core.errors import InputError, near_path
from pentagym.runs.index import ROLLOUTS_FILE, RUN_FILE
from pentagym.system import readers
from pentagym.system.json_cursor import JsonCursor
from pentagym.system.readers import MAX_CHARACTERS, ReadError, TextFile
from pentagym.traces.records import Skip
from pentagym.traces.shapes.messages import is_message
from pentagym.traces.tables import table_rows

Row = tuple[str, Any] | Skip
"""A row's place and value, or why it could not be read."""

_SUFFIXES = (*readers.JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".log", ".eval", ".traj")
_PADDING = " \t\n\ufeff\x1a\0"
# The lists that an object may hold any number of rows in.
_BATCHES = {"data", "observations", "scores", "traces", "resourceSpans", "batches"}
_BATCHES |= {"resourceLogs", "runs", "post", "patch", "batch", "results", "rows", "items"}
_LONG_LIST = 100
# Inspect's and tau2-bench's lists of results, each with the field before it that describes the run.
_RESULTS = {"samples": "eval", "simulations": "info"}
_EVAL_HEADERS = ("header.json", "_journal/start.json")  # an unfinished log has only the second
_MAX_JSON = 250_000_000  # one row may hold every screenshot of a session, in base64
_MAX_ZIP_RATIO = 10_000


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
            yield Skip(row.where, _cause(row)) if isinstance(row, ReadError) else row
    except readers.GZIP_ERRORS:
        yield Skip(name, "the gzip data is cut off or damaged, so the rest of the file is lost")
    except ReadError as error:
        cause = _cause(error)
        stop = "" if cause.endswith("?") else "."
        yield Skip(error.where, f"{cause}{stop} Nothing after that could be read")


def _cause(error: ReadError) -> str:
    """The text near the damage is not repeated: it could be half of a secret."""
    return error.cause.partition(", near ")[0].removesuffix(".")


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
    elif kind == readers.ZIP:
        yield from _eval_rows(stream, name)
    elif kind:
        yield _unsupported(name, kind)
    else:
        is_table = readers.suffix_of(name) in (".csv", ".tsv")
        limit = MAX_CHARACTERS if is_table else _MAX_JSON
        with closing(TextFile(stream, name, limit=limit)) as file:
            if is_table:
                yield from table_rows(file)
            elif _is_document(file.rewind()):
                yield from _document_rows(JsonCursor(file))
            else:
                yield from file.json_lines(_parse_line, _PADDING)


def _unsupported(name: str, kind: str) -> Skip:
    return Skip(name, f"the file is {kind}. Logs can be JSON, CSV, Parquet or Inspect's .eval")


def _eval_rows(stream: BinaryIO, name: str) -> Iterator[Row]:
    """Yield the header and then each sample of an Inspect log, which is a zip of JSON files."""
    if sys.version_info >= (3, 14):
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile

    damaged = (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, RuntimeError, OSError)
    try:
        archive = zipfile.ZipFile(stream)
    except (*damaged, ValueError):
        yield Skip(name, "the zip archive is cut off or damaged")
        return
    # A sample that was run again is written again under its name, and the last one counts.
    members = {member.filename: member for member in archive.infolist()}
    headers = [members[header] for header in _EVAL_HEADERS if header in members][:1]
    samples = [m for path, m in members.items() if re.fullmatch(r"samples/.+\.json", path)]
    if not headers:
        yield _unsupported(name, readers.ZIP)
        return
    if sum(m.file_size for m in samples) > _MAX_ZIP_RATIO * stream.seek(0, os.SEEK_END):
        yield Skip(name, f"the archive unpacks to over {_MAX_ZIP_RATIO:,} times its size")
        return
    for member in headers + samples:
        where = f"{name}, {member.filename[:200]}"
        if member.file_size > _MAX_JSON:
            yield Skip(where, f"it unpacks to more than the limit of {_MAX_JSON:,} bytes")
            continue
        try:
            with archive.open(member) as content:  # the stated size may be false
                row = jsonio.loads_exact(content.read(member.file_size + 1))
        except (*damaged, ValueError):
            yield Skip(where, "its data is cut off or damaged")
        else:
            yield where, row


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
        return jsonio.loads_exact(line.removesuffix(",").encode())
    except ValueError:  # its message would quote the line, which may hold a secret
        raise ValueError("the line is not valid JSON") from None


def _document_rows(cursor: JsonCursor) -> Iterator[Row | ReadError]:
    while start := cursor.peek():
        try:
            if start == "[":
                yield from _array_rows(cursor)
            elif start == "{":
                yield from _object_rows(cursor)
            else:
                yield cursor.where(), cursor.value()[0]
        except ReadError as error:
            if start == "[" or not cursor.skip_to_object():
                raise
            yield error


def _array_rows(cursor: JsonCursor) -> Iterator[Row | ReadError]:
    """Yield a row for each item, unless the array is the messages of one conversation."""
    where, items = cursor.where(), _items(cursor)
    head = list(islice(items, 1))
    if any(is_message(value) and len(value) < 6 for value in _values(head)):
        rows = [*head, *items]
        yield next((row for row in rows if isinstance(row, ReadError)), (where, _values(rows)))
    else:
        yield from chain(head, items)


def _items(cursor: JsonCursor) -> Iterator[tuple[str, Any] | ReadError]:
    for index in cursor.items():
        place, value = f"{cursor.where()} (item {index + 1})", cursor.item()
        yield ReadError(place, value.cause) if isinstance(value, ReadError) else (place, value)


def _values(items: Iterable[tuple[str, Any] | ReadError]) -> list[Any]:
    return [item[1] for item in items if not isinstance(item, ReadError)]


def _object_rows(cursor: JsonCursor) -> Iterator[Row | ReadError]:
    """Yield the object as one row, but stream the items of a long list of rows in it."""
    where, row, streamed = cursor.where(), dict[str, Any](), False
    for key in cursor.members():
        if cursor.peek() != "[" or not (key in _BATCHES or _RESULTS.get(key) in row):
            row[key] = cursor.value()[0]
        elif key in _RESULTS:
            yield where, row | {key: []}
            yield from _wrapped(_items(cursor), key)
            row, streamed = {}, True
        else:
            items = _items(cursor)
            head = list(islice(items, _LONG_LIST))
            if any(map(is_message, _values(head)[:1])):
                row[key] = [readers.or_raise(item)[1] for item in chain(head, items)]
            elif len(head) < _LONG_LIST:
                yield from (item for item in head if isinstance(item, ReadError))
                row[key] = _values(head)
            else:
                # A resource's spans mean nothing without the key that they are under.
                wrap = key.startswith(("resource", "batches", "observations"))
                yield from _wrapped(chain(head, items), key) if wrap else chain(head, items)
                streamed = True
    if not streamed or not row.keys().isdisjoint(("trace", "id", *_BATCHES)):
        yield where, row


def _wrapped(items: Iterable[tuple[str, Any] | ReadError], key: str) -> Iterator[Row | ReadError]:
    return (row if isinstance(row, ReadError) else (row[0], {key: [row[1]]}) for row in items)
