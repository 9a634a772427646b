"""Make a TaskSource from a file, a Hugging Face data set, a function or a list."""

import io
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO, cast

from pentagym.core.errors import InputError, describe, near_path, require
from pentagym.core.task import Task
from pentagym.system import readers
from pentagym.tasks.formats import delimited, json_text, xlsx
from pentagym.tasks.rows import Columns, Located, Row, read_item, read_rows, users_code
from pentagym.tasks.source import TaskSource

Tasks = str | os.PathLike[str] | Iterable[object]
"""What users may pass as tasks: a file's path, or dicts, Tasks or prompts."""

_ENCODING_ADVICE = (
    "Save the file as UTF-8 (in Excel, as CSV UTF-8), or name its encoding, as in "
    "from_file(..., encoding='cp1252')."
)


def from_file(
    path: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    answer: str | None = None,
    id: str | None = None,
    media: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> TaskSource:
    """The tasks in a JSONL, JSON, CSV, TSV, xlsx or Parquet file, gzipped or not.

    `prompt`, `answer`, `id` and `media` name columns that do not have one of the usual names.
    `sheet` and `encoding` are needed only where an error calls for them.
    """
    columns = Columns(prompt, answer, id, media)

    def read(base: Path | None) -> Iterator[Located]:
        # Path.expanduser raises on a name such as ~$tasks.xlsx.
        located = (base or Path()) / os.path.expanduser(path)  # noqa: PTH111
        return read_rows(_file_rows(located, columns, sheet, encoding), columns, located.parent)

    return TaskSource(os.fspath(path), read)


def from_hub(
    name: str,
    *,
    config: str | None = None,
    split: str = "train",
    prompt: str | None = None,
    answer: str | None = None,
    id: str | None = None,
    media: str | None = None,
) -> TaskSource:
    """One split of a data set on the Hugging Face Hub, or in a local folder laid out like one.

    `prompt`, `answer`, `id` and `media` name columns. Class labels are given as their names.
    """
    label = f"data set {name} ({split})"
    loaded: dict[Path | None, Any] = {}

    def read(base: Path | None) -> Iterator[Located]:
        if base not in loaded:
            # The result is memory-mapped. Keeping it spares each pass a call to the Hub.
            loaded[base] = _load_dataset(name, config, split, base)
        dataset, folder = loaded[base]
        return read_rows(_hub_rows(dataset, label), Columns(prompt, answer, id, media), folder)

    return TaskSource(label, read)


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

    def make_task(index: int, base: Path | None) -> Located:
        where, key = f"{name}, task {index}", f"{seed}-{index}"
        with users_code(where):
            item = make(random.Random(key))
        task = read_item(item, where, base)
        return where, task if task.id else replace(task, id=key)

    def read(base: Path | None) -> Iterator[Located]:
        return (make_task(index, base) for index in range(count))

    return TaskSource(name, read)


def as_source(tasks: Tasks, base: Path | None = None) -> TaskSource:
    """Wrap tasks without reading them. Relative paths start at `base`, if the source has none."""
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


def _file_rows(
    path: Path, columns: Columns, sheet: str | None, encoding: str | None
) -> Iterator[Row]:
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or device, which cannot be read twice"
            raise InputError(f"{path} is {kind}. Give the path of a task file.")
        with io.BufferedReader(_Unchanged(path)) as file, readers.decompressed(file) as stream:
            yield from _rows(stream, str(path), columns, sheet, encoding)
    except readers.GZIP_ERRORS as error:
        raise InputError(
            f"{path}: the gzip data is cut off or damaged ({error}). Copy or download it again."
        ) from None
    except OSError as error:
        cause = f"{error.strerror or error}. {near_path(path)}".removesuffix(". ")
        raise InputError(f"{path}: cannot read the task file: {cause}") from None


def _rows(
    stream: BinaryIO, name: str, columns: Columns, sheet: str | None, encoding: str | None
) -> Iterator[Row]:
    """Tell the format from the file's first bytes and its name."""
    kind = readers.binary_kind(stream)
    if kind == readers.ZIP:
        return xlsx.read(stream, name, columns, sheet)
    if sheet is not None:
        raise InputError(f"{name}: sheet={sheet!r} was given, but this is not an xlsx workbook")
    if kind == readers.PARQUET:
        return (Row(*row) for row in readers.parquet_rows(stream, name))
    if kind:
        raise InputError(f"{name} is {kind}. Tasks can be JSONL, JSON, CSV, xlsx or Parquet.")
    return _text_rows(stream, name, columns, encoding)


def _text_rows(
    stream: BinaryIO, name: str, columns: Columns, encoding: str | None
) -> Iterator[Row]:
    suffix = readers.suffix_of(name)
    is_json = suffix in readers.JSON_SUFFIXES
    file = readers.TextFile(stream, name, encoding, advice=_ENCODING_ADVICE)
    with closing(file):
        start = file.rewind().read(4096).lstrip("\ufeff").lstrip()
        if suffix in (".jsonl", ".ndjson") and not json_text.is_document(start):
            yield from json_text.read_lines(file)
        elif is_json or json_text.looks_like_json(start):
            yield from json_text.read_document(file, columns)
        else:
            yield from delimited.read(file, columns, "\t" if suffix == ".tsv" else ",")


class _Unchanged(io.FileIO):
    """Raises if the file is overwritten. A run reads as it goes, and would drop or add tasks."""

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


def _load_dataset(name: str, config: str | None, split: str, base: Path | None) -> tuple[Any, Path]:
    """The data set, and the folder that holds the files that it names."""
    datasets = require("datasets", "data")
    folder = (base or Path()) / os.path.expanduser(name)  # noqa: PTH111 (as in from_file)
    try:
        if folder.is_dir():
            return datasets.load_dataset(str(folder), config, split=split), folder
        cache = Path(require("huggingface_hub.constants", "data").HF_HUB_CACHE)
        return datasets.load_dataset(name, config, split=split), cache
    except Exception as error:  # datasets raises a dozen unrelated types
        cause = " ".join(describe(error.__cause__ or error).split())
        raise InputError(f"Cannot load data set {name} ({split}): {cause}") from None


def _hub_rows(dataset: Any, label: str) -> Iterator[Row]:
    class_label = require("datasets", "data").ClassLabel
    classes = {k: f.names for k, f in dataset.features.items() if isinstance(f, class_label)}
    rows = readers.without_padding(_undecoded(dataset), dataset.features.arrow_schema)
    for number, fields in enumerate(rows, 1):
        for key, names in classes.items():
            # Test splits hide their labels as -1.
            fields[key] = None if fields[key] is None or fields[key] < 0 else names[fields[key]]
        yield Row(f"{label}, row {number}", fields)


def _undecoded(dataset: Any) -> Iterable[dict[str, Any]]:
    """`datasets` would fetch or open whatever a row names, and lose the original bytes."""
    media = [name for name, feature in dataset.features.items() if "decode=True" in repr(feature)]
    media = [name for name in media if "bytes" in str(dataset.features.arrow_schema.field(name))]
    if not media:
        return cast("Iterable[dict[str, Any]]", dataset)
    stored = (row.to_pylist()[0] for row in dataset.select_columns(media).with_format("arrow"))
    others = dataset.remove_columns(media) if len(media) < dataset.num_columns else repeat({})
    return (row | more for more, row in zip(stored, others, strict=False))


class _Items:
    """Reads a Python iterable, and keeps the items of one that can be iterated only once."""

    def __init__(self, items: Iterable[object]) -> None:
        self._items = items
        self._failure: BaseException | None = None

    def __call__(self, base: Path | None) -> Iterator[Located]:
        self._materialise()
        for index, item in enumerate(self._items):
            where = f"tasks[{index}]"
            yield where, read_item(item, where, base)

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
