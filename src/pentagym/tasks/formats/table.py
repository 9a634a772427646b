"""What CSV files and worksheets share: a header to find, and cells that are all text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from pentagym.core.errors import InputError
from pentagym.system.readers import explain_json, parse_json
from pentagym.tasks.rows import NEMO_GYM_REQUEST, Columns, Layout, Row, find_layout, fold

HEADER_SEARCH_ROWS = 30


class Record(NamedTuple):
    where: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def read(records: Iterable[Record], columns: Columns) -> Iterator[Row]:
    records = without_blanks(records)
    head = list(islice(records, HEADER_SEARCH_ROWS))
    if not head:
        return
    index = find_header(head, columns)
    if index is None:
        index = likeliest_header(head)
    names, layout = _read_header(head[index], columns)
    for record in chain(head[index + 1 :], records):
        try:
            fields = _fields(record.cells, names, layout)
        except ValueError as error:
            raise InputError(f"{record.where}: {explain_json(error)}") from None
        yield Row(record.where, fields)


def without_blanks(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if any(map(str.strip, record.cells)))


def find_header(head: Sequence[Record], columns: Columns) -> int | None:
    """Return the index of the row that names a prompt column and has only a title above it."""
    lone = None
    widest = 0
    for index, record in enumerate(head):
        names = record.filled
        if columns.has_prompt(names):
            # A task may hold the word "question" too, and then the rows above are no title.
            if len(names) > max(widest, 1) or columns.count_roles(names) > 1:
                return index
            if index == 0 or (lone is None and widest == 1 and index <= 3):
                lone = index  # the only column, unless it turns out to be a title itself
        widest = max(widest, len(names))
    return lone


def likeliest_header(head: Sequence[Record]) -> int:
    """Return the row whose names the error should list when none names a prompt column."""
    return next((index for index, record in enumerate(head[:4]) if len(record.filled) > 1), 0)


def _read_header(header: Record, columns: Columns) -> tuple[list[str], Layout]:
    names = [fold(cell) for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    try:
        layout = find_layout(columns, tuple(dict.fromkeys(filter(None, names))))
    except ValueError as error:
        raise InputError(f"{header.where}: {error}") from None
    ((name, uses),) = Counter(filter(None, names)).most_common(1)
    if uses > 1:
        raise InputError(f"{header.where}: duplicate column {name!r}. Remove or rename one.")
    return names, layout


def _fields(cells: list[str], names: list[str], layout: Layout) -> dict[str, Any]:
    _check_width(cells, names)
    fields: dict[str, Any] = {
        name or f"column {number}": cell  # no header is folded to a name with a space
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
        if name or cell.strip()
    }
    prompt = fields[layout.prompt]
    if len(prompt) < 100 and len(names) > 1 and list(map(fold, cells[: len(names)])) == names:
        raise ValueError("the header is repeated here. Remove this row.")
    fields[layout.prompt] = _prompt(prompt, layout.prompt)
    if layout.answer not in (None, layout.prompt):
        fields[layout.answer] = _answer(fields[layout.answer])
    return fields


def _check_width(cells: list[str], names: list[str]) -> None:
    if len(cells) < len(names):
        raise ValueError(
            f"the row has {len(cells)} of the header's {len(names)} cells. Add the missing ones, "
            "even if empty, and put quotes round a cell that holds a line break."
        )
    if any(map(str.strip, cells[len(names) :])):
        raise ValueError(
            f"the row has more cells than the header's {len(names)}. Name every column, "
            "and put quotes round a cell that holds the separator."
        )


def _prompt(cell: str, column: str) -> Any:
    """A cell can hold a conversation only as JSON."""
    text = cell.strip()
    expected = column in ("messages", NEMO_GYM_REQUEST)
    if not text.startswith(("[", "{")) or not (expected or '"role"' in text):
        return cell
    try:
        value, _, end = parse_json(text, 0)
    except ValueError:
        if expected:
            raise
        return cell
    is_chat = isinstance(value, list) and all(
        isinstance(item, dict) and "role" in item and "content" in item for item in value
    )
    return value if end == len(text) and (expected or is_chat) else cell


def _answer(cell: str) -> str | None:
    # Padding cannot be seen in a spreadsheet, and would fail every exact match. In an answer of
    # several lines it may be indentation.
    trimmed = cell.strip()
    return cell if "\n" in trimmed else trimmed or None
