"""A `rollouts.jsonl` whose rollouts keep growing.

Each version of a rollout is appended whole, so after a kill any reader finds every call. That is
about as much to write as the request was to read. Replaced lines are swept out once they fill half
of the file, which keeps its size linear.
"""

import os
import sqlite3
from pathlib import Path

from pentagym.core import jsonio
from pentagym.core.rollout import Rollout
from pentagym.rollout.files import LineLog, atomic
from pentagym.rollout.records import read_rollout, write_rollout

SWEEP_FROM_BYTES = 16 << 20

Attempt = tuple[str, int]
"""A task's id and a sample."""

_COLUMNS = "(task, sample, start, size, UNIQUE (task, sample))"
_ONE = "FROM lines WHERE (task, sample) = (?, ?)"


class GrowingRollouts:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute(f"CREATE TABLE lines {_COLUMNS}")
        self._open()
        self._replaced = start = 0
        with path.open("rb") as lines:
            for line in lines:
                if line.strip():
                    record = jsonio.loads(line)
                    self._note((record["task_id"], record["sample"]), start, len(line))
                start += len(line)

    def get(self, attempt: Attempt) -> Rollout:
        place = self._db.execute(f"SELECT start, size {_ONE}", attempt).fetchone()
        return read_rollout(jsonio.loads(self._read(*place)))

    def next_sample(self, task_id: str) -> int:
        query = "SELECT MAX(sample) FROM lines WHERE task = ?"
        [last] = self._db.execute(query, (task_id,)).fetchone()
        return 0 if last is None else int(last) + 1

    def put(self, rollout: Rollout) -> None:
        start = self._size()
        self._log.append(write_rollout(rollout))
        self._note((rollout.task.id, rollout.sample), start, self._size() - start)
        if self._replaced > max(SWEEP_FROM_BYTES, start // 2):
            self._sweep()

    def close(self) -> None:
        try:
            if self._replaced:
                self._sweep()
        finally:
            self._db.close()
            self._shut()

    def _note(self, attempt: Attempt, start: int, size: int) -> None:
        old = self._db.execute(f"SELECT rowid, size {_ONE}", attempt).fetchone()
        row, replaced = old or (None, 0)
        self._replaced += replaced
        self._db.execute(
            "REPLACE INTO lines (rowid, task, sample, start, size) VALUES (?, ?, ?, ?, ?)",
            (row, *attempt, start, size),
        )

    def _sweep(self) -> None:
        with atomic(self._path) as draft, draft.open("wb") as stream:
            draft.chmod(self._path.stat().st_mode)
            for place in self._db.execute("SELECT start, size FROM lines ORDER BY rowid"):
                stream.write(self._read(*place))
        self._db.executescript(
            f"CREATE TABLE swept {_COLUMNS};"
            "INSERT INTO swept SELECT task, sample, SUM(size) OVER (ORDER BY rowid) - size, size"
            " FROM lines ORDER BY rowid;"
            "DROP TABLE lines; ALTER TABLE swept RENAME TO lines;"
        )
        self._replaced = 0
        self._shut()
        self._open()

    def _read(self, start: int, size: int) -> bytes:
        self._reader.seek(start)
        return self._reader.read(size)

    def _size(self) -> int:
        return os.fstat(self._reader.fileno()).st_size

    def _open(self) -> None:
        self._log = LineLog(self._path)
        self._reader = self._path.open("rb", buffering=0)

    def _shut(self) -> None:
        self._reader.close()
        self._log.close()
