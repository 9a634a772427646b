"""Rollouts as a table, a row each: Parquet for programs, CSV for spreadsheets."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pentagym.analysis.export.selection import Selection
from pentagym.core import jsonio
from pentagym.core.dialects.chat import write_message
from pentagym.core.errors import require
from pentagym.core.media import Media
from pentagym.core.messages import text_with_hashes
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task, write_prompt
from pentagym.system.progress import say

Row = dict[str, Any]

_ROWS_IN_MEMORY, _CHARACTERS_IN_MEMORY = 1024, 64 << 20
_COLUMNS = {
    "task_id": "string",
    "sample": "int64",
    "phase": "string",
    "step": "int64",
    "status": "string",
    "reward": "double",
    "error": "string",
    "prompt": "string",
    "answer": "string",
    "reply": "string",
    "turns": "int64",
    "tool_calls": "int64",
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "seconds": "double",
}

# A spreadsheet that is set to split at semicolons or tabs disregards our quotes, so a cell may
# also begin after one of those, or after a line break. It skips blanks before a formula.
_FORMULA_START = re.compile(
    r"""^(?=[\t\r])
    | (?:^|(?<=[;\t\r\n])) (?=(?:[^\S\t\r\n]|["\x00-\x08\ufeff])*[-=+@\uff0d\uff1d\uff0b\uff20])""",
    re.VERBOSE,
)


def write_csv(selection: Selection, path: Path) -> int:
    columns, count, named = _columns(selection), 0, False
    # Excel reads UTF-8 only after a byte-order mark.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(map(_escape_formulas, columns))
        for rollout in selection.above_min_reward():
            named |= any(message.media for message in rollout.task.messages)
            row = _row(replace(rollout, task=_with_labels(rollout.task)))
            writer.writerow(_escape_formulas(row.get(name)) for name in columns)
            count += 1
    if named:
        say("A cell cannot hold the prompts' media, so it names them. Parquet and ATIF carry them.")
    return count


def _with_labels(task: Task) -> Task:
    answer = f"[{task.answer.label}]" if isinstance(task.answer, Media) else task.answer
    if isinstance(task.prompt, str):
        return Task(task.prompt, answer, task.id)
    return Task([m.with_parts([text_with_hashes(m)]) for m in task.messages], answer, task.id)


def write_parquet(selection: Selection, path: Path) -> int:
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    columns = _columns(selection) | {"data": "string", "messages": "string"}
    schema = arrow.schema([(_encodable(name), kind) for name, kind in columns.items()])
    rows, count = _full_rows(selection), 0
    with path.open("wb") as stream, parquet.ParquetWriter(stream, schema) as writer:
        while batch := _next_batch(rows):
            writer.write_table(arrow.Table.from_pylist(batch, schema))
            count += len(batch)
    return count


def _next_batch(rows: Iterator[Row]) -> list[Row]:
    batch, size = [], 0
    for row in islice(rows, _ROWS_IN_MEMORY):
        batch.append(row)
        if (size := size + len(row["messages"]) + len(row["data"])) > _CHARACTERS_IN_MEMORY:
            break
    return batch


def _columns(selection: Selection) -> dict[str, str]:
    rollouts = selection.rollouts("Finding the columns")
    return _COLUMNS | {name: "double" for rollout in rollouts for name in _parts(rollout)}


def _parts(rollout: Rollout) -> Row:
    parts = rollout.score.parts if rollout.score else {}
    return {f"part.{name}": value for name, value in parts.items()}


def _row(rollout: Rollout) -> Row:
    task, usages = rollout.task, [turn.usage for turn in rollout.turns if turn.usage]
    counted = len(usages) == len(rollout.turns)
    prompt = write_prompt(task)
    return {
        "task_id": task.id,
        "sample": rollout.sample,
        "phase": rollout.phase,
        "step": rollout.step,
        "status": rollout.status.value,
        "reward": rollout.reward,
        "error": rollout.error,
        "prompt": _text(prompt),
        "answer": _text(task.answer),
        "reply": rollout.reply,
        "turns": len(rollout.turns),
        "tool_calls": len(rollout.tool_calls),
        "prompt_tokens": sum(usage.prompt_tokens for usage in usages) if counted else None,
        "completion_tokens": sum(usage.completion_tokens for usage in usages) if counted else None,
        "seconds": rollout.seconds,
    } | _parts(rollout)


def _full_rows(selection: Selection) -> Iterator[Row]:
    for rollout in selection.above_min_reward():
        row = _row(rollout)
        row["data"] = _text(rollout.task.data)
        row["messages"] = _text([write_message(message) for message in rollout.messages])
        yield {_encodable(name): _encodable(value) for name, value in row.items()}


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else jsonio.dumps(value).decode()


def _escape_formulas(value: Any) -> Any:
    return _FORMULA_START.sub("'", value) if isinstance(value, str) else value


def _encodable(value: Any) -> Any:
    """Arrow refuses a lone surrogate."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
