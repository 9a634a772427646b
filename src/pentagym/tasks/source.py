"""TaskSource, the stream of tasks that every loader returns, and the digests of a task."""

import dataclasses
import difflib
import hashlib
import logging
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pentagym.core import jsonio
from pentagym.core.dialects.chat import write_message
from pentagym.core.errors import InputError, RunError
from pentagym.core.messages import Part
from pentagym.core.task import Task
from pentagym.tasks.rows import Located

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True, slots=True)
class Scan:
    count: int
    digest: str
    """A hash of all the tasks in order, whatever the limit or the file's format."""
    media: tuple[Task, ...] = dataclasses.field(default=(), compare=False)
    """Within the limit, the first task whose prompt has each kind of media, as bytes or a URL."""


@dataclass(frozen=True, slots=True)
class TaskSource:
    """Tasks that are read afresh, one at a time, by each iteration."""

    name: str
    read: Callable[[Path | None], Iterator[Located]]
    base: Path | None = None
    """Where relative paths start. None is the working directory."""
    filters: tuple[Callable[[Task], bool], ...] = ()

    def __iter__(self) -> Iterator[Task]:
        return (task for _, task in self._numbered() if self._keeps(task))

    def scan(self, limit: int | None = None) -> Scan:
        """Read every task, so that a bad one raises InputError before any model is called."""
        digest, total = hashlib.sha256(), 0
        media: dict[tuple[str, bool], Task] = {}
        with closing(_SeenIds()) as seen:
            for where, task in self._numbered():
                seen.add(task.id, where)
                if task.answer is None:
                    _warn_of_missed_answer(self.name, tuple(task.data))
                if self._keeps(task):
                    digest.update(task_bytes(task))
                    total += 1
                    if not isinstance(task.prompt, str) and total <= (limit or total):
                        for _, item in (placed for m in task.messages for placed in m.media):
                            media.setdefault((item.kind, bool(item.url)), task)
        if not total:
            raise InputError(f"{self.name} holds no tasks")
        count = total if limit is None else min(limit, total)
        return Scan(count, digest.hexdigest(), tuple(media.values()))

    def _numbered(self) -> Iterator[Located]:
        for position, (where, task) in enumerate(self.read(self.base)):
            yield (
                where,
                task if task.id else Task(task.prompt, task.answer, str(position), task.data),
            )

    def _keeps(self, task: Task) -> bool:
        return not self.filters or all(keep(task) for keep in self.filters)


def prompt_bytes(task: Task) -> bytes:
    return jsonio.dumps(_prompt(task))


def task_bytes(task: Task) -> bytes:
    """Return bytes that are the same for a task in every process and from every file format."""
    # A table has no way to tell a missing field from an empty one.
    data = sorted((str(key), _plain(value)) for key, value in task.data.items())
    filled = [pair for pair in data if pair[1] != ""]
    return jsonio.dumps([task.id, _prompt(task), _plain(task.answer), filled])


def addresses_in(task: Task) -> bytes:
    """Return the memory addresses of the opaque objects in its data, valid in this process."""
    return "".join(_ADDRESS.findall(str(dict(task.data)))).encode()


def _prompt(task: Task) -> list[dict[str, Any]]:
    if isinstance(task.prompt, str):
        return [{"role": "user", "content": task.prompt}]
    # Stored runs hold digests that leave names out.
    return [write_message(dataclasses.replace(m, name=None), _by_hash) for m in task.messages]


def _by_hash(part: Part) -> dict[str, Any]:
    return {"text": part} if isinstance(part, str) else {part.kind: part.sha256}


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


@lru_cache(maxsize=256)  # warn once, and not for each task
def _warn_of_missed_answer(source: str, fields: tuple[object, ...]) -> None:
    """A reward that compares the reply with None would give every rollout 0, and say nothing."""
    names = {str(name).lower(): name for name in fields}
    for near in difflib.get_close_matches("answer", names, n=1, cutoff=0.8):
        logging.getLogger("pentagym.tasks").warning(
            "In %s, a task has no answer but has %r. If that is its answer, rename it, or choose "
            "it with --column answer=NAME or from_file(answer=).",
            source,
            names[near],
        )


class _SeenIds:
    """Finds duplicate ids, in memory that does not grow with the number of tasks."""

    def __init__(self) -> None:
        # No name means a private database that spills into a temporary file past its cache.
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA cache_size = -1024; PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE;"
            "CREATE TABLE seen (id BLOB PRIMARY KEY, place BLOB) WITHOUT ROWID"
        )

    def add(self, task_id: str, where: str) -> None:
        key, place = _encode(task_id), where.rpartition(", ")[2]
        try:
            self._database.execute("INSERT INTO seen VALUES (?, ?)", (key, _encode(place)))
        except sqlite3.IntegrityError:
            (first,) = self._database.execute("SELECT place FROM seen WHERE id=?", [key]).fetchone()
            raise InputError(
                f"{where}: duplicate id {task_id[:80]!r}, first used at "
                f"{first.decode(errors='replace')}. Give every task its own id; one that has "
                "none takes its position, counted from 0."
            ) from None
        except sqlite3.OperationalError as error:
            raise RunError(f"Cannot check the task ids in a temporary file: {error}") from None

    def close(self) -> None:
        self._database.close()


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
