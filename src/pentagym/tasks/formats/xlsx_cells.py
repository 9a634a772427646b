"""A worksheet cell as the text that was typed into it."""

import datetime
import re
from decimal import Decimal
from typing import Any

_EXCEL_DIGITS = 15
_ZEROS_FORMAT = re.compile(r"(?:#,##)?(0+)(?:\.(0+))?(%?)")


def cell_text(cell: Any, formula: Any) -> str:
    """`cell` holds the stored value, and `formula` is the same cell before calculation."""
    value = cell.value
    if value is None:
        # A formula whose result is empty text has the type "str".
        if formula.data_type == "f" and cell.data_type != "str":
            raise ValueError(
                f"cell {formula.coordinate} is a formula with no stored value. Open and save the "
                "file in a spreadsheet program, or format the cell as text."
            )
        return ""
    if cell.data_type == "e":
        raise ValueError(f"cell {cell.coordinate} holds the error {value}. Fix or clear it.")
    if isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)+\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def _number_text(value: float, number_format: str) -> str:
    """Adds the zeros that the format shows, and never rounds away digits that it hides."""
    number = Decimal(value if isinstance(value, int) else f"{value:.{_EXCEL_DIGITS}g}")
    zeros = _ZEROS_FORMAT.fullmatch(number_format.partition(";")[0])
    width, places, percent = zeros.groups("") if zeros else ("", "", "")
    shown = number.scaleb(2) if percent else number
    whole, _, fraction = format(shown, "f").removeprefix("-").partition(".")
    fraction = fraction.ljust(len(places), "0")
    sign = "-" if number < 0 else ""
    return sign + whole.zfill(len(width)) + (f".{fraction}" if fraction else "") + percent
