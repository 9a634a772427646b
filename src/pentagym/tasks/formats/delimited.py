"""CSV and TSV, with whichever separator makes a header appear."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TextIO

from pentagym.core.errors import InputError
from pentagym.tasks.formats import table
from pentagym.tasks.formats.table import Record
from pentagym.tasks.formats.text import numbered_lines
from pentagym.tasks.limits import MAX_CHARACTERS, TOO_LONG
from pentagym.tasks.rows import Columns, Row

_SEPARATORS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)


def read(text: TextIO, name: str, columns: Columns, usual_separator: str) -> Iterator[Row]:
    # The limit is shared by the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    hint = _EXCEL_HINT.fullmatch(text.readline(100))
    separators = hint[1] if hint else dict.fromkeys(usual_separator + _SEPARATORS)
    headers = {s: _header(_records(text, name, s, False), columns) for s in separators}
    separator = max(headers, key=lambda s: (headers[s][0], len(headers[s][1])))
    # In "prompt, answer" the space belongs to the separator, here and in every row.
    rest = [cell for cell in headers[separator][1][1:] if cell]
    spaced = bool(rest) and all(cell.startswith(" ") for cell in rest)
    return table.read(_records(text, name, separator, spaced), columns)


def _header(records: Iterator[Record], columns: Columns) -> tuple[bool, list[str]]:
    """Whether this reading finds a header, and its cells or else those of the likeliest row."""
    head: list[Record] = []
    # A wrong separator breaks the quoting. If the right one does too, the real pass reports it.
    with suppress(InputError):
        head.extend(islice(table.without_blanks(records), table.HEADER_SEARCH_ROWS))
    index = table.find_header(head, columns)
    if index is not None:
        return True, head[index].cells
    return False, head[table.likeliest_header(head)].cells if head else []


def _records(text: TextIO, name: str, separator: str, spaced: bool) -> Iterator[Record]:
    text.seek(0)
    lines = (
        "" if number == 1 and _EXCEL_HINT.fullmatch(line) else line
        for number, line in numbered_lines(text, name)
    )
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    start = 1
    try:
        for cells in reader:
            yield Record(f"{name}, line {start}", cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {start}: {_explain(error)}") from None


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a cell is {TOO_LONG}. Is a closing quote missing?"
    cause = "is never closed" if "end of data" in str(error) else "does not close at its cell's end"
    return f'a quote {cause}. Put quotes round the whole cell, and write a quote inside it as "".'
