"""Tasks from a Hugging Face data set."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError, describe, require
from pentagym.tasks.columns import Columns
from pentagym.tasks.rows import Located, Row, read_rows
from pentagym.tasks.stream import TaskSource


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
        return read_rows(_rows(loaded[base], label), Columns(prompt, answer, id))

    return TaskSource(label, read)


def _load(name: str, config: str | None, split: str, base: Path | None) -> Any:
    datasets = require("datasets", "data")
    folder = (base or Path()) / os.path.expanduser(name)  # noqa: PTH111 (as in from_file)
    try:
        return datasets.load_dataset(str(folder) if folder.is_dir() else name, config, split=split)
    except Exception as error:  # datasets raises a dozen unrelated types
        cause = " ".join(describe(error.__cause__ or error).split())
        raise InputError(f"Cannot load data set {name} ({split}): {cause}") from None


def _rows(dataset: Any, label: str) -> Iterator[Row]:
    class_label = require("datasets", "data").ClassLabel
    classes = {k: f.names for k, f in dataset.features.items() if isinstance(f, class_label)}
    for number, fields in enumerate(dataset, 1):
        for key, names in classes.items():
            # Test splits hide their labels as -1.
            fields[key] = None if fields[key] is None or fields[key] < 0 else names[fields[key]]
        yield Row(f"{label}, row {number}", fields)
