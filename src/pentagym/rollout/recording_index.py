"""Which recorded conversation a history continues. It is kept on disk, so memory stays flat.

A node is a digest of a conversation up to a reply. Agents echo replies back altered, so each node
can also be reached by its calls' ids alone, or by its words alone.
"""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from typing import Any

from pentagym.core import jsonio
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.rollout import Turn
from pentagym.rollout.recording_file import Attempt


class HistoryIndex:
    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "CREATE TABLE aliases (alias PRIMARY KEY, node) WITHOUT ROWID;"
            "CREATE TABLE turns (node, continued, task, sample);"
            "CREATE INDEX by_node ON turns (node, continued);"
        )

    def find(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> tuple[Attempt | None, bytes]:
        """The conversation that this call continues, and the node to `add` its reply at."""
        known, end = self._walk(_root(tools), messages)
        return self._claim(known), end

    def add(self, conversation: Attempt, before: bytes, reply: Message) -> bytes:
        aliases = _aliases(before, reply)
        self._db.executemany(
            "REPLACE INTO aliases VALUES (?, ?)", [(a, aliases[0]) for a in aliases]
        )
        self._db.execute("INSERT INTO turns VALUES (?, 0, ?, ?)", (aliases[0], *conversation))
        return aliases[0]

    def restore(self, conversation: Attempt, turns: Sequence[Turn]) -> None:
        nodes: list[bytes] = []
        for turn in turns:
            start = _root(turn.tools) if turn.parent is None else nodes[turn.parent]
            nodes.append(self.add(conversation, self._walk(start, turn.inputs)[1], turn.reply))
            self._db.execute(
                "UPDATE turns SET continued = 1 WHERE (node, task, sample) = (?, ?, ?)",
                (start, *conversation),
            )

    def close(self) -> None:
        self._db.close()

    def _walk(self, node: bytes, messages: Sequence[Message]) -> tuple[bytes | None, bytes]:
        """The last recorded reply's node, and the node after all the messages."""
        known = None
        for message in messages:
            if message.role != "assistant":
                node = _digest(node, [message.role, message.content])
                continue
            aliases = _aliases(node, message)
            found = next(filter(None, map(self._node, aliases)), None)
            node, known = found or aliases[0], found or known
        return known, node

    def _node(self, alias: bytes) -> bytes | None:
        row = self._db.execute("SELECT node FROM aliases WHERE alias = ?", (alias,)).fetchone()
        return row[0] if row else None

    def _claim(self, node: bytes | None) -> Attempt | None:
        """Two sessions can be alike word for word, so one that nothing continues yet goes first."""
        row = self._db.execute(
            "SELECT rowid, task, sample FROM turns WHERE node = ? ORDER BY continued LIMIT 1",
            (node,),
        ).fetchone()
        if row is None:
            return None
        self._db.execute("UPDATE turns SET continued = 1 WHERE rowid = ?", row[:1])
        return row[1], row[2]


def _root(tools: Sequence[ToolSpec]) -> bytes:
    return _digest(b"", [(tool.name, tool.description, tool.parameters) for tool in tools])


def _aliases(before: bytes, reply: Message) -> list[bytes]:
    """The first is the node itself."""
    words = ["words", " ".join(reply.content.split()), [_meaning(c) for c in reply.tool_calls]]
    ids = ["ids", [call.id for call in reply.tool_calls]]
    marks = [[words, ids], words, ids] if reply.tool_calls else [words]
    return [_digest(before, mark) for mark in marks]


def _meaning(call: ToolCall) -> str:
    try:
        arguments = json.dumps(jsonio.loads(call.arguments.strip() or "{}"), sort_keys=True)
    except (ValueError, RecursionError):
        arguments = call.arguments
    return f"{call.name.casefold()} {arguments}"


def _digest(before: bytes, value: Any) -> bytes:
    return hashlib.sha256(before + jsonio.dumps(value)).digest()[:16]
