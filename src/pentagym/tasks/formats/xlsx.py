"""Excel workbooks. Each cell reads as the text that was typed into it."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from itertools import islice
from typing import Any, BinaryIO
from zipfile import ZipFile

from pentagym.core.errors import InputError, describe, did_you_mean, require
from pentagym.tasks.formats import table
from pentagym.tasks.formats.table import Record
from pentagym.tasks.media import media_columns
from pentagym.tasks.rows import Columns, Row

_MAX_WORKBOOK_BYTES = 1_000_000_000
_EXCEL_DIGITS = 15
_ZEROS_FORMAT = re.compile(r"(?:#,##)?(0+)(?:\.(0+))?(%?)")
_MERGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+(\d+):[A-Z]+(\d+))"')


def read(stream: BinaryIO, name: str, columns: Columns, sheet: str | None) -> Iterator[Row]:
    try:
        _check_size(stream, name)
        has_pictures = any(part.startswith("xl/media/") for part in ZipFile(stream).namelist())
        # openpyxl shows either a formula or its stored value. Only both reveal a missing value.
        with closing(_load(stream, True)) as values, closing(_load(stream, False)) as formulas:
            sheets = {s.title: _Sheet(name, s, formulas[s.title]) for s in values.worksheets}
            rows = table.read(_choose(sheets, name, columns, sheet).records(), columns)
            yield from (_not_pasted(row, columns) for row in rows) if has_pictures else rows
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{name}: not an xlsx workbook, or a damaged one ({describe(error)})"
        ) from None


def _not_pasted(row: Row, columns: Columns) -> Row:
    """A pasted picture floats above its cell, which is empty."""
    for name in media_columns(tuple(row.fields)) if columns.media != "" else ():
        if not row.fields[name].strip():
            raise InputError(
                f"{row.where}: {name!r} is empty, and pictures in a workbook are not read. Save "
                "each beside the workbook, and write its file's name in the cell."
            )
    return row


class _Sheet:
    def __init__(self, name: str, values: Any, formulas: Any) -> None:
        self._place = f"{name}, sheet {values.title!r}"
        self._values = values
        self._formulas = formulas
        self.visible = values.sheet_state == "visible"
        # Some programs store a wrong size, which would silently cut rows off.
        values.reset_dimensions()
        formulas.reset_dimensions()

    def records(self) -> Iterator[Record]:
        width, merged = 0, self._merged_rows()
        rows = zip(self._values.iter_rows(), self._formulas.iter_rows(), strict=True)
        for number, (values, formulas) in enumerate(rows, 1):
            where = f"{self._place}, row {number}"
            try:
                cells = list(map(_cell_text, values, formulas))
            except ValueError as error:
                raise InputError(f"{where}: {error}") from None
            if number in merged and any(cells):
                raise InputError(
                    f"{where}: cells {merged[number]} are merged across rows, so only the first "
                    "holds the value. Unmerge them and fill in each row."
                )
            # Empty cells at the end of a row are not stored.
            width = max(width, len(cells))
            yield Record(where, cells + [""] * (width - len(cells)))

    def head(self) -> list[Record]:
        """The first rows, unchecked: a broken formula matters only on the sheet that is used."""
        rows = self._values.iter_rows(values_only=True)
        records = (Record("", ["" if v is None else str(v) for v in row]) for row in rows)
        return list(islice(table.without_blanks(records), table.HEADER_SEARCH_ROWS))

    def _merged_rows(self) -> dict[int, str]:
        """Return each merged range by its second row. openpyxl omits them when it streams."""
        merged, tail = {}, b""
        with self._values._get_source() as source:  # noqa: SLF001 (openpyxl has no public way)
            while chunk := source.read(1 << 16):
                for ref, first, last in _MERGE.findall(tail + chunk):
                    if first != last:
                        merged[int(first) + 1] = ref.decode()
                tail = chunk[-100:]
        return merged


def _choose(sheets: dict[str, _Sheet], name: str, columns: Columns, title: str | None) -> _Sheet:
    if title is not None:
        if title not in sheets:
            listed = f"{', '.join(map(repr, sheets))}. {did_you_mean(title, sheets)}".rstrip()
            raise InputError(f"{name}: no sheet {title!r}; found {listed}")
        return sheets[title]
    heads = {title: sheet.head() for title, sheet in sheets.items() if sheet.visible}
    found = [title for title, head in heads.items() if table.find_header(head, columns) is not None]
    if len(found) > 1:
        raise InputError(
            f"{name}: more than one sheet holds tasks: {', '.join(map(repr, found))}. "
            "Choose with from_file(..., sheet='NAME'), or save that sheet on its own."
        )
    return sheets[(found or [title for title, head in heads.items() if head] or list(sheets))[0]]


def _check_size(stream: BinaryIO, name: str) -> None:
    import zipfile  # slow to import, and needed for this format alone

    with zipfile.ZipFile(stream) as archive:
        if sum(part.file_size for part in archive.infolist()) > _MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{name}: the workbook unpacks to more than the limit of {_MAX_WORKBOOK_BYTES:,} "
                "bytes. Save it as CSV."
            )


def _load(stream: BinaryIO, values: bool) -> Any:
    openpyxl = require("openpyxl", "data")
    with warnings.catch_warnings(action="ignore"):  # about styles that it would lose on saving
        return openpyxl.load_workbook(stream, read_only=True, data_only=values, keep_links=False)


def _cell_text(cell: Any, formula: Any) -> str:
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
    """Add the zeros that the format shows, and never round away digits that it hides."""
    number = Decimal(value if isinstance(value, int) else f"{value:.{_EXCEL_DIGITS}g}")
    zeros = _ZEROS_FORMAT.fullmatch(number_format.partition(";")[0])
    width, places, percent = zeros.groups("") if zeros else ("", "", "")
    shown = number.scaleb(2) if percent else number
    whole, _, fraction = format(shown, "f").removeprefix("-").partition(".")
    fraction = fraction.ljust(len(places), "0")
    sign = "-" if number < 0 else ""
    return sign + whole.zfill(len(width)) + (f".{fraction}" if fraction else "") + percent
