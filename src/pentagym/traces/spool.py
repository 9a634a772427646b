"""A temporary database for what an import has read, so that its memory use stays flat.

SQLite unlinks a temporary database as it opens it, so not even a kill leaves its text behind.
"""

import sqlite3
from collections.abc import Hashable, Iterator
from itertools import groupby
from typing import Any

from pentagym.core.history import digest
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.runs.pickles import MEDIA_TABLE, Pickles
from pentagym.traces.records import Fragment


class Spool:
    def __init__(self) -> None:
        self.db = sqlite3.connect("")
        self.db.executescript(
            """
            PRAGMA page_size = 16384; PRAGMA cache_size = -32000; PRAGMA journal_mode = OFF;
            CREATE TABLE objects (id INTEGER PRIMARY KEY, data);
            CREATE TABLE fragments (name, object, PRIMARY KEY (name, object)) WITHOUT ROWID;
            CREATE TABLE attached (name, object, PRIMARY KEY (name, object)) WITHOUT ROWID;
            CREATE TABLE counts (name PRIMARY KEY, count) WITHOUT ROWID;
            """
            + MEDIA_TABLE
        )
        self._pickles = Pickles(self.db, _REDUCERS)

    def put(self, value: Any) -> int:
        data = self._pickles.dumps(value)
        return self.db.execute("INSERT INTO objects VALUES (NULL, ?)", [data]).lastrowid or 0

    def get(self, number: int) -> Any:
        (data,) = self.db.execute("SELECT data FROM objects WHERE id = ?", [number]).fetchone()
        return self._pickles.loads(data)

    def add_fragment(self, fragment: Fragment) -> None:
        self.db.execute(
            "INSERT INTO fragments VALUES (?, ?)", [_name(fragment), self.put(fragment)]
        )

    def attach(self, fragment: Fragment, number: int) -> None:
        """Keep a stored object with the fragment's group."""
        self.db.execute("INSERT INTO attached VALUES (?, ?)", [_name(fragment), number])

    def attached(self, fragment: Fragment) -> Iterator[Any]:
        query = "SELECT object FROM attached WHERE name = ? ORDER BY object"
        return (self.get(n) for (n,) in self.db.execute(query, [_name(fragment)]).fetchall())

    def count_groups(self) -> int:
        return int(self.db.execute("SELECT COUNT(DISTINCT name) FROM fragments").fetchone()[0])

    def groups(self) -> Iterator[Iterator[Fragment]]:
        """The fragments of each group, in the order in which they were read."""
        rows = self.db.execute(
            "SELECT MIN(object) OVER (PARTITION BY name) AS first, object FROM fragments"
            " ORDER BY first, object"
        )
        for _, group in groupby(rows, lambda row: row[0]):
            yield (self.get(number) for _, number in group)

    def count(self, *name: Hashable) -> int:
        """Count this name, and return how often it was counted before."""
        rows = self.db.execute(
            "INSERT INTO counts VALUES (?, 0) ON CONFLICT DO UPDATE SET count = count + 1"
            " RETURNING count",
            [digest(*name)],
        )
        return int(rows.fetchall()[0][0])

    def number(self, kind: str, name: str) -> int:
        """Return 1 for the first name of a kind, 2 for the next, and the same for a repeat."""
        if (known := self.known(kind, name)) is None:
            known = self.count("numbered", kind) + 1
            self.db.execute("INSERT INTO counts VALUES (?, ?)", [digest(kind, name), known])
        return known

    def known(self, kind: str, name: str) -> int | None:
        found = self.db.execute("SELECT count FROM counts WHERE name = ?", [digest(kind, name)])
        return next((int(count) for (count,) in found.fetchall()), None)

    def close(self) -> None:
        self.db.close()


def _name(fragment: Fragment) -> int:
    return digest(fragment.assemble.__module__, fragment.assemble.__name__, fragment.group)


# The default pickling of a frozen dataclass is several times slower.
_REDUCERS: dict[type, Any] = {
    Message: lambda m: (
        Message,
        (m.role, m.content, m.tool_calls, m.tool_call_id, m.reasoning, m.name, None, m.media),
    ),
    ToolCall: lambda call: (ToolCall, (call.id, call.name, call.arguments)),
    ToolSpec: lambda tool: (ToolSpec, (tool.name, tool.description, tool.parameters)),
}
