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


class GrowingRollouts:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE lines (id PRIMARY KEY, start, size)")
        self._open()
        self._replaced = start = 0
        with path.open("rb") as lines:
            for line in lines:
                if line.strip():
                    self._note(jsonio.loads(line)["task_id"], start, len(line))
                start += len(line)

    def get(self, id_: str) -> Rollout:
        place = self._db.execute("SELECT start, size FROM lines WHERE id = ?", (id_,)).fetchone()
        return read_rollout(jsonio.loads(self._read(*place)))

    def put(self, rollout: Rollout) -> None:
        start = self._size()
        self._log.append(write_rollout(rollout))
        self._note(rollout.task.id, start, self._size() - start)
        if self._replaced > max(SWEEP_FROM_BYTES, start // 2):
            self._sweep()

    def close(self) -> None:
        try:
            if self._replaced:
                self._sweep()
        finally:
            self._db.close()
            self._shut()

    def _note(self, id_: str, start: int, size: int) -> None:
        old = self._db.execute("SELECT rowid, size FROM lines WHERE id = ?", (id_,)).fetchone()
        row, replaced = old or (None, 0)
        self._replaced += replaced
        self._db.execute(
            "REPLACE INTO lines (rowid, id, start, size) VALUES (?, ?, ?, ?)",
            (row, id_, start, size),
        )

    def _sweep(self) -> None:
        with atomic(self._path) as draft, draft.open("wb") as stream:
            draft.chmod(self._path.stat().st_mode)
            for place in self._db.execute("SELECT start, size FROM lines ORDER BY rowid"):
                stream.write(self._read(*place))
        self._db.executescript(
            "CREATE TABLE swept (id PRIMARY KEY, start, size);"
            "INSERT INTO swept SELECT id, SUM(size) OVER (ORDER BY rowid) - size, size"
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
