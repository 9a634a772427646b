"""Turn a row of any format into a Task: which column is the prompt, the answer and the id."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pentagym.core.dialects.responses import read_conversation
from pentagym.core.errors import InputError, PentagymError, did_you_mean, with_own_frames
from pentagym.core.media import Media
from pentagym.core.messages import Message
from pentagym.core.task import Task
from pentagym.system.readers import check_depth
from pentagym.tasks import media

NEMO_GYM_REQUEST = "responses_create_params"

# The first name of each role wins outright. Two of the others together are ambiguous.
_USUAL_NAMES = {
    "prompt": (
        "prompt",
        "question",
        "input",
        "messages",
        "problem",
        "query",
        "instruction",
        "text",
    ),
    "answer": (
        "answer",
        "target",
        "label",
        "solution",
        "ground_truth",
        "expected",
        "expected_answer",
        "expected_output",
        "correct_answer",
        "final_answer",
        "reference",
        "gold",
        "output",
    ),
    "id": ("id", "task_id"),
}


Located = tuple[str, Task]
"""A task and its place, such as 'tasks.csv, line 7', for error messages."""


class Row(NamedTuple):
    where: str
    fields: Mapping[str, Any]
    as_typed: Mapping[str, Any] | None = None
    """The fields with their numbers as typed, where parsing would turn 1.50 into 1.5."""


class Layout(NamedTuple):
    """The keys of a row that fill each role."""

    prompt: str
    answer: str | None
    id: str | None


@dataclass(frozen=True, slots=True)
class Columns:
    """The user's choice of columns. None leaves a role to the usual names."""

    prompt: str | None = None
    answer: str | None = None
    id: str | None = None
    media: str | None = None
    """One name, or several with commas between them."""

    def has_prompt(self, names: Iterable[str]) -> bool:
        return bool(self._candidates("prompt", list(names)))

    def count_roles(self, names: Sequence[str]) -> int:
        return sum(bool(self._candidates(role, names)) for role in _USUAL_NAMES)

    def pick(self, role: str, names: Sequence[str]) -> str | None:
        found = self._candidates(role, names)
        chosen = getattr(self, role)
        if chosen == "" and not found:  # the user wants no column in this role
            return None
        if len(found) > 1:
            raise ValueError(
                f"more than one column could be the {role}: {_listed(found)}. {_hint(role)}"
            )
        if not found and chosen is not None:
            advice = did_you_mean(chosen, names) or _hint(role)
            raise ValueError(
                f"no column {chosen!r} to use as the {role}; found {_listed(names)}. {advice}"
            )
        return found[0] if found else None

    def _candidates(self, role: str, names: Sequence[str]) -> list[str]:
        chosen = getattr(self, role)
        if chosen is not None:
            return [chosen] if chosen in names else _named(names, [fold(chosen)])
        if role == "prompt" and NEMO_GYM_REQUEST in names:
            return [NEMO_GYM_REQUEST]
        taken = {fold(name) for name in (self.prompt, self.answer) if name is not None}
        usual = [name for name in _USUAL_NAMES[role] if name not in taken]
        found = (role in usual and _named(names, [role])) or _named(names, usual)
        if len(found) > 1 and NEMO_GYM_REQUEST in names:
            # The row's verifier interprets its fields, so ambiguous names are not an error.
            return [name for name in found if name == "expected_answer"]
        return found


def read_rows(rows: Iterable[Row], columns: Columns, folder: Path) -> Iterator[Located]:
    """`folder` holds the files that the rows name."""
    for row in rows:
        try:
            task = _from_row(row, columns, folder)
        except ValueError as error:
            raise InputError(f"{row.where}: {error}") from None
        yield row.where, task


def read_item(item: object, where: str, base: Path | None = None) -> Task:
    """Read a task that was given in Python: a Task, a dict or the text of a prompt."""
    try:
        if isinstance(item, Mapping):
            check_depth(item)
            return _from_row(Row(where, item), Columns(), base or Path())
        if isinstance(item, Task | str):
            task = Task(item) if isinstance(item, str) else item
            if task.data:
                media.warn_if_blind(task)
            return task if task.prompt == () else _with_prompt(task)
        raise ValueError(f"a task must be a dict, a Task or text, not {type(item).__name__}")
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


@lru_cache(maxsize=256)
def find_layout(columns: Columns, names: tuple[str, ...]) -> Layout:
    """Choose the column of each role. Raise ValueError if the names are ambiguous."""
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"a row's keys must be text; found {_listed(names)}")
    prompt = columns.pick("prompt", names)
    if prompt is None:
        raise ValueError(f"no prompt column; found {_listed(names)}. {_hint('prompt')}")
    return Layout(prompt, columns.pick("answer", names), columns.pick("id", names))


def fold(name: str) -> str:
    """A column name without its case and spacing: ' Ground Truth' gives 'ground_truth'."""
    return "_".join(re.sub("[\ufeff\u200b]", "", name).lower().split())


