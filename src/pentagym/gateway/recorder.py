"""Join the model calls that pass through the gateway into the conversations of a run folder."""

import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from pentagym.core import jsonio
from pentagym.core.history import STATUS_AFTER, digest, loose_form, match_history, message_digest
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Rollout, Turn
from pentagym.models.protocols import Completion, Request
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import ROLLOUTS_FILE, Line, Scanner
from pentagym.runs.logs import conversations
from pentagym.runs.records import read_rollout, write_rollout
from pentagym.system.files import LineLog, atomic

MAX_BRANCHES = 16
"""A rollout is written out at each call, so a common opening must not gather every session."""

COMPACT_FROM_BYTES = 16 << 20

_Key = tuple[str, int]
"""Names a conversation: its task's id and its sample."""

_COLUMNS = "(task, sample, start, size, UNIQUE (task, sample))"
_ONE = "FROM lines WHERE (task, sample) = (?, ?)"


class Recording:
    """A run folder of recorded calls. It adds to an earlier recording of the same model."""

    def __init__(self, out: str | Path, model: Mapping[str, str]) -> None:
        self.conversations = self.calls = 0
        identity = dict(model)
        settings = {"base_url": identity.pop("base_url", None)}
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(out, conversations.KIND, identity, settings))
            self.path = folder.path
            self._index = stack.enter_context(closing(_HistoryIndex()))
            for rollout in folder.index:
                self._index.restore((rollout.task.id, rollout.sample), rollout.turns)
                self.conversations += 1
                self.calls += len(rollout.turns)
            self._rollouts = stack.enter_context(closing(_RolloutStore(self.path / ROLLOUTS_FILE)))
            stack.callback(lambda: folder.save(conversations=self.conversations, calls=self.calls))
            self._stack = stack.pop_all()

    def add(self, request: Request, result: Completion, seconds: float) -> None:
        """The call is on disk when this returns. Raises RunError if it cannot be written."""
        conversation, before = self._index.find(request.messages, request.tools)
        # Token ids stay out: each prompt was rendered afresh, so they would not join up.
        messages, tools = tuple(request.messages), tuple(request.tools)
        turn = Turn(None, messages, result.reply, tools, result.stop, result.usage)
        rollout = self._extend(conversation, turn) or self._start(turn)
        rollout.status = STATUS_AFTER[result.stop]
        rollout.seconds += seconds
        self._rollouts.put(rollout)
        self._index.add((rollout.task.id, rollout.sample), before, result.reply)
        self.conversations += len(rollout.turns) == 1
        self.calls += 1

    def close(self) -> None:
        self._stack.close()

    def _start(self, turn: Turn) -> Rollout:
        task = conversations.logged_task(turn.inputs)
        return Rollout(task, self._rollouts.next_sample(task.id), [turn])

    def _extend(self, conversation: _Key | None, turn: Turn) -> Rollout | None:
        if conversation is None:
            return None
        rollout = self._rollouts.get(conversation)
        match, leaves = match_history(rollout.turns, turn.inputs, turn.tools), rollout.leaves()
        if match.parent is None or (match.parent not in leaves and len(leaves) >= MAX_BRANCHES):
            return None
        rollout.turns.append(replace(turn, parent=match.parent, inputs=match.inputs))
        return rollout


