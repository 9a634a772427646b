"""Read a run folder, which may still be being written."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pentagym.core import jsonio
from pentagym.core.errors import InputError, describe, near_path
from pentagym.core.rollout import Rollout
from pentagym.runs.records import Record, read_rollout

FORMAT_VERSION = 1
RUN_FILE = "run.json"
ROLLOUTS_FILE = "rollouts.jsonl"
METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"

_RUN_FIELDS = {"kind": str, "created": str, "settings": dict, "fixed": list, "results": dict}


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / RUN_FILE
    try:
        run: dict[str, Any] = jsonio.loads_exact(path.read_bytes())
        newer = run["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError):
        problem = f"{folder} is not a run folder: it has no {RUN_FILE}."
        raise InputError(f"{problem} {near_path(folder, '*/')}".rstrip()) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({describe(error)}).") from None
    if newer:
        raise InputError(f"{folder} was written by a newer Pentagym. Upgrade to open it.")
    for name, kind in _RUN_FIELDS.items():
        if not isinstance(run.get(name), kind):
            raise InputError(f"{path} is damaged: its {name!r} is missing or of the wrong type.")
    return run


def read_rollouts(run: str | Path) -> Iterator[Rollout]:
    """Stream a run's rollouts, a task's samples together. A retry replaces what it retried."""
    folder = Path(run).expanduser()
    read_run(folder)
    with closing(RolloutIndex(folder)) as index:
        yield from index


def rollouts_checksum(folder: Path) -> str:
    with (folder / ROLLOUTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


class RolloutIndex:
    """Where each attempt's latest line is. It is kept on disk, so memory stays flat."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ROLLOUTS_FILE
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute(
            "CREATE TABLE lines (step, phase, task, sample, scored, crashed, start, number,"
            " PRIMARY KEY (step, phase, task, sample)) WITHOUT ROWID"
        )
        self._file = self._path.open("rb") if self._path.exists() else None
        try:
            self._db.executemany("REPLACE INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._scan())
        except BaseException:
            self.close()
            raise
        self.any_scored = bool(self._db.execute("SELECT 1 FROM lines WHERE scored").fetchone())
        self.any_crashed = bool(self._db.execute("SELECT 1 FROM lines WHERE crashed").fetchone())

    def __iter__(self) -> Iterator[Rollout]:
        places = self._db.execute(
            "SELECT start, number FROM lines ORDER BY step, phase DESC,"
            " MIN(number) OVER (PARTITION BY step, phase, task), sample"
        )
        return (self._read(start, number) for start, number in places)

    def __len__(self) -> int:
        return int(self._db.execute("SELECT COUNT(*) FROM lines").fetchone()[0])

    def scored(self, attempt: Rollout) -> Rollout | None:
        """The stored rollout for the same attempt, if there is one that has a reward or crashed."""
        if not (self.any_scored or self.any_crashed):
            return None
        place = self._db.execute(
            "SELECT start, number FROM lines"
            " WHERE (step, phase, task, sample) = (?, ?, ?, ?) AND (scored OR crashed)",
            _key(attempt.step, attempt.phase, attempt.task.id, attempt.sample),
        ).fetchone()
        return self._read(*place) if place else None

    def close(self) -> None:
        self._db.close()
        if self._file is not None:
            self._file.close()

    def _scan(self) -> Iterator[tuple[Any, ...]]:
        if self._file is None:
            return
        start = 0
        for number, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    yield *_row(jsonio.loads(line)), start, number
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                # A last line that is torn was never finished, or is being written right now.
                if line.endswith(b"\n") and self._file.read(1):
                    raise self._damaged(number, error) from None
                return
            start += len(line)

    def _read(self, start: int, number: int) -> Rollout:
        assert self._file is not None
        self._file.seek(start)
        try:
            return read_rollout(jsonio.loads_exact(self._file.readline()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(number, error) from None

    def _damaged(self, number: int, error: Exception) -> InputError:
        return InputError(
            f"{self._path}, line {number}, is damaged ({describe(error)}). Delete that line; "
            "resuming an evaluation then collects its rollout again."
        )


def _row(record: Record) -> tuple[Any, ...]:
    key = _key(record.get("step"), record.get("phase", "eval"), record["task_id"], record["sample"])
    return *key, record["reward"] is not None, bool(record.get("crashed"))


def _key(step: int | None, phase: str, task_id: str, sample: int) -> tuple[Any, ...]:
    # The id goes in as bytes because SQLite refuses text with a lone surrogate.
    return -1 if step is None else step, phase, task_id.encode(errors="surrogatepass"), int(sample)
