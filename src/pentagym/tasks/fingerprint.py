"""A task's content as bytes that are the same in every process and from every file format."""

import dataclasses
import re
from collections.abc import Mapping, Set
from typing import Any

from pentagym.core import jsonio
from pentagym.core.chat_completions import write_message
from pentagym.core.task import Task

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def prompt_bytes(task: Task) -> bytes:
    return jsonio.dumps(_prompt(task))


def task_bytes(task: Task) -> bytes:
    # A table has no way to tell a missing field from an empty one.
    data = sorted((str(key), _plain(value)) for key, value in task.data.items())
    filled = [pair for pair in data if pair[1] != ""]
    return jsonio.dumps([task.id, _prompt(task), _plain(task.answer), filled])


def addresses_in(task: Task) -> bytes:
    """Of the objects in its data that no hash sees into. They hold only in this process."""
    return "".join(_ADDRESS.findall(str(dict(task.data)))).encode()


def _prompt(task: Task) -> list[dict[str, Any]]:
    if isinstance(task.prompt, str):
        return [{"role": "user", "content": task.prompt}]
    return [write_message(message) for message in task.messages]


def _plain(value: Any) -> Any:
    """Scalars as the text that a table would hold, and containers in a fixed order."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return str(value).lower().removesuffix(".0")
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        # Parquet gives each object the keys of all the others, as nulls.
        return {str(k): _plain(value[k]) for k in sorted(value, key=str) if value[k] is not None}
    return _plain_object(value)


def _plain_object(value: Any) -> Any:
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=str)
    if hasattr(value, "tolist"):  # the text of a long array leaves out its middle
        return _plain(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return _plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    # A memory address differs in each process, and would make every resume fail.
    return _ADDRESS.sub("", str(value))