class _RolloutStore:
    """A `rollouts.jsonl` whose rollouts keep growing.

    Each version of a rollout is appended whole, so after a kill any reader finds every call. That
    is about as much to write as the request was to read. The file is compacted once superseded
    lines fill half of it, which keeps its size linear.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute(f"CREATE TABLE lines {_COLUMNS}")
        self._open_files()
        self._superseded_bytes = 0
        with path.open("rb") as file:
            for located in Scanner(file).scan_strictly(_locate):
                self._track(*located)

    def get(self, conversation: _Key) -> Rollout:
        place = self._db.execute(f"SELECT start, size {_ONE}", conversation).fetchone()
        return read_rollout(jsonio.loads(self._read(*place)))

    def next_sample(self, task_id: str) -> int:
        query = "SELECT MAX(sample) FROM lines WHERE task = ?"
        [last] = self._db.execute(query, (task_id,)).fetchone()
        return 0 if last is None else int(last) + 1

    def put(self, rollout: Rollout) -> None:
        start = self._size()
        self._log.append(write_rollout(rollout))
        self._track((rollout.task.id, rollout.sample), start, self._size() - start)
        if self._superseded_bytes > max(COMPACT_FROM_BYTES, start // 2):
            self._compact()

    def close(self) -> None:
        try:
            if self._superseded_bytes:
                self._compact()
        finally:
            self._db.close()
            self._close_files()

    def _track(self, conversation: _Key, start: int, size: int) -> None:
        old = self._db.execute(f"SELECT rowid, size {_ONE}", conversation).fetchone()
        row, replaced = old or (None, 0)
        self._superseded_bytes += replaced
        self._db.execute(
            "REPLACE INTO lines (rowid, task, sample, start, size) VALUES (?, ?, ?, ?, ?)",
            (row, *conversation, start, size),
        )

    def _compact(self) -> None:
        with atomic(self._path) as draft, draft.open("wb") as stream:
            draft.chmod(self._path.stat().st_mode)
            for place in self._db.execute("SELECT start, size FROM lines ORDER BY rowid"):
                stream.write(self._read(*place))
        self._db.executescript(
            f"CREATE TABLE kept {_COLUMNS};"
            "INSERT INTO kept SELECT task, sample, SUM(size) OVER (ORDER BY rowid) - size, size"
            " FROM lines ORDER BY rowid;"
            "DROP TABLE lines; ALTER TABLE kept RENAME TO lines;"
        )
        self._superseded_bytes = 0
        self._close_files()
        self._open_files()

    def _read(self, start: int, size: int) -> bytes:
        self._reader.seek(start)
        return self._reader.read(size)

    def _size(self) -> int:
        return os.fstat(self._reader.fileno()).st_size

    def _open_files(self) -> None:
        self._log = LineLog(self._path)
        self._reader = self._path.open("rb", buffering=0)

    def _close_files(self) -> None:
        self._reader.close()
        self._log.close()


class _HistoryIndex:
    """Finds the recorded conversation that a request continues.

    A node is a digest of a conversation up to a reply. Agents echo replies back altered, so a node
    can also be reached by its tool calls' ids alone, or by its content alone. `match_history` then
    confirms the match. The index is a temporary file, so memory stays flat.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "CREATE TABLE aliases (alias PRIMARY KEY, node) WITHOUT ROWID;"
            "CREATE TABLE turns (node, continued, task, sample);"
            "CREATE INDEX by_node ON turns (node, continued);"
        )

    def find(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> tuple[_Key | None, int]:
        """The conversation that this call continues, and the node to `add` its reply at."""
        known, end = self._walk(_root(tools), messages)
        return self._claim(known), end

    def add(self, conversation: _Key, before: int, reply: Message) -> int:
        aliases = _aliases(before, reply)
        self._db.executemany(
            "REPLACE INTO aliases VALUES (?, ?)", [(a, aliases[0]) for a in aliases]
        )
        self._db.execute("INSERT INTO turns VALUES (?, 0, ?, ?)", (aliases[0], *conversation))
        return aliases[0]

    def restore(self, conversation: _Key, turns: Sequence[Turn]) -> None:
        nodes: list[int] = []
        for turn in turns:
            start = _root(turn.tools) if turn.parent is None else nodes[turn.parent]
            nodes.append(self.add(conversation, self._walk(start, turn.inputs)[1], turn.reply))
            self._db.execute(
                "UPDATE turns SET continued = 1 WHERE (node, task, sample) = (?, ?, ?)",
                (start, *conversation),
            )

    def close(self) -> None:
        self._db.close()

    def _walk(self, node: int, messages: Sequence[Message]) -> tuple[int | None, int]:
        """Return the last recorded reply's node, and the node after all the messages."""
        known = None
        for message in messages:
            if message.role != "assistant":
                node = digest(node, message.role, message.content)
                continue
            aliases = _aliases(node, message)
            found = next(filter(None, map(self._node, aliases)), None)
            node, known = found or aliases[0], found or known
        return known, node

    def _node(self, alias: int) -> int | None:
        row = self._db.execute("SELECT node FROM aliases WHERE alias = ?", (alias,)).fetchone()
        return row[0] if row else None

    def _claim(self, node: int | None) -> _Key | None:
        """Two sessions can be identical, so prefer a turn that nothing continues yet."""
        row = self._db.execute(
            "SELECT rowid, task, sample FROM turns WHERE node = ? ORDER BY continued LIMIT 1",
            (node,),
        ).fetchone()
        if row is None:
            return None
        self._db.execute("UPDATE turns SET continued = 1 WHERE rowid = ?", row[:1])
        return row[1], row[2]


def _locate(line: Line) -> tuple[_Key, int, int]:
    record = jsonio.loads(line.data)
    return (record["task_id"], record["sample"]), line.start, len(line.data)


def _root(tools: Sequence[ToolSpec]) -> int:
    return digest(jsonio.dumps([(tool.name, tool.description, tool.parameters) for tool in tools]))


def _aliases(before: int, reply: Message) -> list[int]:
    """Every digest under which an echo of the reply may arrive. The first is the node itself."""
    form, ids = loose_form(reply), tuple(call.id for call in reply.tool_calls)
    keys = [(form, ids), form, ids, message_digest(reply)] if ids else [form]
    return [digest(before, key) for key in keys]
