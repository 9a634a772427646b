"""Tasks as the other stages see them: a stream that can be read any number of times.

MERGED: Tasks from a file, whose format is told from its first bytes and its name.

MERGED: Tasks from a Hugging Face data set.

MERGED: Tasks made by a function.
"""

import gzip
import io
import os
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

from pentagym.core.errors import InputError, describe, near_path, require
from pentagym.core.task import Task
from pentagym.tasks.formats import delimited, json_text, parquet, xlsx
from pentagym.tasks.formats.text import open_text
from pentagym.tasks.rows import Columns, Located, Row, read_item, read_rows, users_code
from pentagym.tasks.source import TaskSource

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


def from_hub(
    name: str,
    *,
    config: str | None = None,
    split: str = "train",
    prompt: str | None = None,
    answer: str | None = None,
    id: str | None = None,
) -> TaskSource:
    """One split of a data set on the Hugging Face Hub, or in a local folder laid out like one.

    `prompt`, `answer` and `id` name columns. Class labels are given as their names.
    """
    label = f"data set {name} ({split})"
    loaded: dict[Path | None, Any] = {}

    def read(base: Path | None) -> Iterator[Located]:
        if base not in loaded:
            # The result is memory-mapped. Keeping it spares each pass a call to the Hub.
            loaded[base] = _load(name, config, split, base)
        return read_rows(_hub_rows(loaded[base], label), Columns(prompt, answer, id))

    return TaskSource(label, read)


def _load(name: str, config: str | None, split: str, base: Path | None) -> Any:
    datasets = require("datasets", "data")
    folder = (base or Path()) / os.path.expanduser(name)  # noqa: PTH111 (as in from_file)
    try:
        return datasets.load_dataset(str(folder) if folder.is_dir() else name, config, split=split)
    except Exception as error:  # datasets raises a dozen unrelated types
        cause = " ".join(describe(error.__cause__ or error).split())
        raise InputError(f"Cannot load data set {name} ({split}): {cause}") from None


def _hub_rows(dataset: Any, label: str) -> Iterator[Row]:
    class_label = require("datasets", "data").ClassLabel
    classes = {k: f.names for k, f in dataset.features.items() if isinstance(f, class_label)}
    for number, fields in enumerate(dataset, 1):
        for key, names in classes.items():
            # Test splits hide their labels as -1.
            fields[key] = None if fields[key] is None or fields[key] < 0 else names[fields[key]]
        yield Row(f"{label}, row {number}", fields)


def generate(
    make: Callable[[random.Random], Mapping[str, Any] | Task], count: int, *, seed: int = 0
) -> TaskSource:
    """`count` tasks from `make(rng)`, which must take all its randomness from `rng`.

    Each task has an rng of its own, so a larger `count` keeps the earlier tasks as they were.
    """
    if not callable(make):
        raise InputError(f"generate needs a function that makes a task, not {type(make).__name__}")
    if not isinstance(count, int) or count < 1:
        raise InputError(f"generate needs a whole count of 1 or more, not {count!r}")
    name = f"generate({getattr(make, '__name__', 'make')})"

    def make_task(index: int) -> Located:
        where, key = f"{name}, task {index}", f"{seed}-{index}"
        with users_code(where):
            item = make(random.Random(key))
        task = read_item(item, where)
        return where, task if task.id else replace(task, id=key)

    def read(base: Path | None) -> Iterator[Located]:
        return (make_task(index) for index in range(count))

    return TaskSource(name, read)


Tasks = str | os.PathLike[str] | Iterable[object]
"""What users may pass as tasks: a file's path, or dicts, Tasks or prompts."""


def as_source(tasks: Tasks, base: Path | None = None) -> TaskSource:
    """Reads nothing. Relative paths start at `base`, unless the source already has one."""
    if isinstance(tasks, str | os.PathLike):
        tasks = from_file(tasks)
    if isinstance(tasks, TaskSource):
        return replace(tasks, base=tasks.base or base)
    # These can be iterated, but give keys, column names or no fixed order.
    misleading = isinstance(tasks, Mapping | Set | bytes) or hasattr(tasks, "columns")
    if misleading or not isinstance(tasks, Iterable):
        raise InputError(
            "tasks must be a file's path or a list of dicts, Tasks or prompts, "
            f"not {type(tasks).__name__}"
        )
    return TaskSource("the task list", _Items(tasks), base)


class _Items:
    def __init__(self, items: Iterable[object]) -> None:
        self._items = items
        self._failure: BaseException | None = None

    def __call__(self, base: Path | None) -> Iterator[Located]:
        self._materialise()
        for index, item in enumerate(self._items):
            where = f"tasks[{index}]"
            yield where, read_item(item, where)

    def _materialise(self) -> None:
        if self._failure:
            # What is left of a half-used iterator must not pass for all the tasks.
            raise self._failure
        if isinstance(self._items, Iterator):
            try:
                with users_code("the task list"):
                    self._items = list(self._items)
            except BaseException as error:
                self._failure = error
                raise
