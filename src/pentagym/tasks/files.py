"""Tasks from a file, whose format is told from its first bytes and its name."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from pentagym.core.errors import InputError
from pentagym.core.suggest import near_path
from pentagym.tasks.columns import Columns
from pentagym.tasks.formats import delimited, json_text, parquet, xlsx
from pentagym.tasks.formats.text import open_text
from pentagym.tasks.rows import Located, Row, read_rows
from pentagym.tasks.stream import TaskSource

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}


def from_file(
    path: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    answer: str | None = None,
    id: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> TaskSource:
    """The tasks in a JSONL, JSON, CSV, TSV, xlsx or Parquet file, gzipped or not.

    `prompt`, `answer` and `id` name columns that do not have one of the usual names. `sheet` and
    `encoding` are needed only where an error asks for them.
    """
    columns = Columns(prompt, answer, id)

    def read(base: Path | None) -> Iterator[Located]:
        # Path.expanduser raises on a name such as ~$tasks.xlsx.
        located = (base or Path()) / os.path.expanduser(path)  # noqa: PTH111
        return read_rows(_file_rows(located, columns, sheet, encoding), columns)

    return TaskSource(os.fspath(path), read)


def _file_rows(
    path: Path, columns: Columns, sheet: str | None, encoding: str | None
) -> Iterator[Row]:
    try:
        with _open(path) as stream:
            yield from _rows(stream, path, columns, sheet, encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path}: the gzip data is cut off or damaged ({error}). Copy or download it again."
        ) from None
    except OSError as error:
        cause = f"{error.strerror or error}. {near_path(path)}".removesuffix(". ")
        raise InputError(f"{path}: cannot read the task file: {cause}") from None


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe or device, which cannot be read twice"
        raise InputError(f"{path} is {kind}. Give the path of a task file.")
    with io.BufferedReader(_Unchanged(path)) as stream:
        zipped = stream.peek(2).startswith(b"\x1f\x8b")
        with cast(BinaryIO, gzip.open(stream)) if zipped else stream as content:
            yield content


class _Unchanged(io.FileIO):
    """A run reads its tasks as it goes, so a file that is written over would drop or add some."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._opened = self._stamp()

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        if self._stamp() != self._opened:
            raise InputError(
                f"{self.name} changed while its tasks were being read. Put it back as it was to "
                "resume, or use another --out."
            )
        return count

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns


def _rows(
    stream: BinaryIO, path: Path, columns: Columns, sheet: str | None, encoding: str | None
) -> Iterator[Row]:
    name, start = str(path), stream.read(32)
    stream.seek(0)
    if start.startswith(b"PK\x03\x04"):
        return xlsx.read(stream, name, columns, sheet)
    if sheet is not None:
        raise InputError(f"{name}: sheet={sheet!r} was given, but this is not an xlsx workbook")
    if start.startswith(b"PAR1"):
        return parquet.read(stream, name)
    for magic, kind in _UNREADABLE.items():
        if start.startswith(magic):
            raise InputError(f"{name} is {kind}. Tasks can be JSONL, JSON, CSV, xlsx or Parquet.")
    return _text_rows(open_text(stream, name, encoding), name, columns)


def _text_rows(text: io.TextIOWrapper, name: str, columns: Columns) -> Iterator[Row]:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    start = text.read(4096).lstrip()
    text.seek(0)
    with text:
        if suffix in (".jsonl", ".ndjson") and not json_text.is_document(start):
            yield from json_text.read_lines(text, name)
        elif suffix in (".json", ".jsonl", ".ndjson") or json_text.looks_like_json(start):
            yield from json_text.read_document(text, name, columns)
        else:
            yield from delimited.read(text, name, columns, "\t" if suffix == ".tsv" else ",")
