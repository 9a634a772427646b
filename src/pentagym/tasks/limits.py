"""Sizes far beyond any real task, past which a file is refused before it can exhaust memory."""

from typing import Any

from pentagym.core import jsonio

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 100
MAX_WORKBOOK_BYTES = 1_000_000_000

TOO_LONG = f"longer than the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def check_depth(value: Any) -> None:
    if jsonio.is_deeper(value, MAX_DEPTH):
        raise ValueError(f"the row is {TOO_DEEP}")
