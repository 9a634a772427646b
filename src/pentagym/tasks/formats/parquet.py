"""Parquet files, a batch of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

from pentagym.core.errors import InputError, require
from pentagym.tasks.rows import Row


def read(stream: BinaryIO, name: str) -> Iterator[Row]:
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    number = 0
    try:
        file = parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        for column, uses in Counter(file.schema_arrow.names).items():
            if uses > 1:
                raise InputError(f"{name}: duplicate column {column!r}. Remove or rename one.")
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            for fields in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield Row(f"{name}, row {number}", fields)
    except (arrow.ArrowException, OSError, KeyError, ValueError) as error:
        place = f"{name}, after row {number}" if number else name
        cause = " ".join(str(error).split())
        raise InputError(f"{place}: the Parquet data is cut off or damaged ({cause})") from None
