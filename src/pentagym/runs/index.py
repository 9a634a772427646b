"""Read a run folder, which may still be being written.

`rollouts.jsonl` is append-only: a retry adds a line that supersedes the attempt's earlier one, and
a kill can leave the last line torn. Everything that walks its lines uses `Scanner`.

Until a recording is closed, a line may instead add a turn to an earlier one: see `continuation`.
`Scanner` and `whole_line` join such lines, so their callers see only whole rollouts.
"""

import hashlib
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from pentagym.core import jsonio
from pentagym.core.errors import InputError, describe, near_path
from pentagym.core.rollout import Rollout
from pentagym.runs.media import MediaStore
from pentagym.runs.records import FORMAT_VERSION, Record, RunRecord, parse_rollout

RUN_FILE = "run.json"
ROLLOUTS_FILE = "rollouts.jsonl"
METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"

PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError)
"""What parsing a damaged line can raise."""

_CONTINUES = re.compile(rb'\{"continues":([1-9]\d{0,18}),')
_LOOK_AHEAD_BYTES = 16 << 20

T = TypeVar("T")

AttemptKey = tuple[int, str, bytes, int]
"""Step, phase, task id and sample. Of the lines that share one, the last supersedes the others."""


def read_run(folder: Path) -> RunRecord:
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
    try:
        return RunRecord.read(run)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None


def read_rollouts(run: str | Path) -> Iterator[Rollout]:
    """Stream a run's rollouts, grouped by task. Only each attempt's latest line is read."""
    folder = Path(run).expanduser()
    read_run(folder)
    with closing(RolloutIndex(folder)) as index:
        yield from index


def rollouts_checksum(folder: Path) -> str:
    with (folder / ROLLOUTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


class RolloutIndex:
    """The offset of each attempt's latest line. It is kept on disk, so memory stays flat."""

    def __init__(self, folder: Path) -> None:
        path, self._media = folder / ROLLOUTS_FILE, MediaStore(folder)
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute(
            "CREATE TABLE lines (step, phase, task, sample, scored, crashed, start, number,"
            " PRIMARY KEY (step, phase, task, sample)) WITHOUT ROWID"
        )
        self._file = path.open("rb") if path.exists() else None
        try:
            rows = Scanner(self._file).scan_strictly(_row) if self._file else ()
            self._db.executemany("REPLACE INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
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

    def _read(self, start: int, number: int) -> Rollout:
        assert self._file is not None
        try:
            return parse_rollout(whole_line(self._file, start), self._media)
        except PARSE_ERRORS as error:
            raise _damage_error(self._file, number, error) from None


@dataclass(slots=True)  # quicker to make than a NamedTuple
class Line:
    start: int
    number: int
    data: bytes


class Damaged(NamedTuple):
    """A complete line that could not be parsed."""

    number: int
    error: Exception


class Scanner:
    """Walks the lines of a `rollouts.jsonl` from `offset` to `end`, by default its current size.

    `offset` and `number` advance with the scan, so a later scanner can continue from them.
    """

    def __init__(
        self, file: BinaryIO, offset: int = 0, number: int = 1, end: int | None = None
    ) -> None:
        self._file, self.offset, self.number = file, offset, number
        self.end = os.fstat(file.fileno()).st_size if end is None else end
        self._continued: set[int] = set()
        self._looked_until = 0

    def scan(self, parse: Callable[[Line], T]) -> Iterator[T | Damaged]:
        """Parse each line that is not blank, and stop before a torn last line."""
        self._file.seek(self.offset)
        while self.offset < self.end and (data := self._file.readline(self.end - self.offset)):
            complete, skipped = data.endswith(b"\n"), data.isspace() or self._is_continued(data)
            try:
                if not skipped:
                    parsed: T | Damaged = parse(Line(self.offset, self.number, self._whole(data)))
            except PARSE_ERRORS as error:
                if not complete:  # its writer was killed, or is writing it right now
                    return
                parsed = Damaged(self.number, error)
            self.offset += len(data)
            self.number += complete
            if not skipped:
                yield parsed

    def scan_strictly(self, parse: Callable[[Line], T]) -> Iterator[T]:
        """As `scan`, but raise InputError for damage anywhere except in the last line."""
        for parsed in self.scan(parse):
            if not isinstance(parsed, Damaged):
                yield parsed
            elif self.offset < self.end:
                raise _damage_error(self._file, *parsed)

    def _whole(self, data: bytes) -> bytes:
        if not _CONTINUES.match(data):
            return data
        try:
            return _joined(self._file, self.offset, data)
        finally:
            self._file.seek(self.offset + len(data))

    def _is_continued(self, data: bytes) -> bool:
        """Joining a conversation anew at each of its lines would be quadratic."""
        if not _CONTINUES.match(data):
            return False
        if self.offset >= self._looked_until:
            self._continued, at = set(), self.offset + len(data)
            self._looked_until = min(self.end, at + _LOOK_AHEAD_BYTES)
            while at < self._looked_until and (line := self._file.readline(self.end - at)):
                if (link := _CONTINUES.match(line)) and line.endswith(b"}\n"):
                    self._continued.add(at - int(link[1]))
                at += len(line)
            self._file.seek(self.offset + len(data))
        return self.offset in self._continued


def continuation(distance: int, changed: Record, turn: Record) -> Record:
    """A line that adds a turn to the rollout whose latest line began `distance` bytes earlier.

    `changed` holds the rollout's `task_id` and `sample`, and its fields that have new values.
    """
    return {"continues": distance, **changed, "turn": turn}


def whole_line(file: BinaryIO, start: int) -> bytes:
    """The rollout whose latest line begins at `start`. Raises one of PARSE_ERRORS."""
    file.seek(start)
    data = file.readline()
    return _joined(file, start, data) if _CONTINUES.match(data) else data


def _joined(file: BinaryIO, start: int, data: bytes) -> bytes:
    later = []
    record = jsonio.loads_exact(data)
    key = attempt_key(record)
    while distance := record.pop("continues", 0):
        later.append(record)
        if not 0 < distance <= start:
            raise ValueError("the line that it continues is missing")
        start = file.seek(start - distance)
        if attempt_key(record := jsonio.loads_exact(file.readline())) != key:
            raise ValueError("the line that it continues is missing")
    for added in reversed(later):
        record["turns"].append(added.pop("turn"))
        record |= added
    return jsonio.dumps(record) + b"\n"


def attempt_key(record: Record) -> AttemptKey:
    return _key(
        record.get("step"), record.get("phase", "eval"), record["task_id"], record["sample"]
    )


def _damage_error(file: BinaryIO, number: int, error: Exception) -> InputError:
    return InputError(
        f"{file.name}, line {number}, is damaged ({describe(error)}). Delete that line; "
        "resuming an evaluation then collects its rollout again."
    )


def _row(line: Line) -> tuple[Any, ...]:
    record = jsonio.loads(line.data)
    scored, crashed = record["reward"] is not None, bool(record.get("crashed"))
    return *attempt_key(record), scored, crashed, line.start, line.number


def _key(step: int | None, phase: str, task_id: str, sample: int) -> AttemptKey:
    # The id goes in as bytes because SQLite refuses text with a lone surrogate.
    return -1 if step is None else step, phase, task_id.encode(errors="surrogatepass"), int(sample)
