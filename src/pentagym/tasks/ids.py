"""Finding duplicate ids in memory that does not grow with the number of tasks."""

import sqlite3

from pentagym.core.errors import InputError, RunError


class SeenIds:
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
