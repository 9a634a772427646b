"""From a row of any format to a Task."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, NamedTuple

from pentagym.core.errors import InputError, PentagymError
from pentagym.core.task import Task
from pentagym.core.tracebacks import with_own_frames
from pentagym.tasks import nemo_gym
from pentagym.tasks.columns import NEMO_GYM_REQUEST, Columns, find_layout
from pentagym.tasks.limits import check_depth

Located = tuple[str, Task]
"""A task and its place, such as 'tasks.csv, line 7', for error messages."""


class Row(NamedTuple):
    where: str
    fields: Mapping[str, Any]
    spellings: Mapping[str, Any] | None = None
    """The fields with their numbers as typed, where parsing would turn 1.50 into 1.5."""


def read_rows(rows: Iterable[Row], columns: Columns) -> Iterator[Located]:
    for row in rows:
        try:
            task = _from_row(row, columns)
        except ValueError as error:
            raise InputError(f"{row.where}: {error}") from None
        yield row.where, task


def read_item(item: object, where: str) -> Task:
    """A task that was given in Python: a Task, a dict or the text of a prompt."""
    try:
        if isinstance(item, Mapping):
            check_depth(item)
            return _from_row(Row(where, item), Columns())
        if isinstance(item, Task | str):
            return _with_prompt(Task(item) if isinstance(item, str) else item)
        raise ValueError(f"a task must be a dict, a Task or text, not {type(item).__name__}")
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


@contextmanager
def users_code(where: str) -> Iterator[None]:
    """A mistake in code that makes tasks is bad input, and shows only that code's frames."""
    try:
        yield
    except PentagymError:
        raise
    except Exception as error:
        raise InputError(f"{where}: {with_own_frames(error)}") from None


def _from_row(row: Row, columns: Columns) -> Task:
    layout = find_layout(columns, tuple(row.fields))
    if layout.prompt == NEMO_GYM_REQUEST:
        # A NeMo Gym verifier is sent the whole row, so none of it may go missing.
        prompt, data = nemo_gym.read_prompt(row.fields[layout.prompt]), dict(row.fields)
    else:
        prompt = _cell(row, layout.prompt)
        data = {key: value for key, value in row.fields.items() if key not in layout}
    if not isinstance(prompt, str | list | tuple | None):
        raise ValueError(
            f"the prompt ({layout.prompt!r}) must be text or a list of messages, "
            f"not {type(prompt).__name__}"
        )
    task = _with_prompt(Task(prompt or "", _cell(row, layout.answer), _id(row, layout.id), data))
    if not isinstance(task.prompt, str) and task.messages[-1].role == "assistant":
        raise ValueError(
            "the prompt ends with an assistant message, which leaves the model nothing to reply "
            "to. If that is the expected reply, move it to an 'answer' column."
        )
    return task


def _with_prompt(task: Task) -> Task:
    if isinstance(task.prompt, str):
        filled = bool(task.prompt.strip())
    else:
        filled = any(message.content.strip() for message in task.messages)
    if not filled:
        raise ValueError("the prompt is empty. Fill it in or remove the row.")
    return task


def _id(row: Row, key: str | None) -> str:
    value = _cell(row, key)
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, Collection):
        raise ValueError(f"the id must be text or a number, not {type(value).__name__}")
    return "" if value is None else str(value)


def _cell(row: Row, key: str | None) -> Any:
    """A field's value, with scalars as text."""
    if key is None:
        return None
    value = row.fields[key]
    if isinstance(value, str) or value is None:
        return value
    if row.spellings and isinstance(row.spellings[key], str):
        return row.spellings[key]
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{key!r} is NaN. Give it a value, or null for none.")
    return _scalar_text(value)


def _scalar_text(value: Any) -> Any:
    """Anything that is not a scalar is left as it is."""
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        value = value.tolist()
    return str(value).lower() if isinstance(value, int | float) else value