def read_prompt(request: Any) -> str | list[Message]:
    """Read the prompt of a NeMo Gym row, which is a request in the OpenAI Responses dialect."""
    items = request.get("input") if isinstance(request, Mapping) else None
    if not isinstance(items, str | list):
        raise ValueError("responses_create_params needs an 'input': text or a list of messages")
    check_no_media(request)
    if not items or (isinstance(items, str) and not request.get("instructions")):
        return items
    return read_conversation(dict(request))


def check_no_media(request: Mapping[str, Any]) -> None:
    """NeMo Gym's model server turns some keys of a request's `metadata` into part of the prompt."""
    metadata = request.get("metadata")
    for name, value in metadata.items() if isinstance(metadata, Mapping) else ():
        if value and re.match("(audio|image|video)_(data|path|url)", str(name)):
            raise ValueError(f"metadata.{name} is not supported, only text")


@contextmanager
def users_code(where: str) -> Iterator[None]:
    """Report an error in the user's task-making code as bad input, with only its own frames."""
    try:
        yield
    except PentagymError:
        raise
    except Exception as error:
        raise InputError(f"{where}: {with_own_frames(error)}") from None


def _from_row(row: Row, columns: Columns, folder: Path) -> Task:
    layout = find_layout(columns, names := tuple(row.fields))
    if layout.prompt == NEMO_GYM_REQUEST:
        return _from_fields(row, layout, folder)
    named = columns.media or media.media_columns(names)
    if not (named and (found := _media_in(row, names, layout, columns, folder))):
        task = _from_fields(row, layout, folder)
        if named and columns.media != "":
            media.check_not_missing(task, row.fields, columns.media)
        if task.data and columns.media is None:
            media.check_not_blind(task)
        return task
    items = [item for some in found.values() for item in some]
    if layout.prompt in found:  # the harness's system prompt may hold the question
        row = row._replace(fields={**row.fields, layout.prompt: found.pop(layout.prompt)})
    task = _from_fields(row, layout, folder, has_media=True)
    data = {
        name: some if len(some) > 1 or _is_list(row.fields[name]) else some[0]
        for name, some in found.items()
    }
    return replace(task, prompt=media.shown(task.messages, items), data={**task.data, **data})


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, str) and cell.startswith("["))


def _media_in(
    row: Row, names: tuple[str, ...], layout: Layout, columns: Columns, folder: Path
) -> dict[str, list[Media]]:
    """What the model is to be shown, by column."""
    if columns.media is None:
        usual = (name for name in media.media_columns(names) if name not in layout[1:])
        chosen = [name for name in usual if media.names_media(row.fields[name], name, folder)]
    else:
        given = [columns.media] if columns.media in names else columns.media.split(",")
        chosen = [Columns(media=one).pick("media", names) or "" for one in given if one.strip()]
    found = ((name, media.read_column(row.fields[name], name, folder)) for name in chosen)
    return {name: some for name, some in found if some}


def _from_fields(row: Row, layout: Layout, folder: Path, *, has_media: bool = False) -> Task:
    if layout.prompt == NEMO_GYM_REQUEST:
        # A NeMo Gym verifier is sent the whole row, so none of it may go missing.
        prompt, data = read_prompt(row.fields[layout.prompt]), dict(row.fields)
    else:
        prompt = _cell(row, layout.prompt)
        data = {key: value for key, value in row.fields.items() if key not in layout}
        if type(prompt) is not str:
            prompt = media.with_files(prompt, folder, has_column=has_media)
    answer = _cell(row, layout.answer)
    if isinstance(answer, dict) and media.is_held(answer):
        answer = media.read_cell(answer, folder)
    if not isinstance(prompt, str | list | tuple | None):
        raise ValueError(
            f"the prompt ({layout.prompt!r}) must be text or a list of messages, "
            f"not {type(prompt).__name__}"
        )
    if layout.prompt == "prompt" and prompt == [] and data:  # for a user who speaks first
        return Task((), answer, _id(row, layout.id), data)
    task = _with_prompt(Task(prompt or "", answer, _id(row, layout.id), data))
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
        filled = any(message.content.strip() or message.media for message in task.messages)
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
    if row.as_typed and isinstance(row.as_typed[key], str):
        return row.as_typed[key]
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{key!r} is NaN. Give it a value, or null for none.")
    return _scalar_text(value)


def _scalar_text(value: Any) -> Any:
    """Return a scalar as text, and anything else as it is."""
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        value = value.tolist()
    return str(value).lower() if isinstance(value, int | float) else value


def _named(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    squeezed = {_squeeze(name) for name in wanted}
    return [name for name in names if _squeeze(name) in squeezed]


def _squeeze(name: str) -> str:
    return fold(name).replace("_", "").replace("-", "")


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name)[:60] for name in names[:20])
    return (shown + ", ..." if len(names) > 20 else shown) or "no columns"


def _hint(role: str) -> str:
    return f"Choose with --column {role}=NAME, or {role}='NAME' in from_file or from_hub."
