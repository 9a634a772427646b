"""Sizes far beyond any real task, past which a file is refused before it can exhaust memory."""

from collections.abc import Iterable, Mapping
from typing import Any

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 100
MAX_WORKBOOK_BYTES = 1_000_000_000

TOO_LONG = f"longer than the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def check_depth(value: Any) -> None:
    level: Iterable[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        # Keyed by identity, so that a list that holds itself twice does not double each time.
        containers = {id(v): v for v in level if isinstance(v, dict | list | tuple)}.values()
        if not containers:
            return
        level = [v for c in containers for v in (c.values() if isinstance(c, Mapping) else c)]
    raise ValueError(f"the row is {TOO_DEEP}")
