"""Join the model calls that pass through the gateway into the conversations of a run folder."""

import os
import sqlite3
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pentagym.core import jsonio
from pentagym.core.dialects.chat import read_message, read_tool, write_message, write_tool
from pentagym.core.history import STATUS_AFTER, digest, loose_form, match_history, message_digest
from pentagym.core.messages import Message, Part, ToolSpec, text_with_hashes
from pentagym.core.rollout import Rollout, Turn
from pentagym.models.protocols import Completion, Request
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import ROLLOUTS_FILE, Line, Scanner, continuation, whole_line
from pentagym.runs.logs import conversations
from pentagym.runs.masking import mask_json
from pentagym.runs.media import MediaStore
from pentagym.runs.records import Record, parse_rollout, write_rollout, write_turn
from pentagym.system.files import LineLog, atomic, writing

MAX_BRANCHES = 16
"""A common opening must not gather every session into one rollout."""

_RECENT_CALLS = 256

_Key = tuple[str, int]
"""Names a conversation: its task's id and its sample."""

_ONE = "FROM lines WHERE (task, sample) = (?, ?)"


class _Call(NamedTuple):
    """A recent call, so that the one after it is recorded without reading the history again."""

    sent: tuple[Message, ...]
    """As the agent sent them, secrets and all."""
    turn: Turn
    conversation: _Key
    position: int
    """Of the turn in its rollout."""
    before: int
    """The node that the reply was added at."""


class _Place(NamedTuple):
    """Where a call goes. With no conversation, it begins one."""

    conversation: _Key | None
    parent: int | None
    inputs: tuple[Message, ...]
    before: int


class Recording:
    """A run folder of recorded calls. It adds to an earlier recording of the same model.

    Secrets are masked first, so that a request is matched with what was stored.
    """

    def __init__(self, out: str | Path, model: Mapping[str, str]) -> None:
        self.conversations = self.calls = 0
        self._recent: dict[Hashable, _Call] = {}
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
            self._media = folder.media
            store = _RolloutStore(self.path / ROLLOUTS_FILE, folder.media)
            self._rollouts = stack.enter_context(closing(store))
            stack.callback(lambda: folder.save(conversations=self.conversations, calls=self.calls))
            self._stack = stack.pop_all()

    def add(self, request: Request, result: Completion, seconds: float) -> None:
        """The call is on disk when this returns. Raises RunError if it cannot be written."""
        sent = tuple(self._unloaded(m) if m.media else m for m in request.messages)
        tools = tuple(map(_masked_tool, request.tools))
        with writing(self.path):
            place = self._after_recent(sent, tools) or self._find(sent, tools)
            # Token ids stay out: each prompt was rendered afresh, so they would not join up.
            turn = Turn(
                place.parent,
                place.inputs,
                _masked(result.reply),
                tools,
                result.stop,
                result.usage,
                model=result.model,
                time=round(time.time() - seconds, 4),
                seconds=round(seconds, 4),
                response_format=_response_format(request),
                weight=result.weight,
                distilled=result.small,
            )
            conversation, position = self._rollouts.add(place.conversation, turn)
            self._index.add(conversation, place.before, turn.reply)
        self._recent[_label(sent)] = _Call(sent, turn, conversation, position, place.before)
        if len(self._recent) > _RECENT_CALLS:
            del self._recent[next(iter(self._recent))]
        self.conversations += position == 0
        self.calls += 1

    def close(self) -> None:
        self._stack.close()

    def _unloaded(self, message: Message) -> Message:
        """With its media stored, so that recent calls do not keep their screenshots in memory."""
        parts = (p if isinstance(p, str) else self._media.write(p) for p in message.parts)
        return message.with_parts(self._media.read_within(list(parts)))

    def _after_recent(
        self, sent: tuple[Message, ...], tools: tuple[ToolSpec, ...]
    ) -> _Place | None:
        """The usual case: a recent request again, with its reply and some new messages."""
        at = next((n for n in reversed(range(len(sent))) if sent[n].role == "assistant"), 0)
        last = self._recent.pop(_label(sent[:at]), None)
        if last is None or last.sent != sent[:at]:
            return None
        new = tuple(map(_masked, sent[at:]))
        match = match_history([replace(last.turn, parent=None, inputs=())], new, tools)
        if match.parent is None:
            return None
        end = self._index.follow(last.conversation, last.before, last.turn.reply, new)
        return None if end is None else _Place(last.conversation, last.position, match.inputs, end)

    def _find(self, sent: tuple[Message, ...], tools: tuple[ToolSpec, ...]) -> _Place:
        messages = tuple(map(_masked, sent))
        conversation, before = self._index.find(messages, tools)
        if conversation is not None:
            rollout = self._rollouts.get(conversation)
            match, leaves = match_history(rollout.turns, messages, tools), rollout.leaves()
            if match.parent is not None and (match.parent in leaves or len(leaves) < MAX_BRANCHES):
                return _Place(conversation, match.parent, match.inputs, before)
        return _Place(None, None, messages, before)


class _RolloutStore:
    """A `rollouts.jsonl` whose rollouts keep growing.

    A conversation's first call is a whole rollout, and each later one a line that continues it.
    Closing leaves one line for each conversation.
    """

    def __init__(self, path: Path, media: MediaStore) -> None:
        self._path, self._media = path, media
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute(
            "CREATE TABLE lines (task, sample, start, turns, seconds, UNIQUE (task, sample))"
        )
        self._log = LineLog(path)
        self._reader = path.open("rb")
        self._has_extra_lines = False
        for located in Scanner(self._reader).scan_strictly(_locate):
            self._track(*located)

    def get(self, conversation: _Key) -> Rollout:
        [start] = self._db.execute(f"SELECT start {_ONE}", conversation).fetchone()
        return parse_rollout(whole_line(self._reader, start), self._media)

    def add(self, conversation: _Key | None, turn: Turn) -> tuple[_Key, int]:
        """Returns the turn's conversation, which is new if none is given, and its index there."""
        start, status = os.fstat(self._reader.fileno()).st_size, STATUS_AFTER[turn.stop]
        position, seconds = 0, turn.seconds or 0.0
        if conversation is None:
            task = conversations.logged_task(turn.inputs)
            conversation = task.id, self._next_sample(task.id)
            record = write_rollout(
                Rollout(task, conversation[1], [turn], (), status, seconds=seconds), self._media
            )
        else:
            query = f"SELECT start, turns, seconds {_ONE}"
            previous, position, earlier = self._db.execute(query, conversation).fetchone()
            seconds = round(earlier + seconds, 4)
            changed: Record = dict(zip(("task_id", "sample"), conversation, strict=True))
            changed |= {"status": status.value, "seconds": seconds}
            # A call continues only a turn that had the same tools.
            added = write_turn(turn, turn.tools, self._media)
            record = continuation(start - previous, changed, added)
        self._log.append(record)
        self._track(conversation, start, position + 1, seconds)
        return conversation, position

    def close(self) -> None:
        with closing(self._db), self._reader:
            self._log.close()
            if self._has_extra_lines:
                with atomic(self._path) as draft, draft.open("wb") as stream:
                    for (start,) in self._db.execute("SELECT start FROM lines ORDER BY rowid"):
                        stream.write(whole_line(self._reader, start))

    def _next_sample(self, task_id: str) -> int:
        query = "SELECT MAX(sample) FROM lines WHERE task = ?"
        [last] = self._db.execute(query, (task_id,)).fetchone()
        return 0 if last is None else int(last) + 1

    def _track(self, conversation: _Key, start: int, turns: int, seconds: float) -> None:
        [row] = self._db.execute(f"SELECT rowid {_ONE}", conversation).fetchone() or [None]
        self._has_extra_lines |= row is not None
        self._db.execute(
            "REPLACE INTO lines (rowid, task, sample, start, turns, seconds)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (row, *conversation, start, turns, seconds),
        )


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

    def follow(
        self, conversation: _Key, before: int, reply: Message, messages: Sequence[Message]
    ) -> int | None:
        """As `find`, for messages that begin with an echo of a reply that nothing continues."""
        known, end = self._walk(before, messages)
        if known != _aliases(before, reply)[0]:
            return None
        claimed = self._db.execute(
            "UPDATE turns SET continued = 1 WHERE (node, continued, task, sample) = (?, 0, ?, ?)",
            (known, *conversation),
        )
        return end if claimed.rowcount else None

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
                node = digest(node, message.role, text_with_hashes(message))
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


def _locate(line: Line) -> tuple[_Key, int, int, float]:
    record = jsonio.loads(line.data)
    conversation = record["task_id"], record["sample"]
    return conversation, line.start, len(record["turns"]), record["seconds"]


def _label(messages: Sequence[Message]) -> Hashable:
    """Tells most requests apart by their two ends."""
    return len(messages), *map(text_with_hashes, (*messages[:3], *messages[-3:]))


def _masked(message: Message) -> Message:
    if message.media:
        return _masked(message.with_parts(())).with_parts(map(_masked_part, message.parts))
    stored = write_message(message)
    return message if (masked := mask_json(stored)) is stored else read_message(masked)


def _masked_part(part: Part) -> Part:
    """Bytes cannot be masked. A URL may hold a signature."""
    if isinstance(part, str):
        return str(mask_json([part])[0])
    url, name = mask_json([part.url, part.name])
    if url:
        return type(part).from_url(url, name=name, detail=part.detail)
    return part if name == part.name else type(part)(part.data, name=name)


def _masked_tool(tool: ToolSpec) -> ToolSpec:
    stored = write_tool(tool)
    return tool if (masked := mask_json(stored)) is stored else read_tool(masked)


def _response_format(request: Request) -> Record | None:
    if (form := request.controls.json_format) is None:
        return None
    schema = {"type": "json_schema", "json_schema": {"name": "response"} | mask_json(form)}
    return schema if form else {"type": "json_object"}


def _root(tools: Sequence[ToolSpec]) -> int:
    return digest(jsonio.dumps([(tool.name, tool.description, tool.parameters) for tool in tools]))


def _aliases(before: int, reply: Message) -> list[int]:
    """Every digest under which an echo of the reply may arrive. The first is the node itself."""
    form, ids = loose_form(reply), tuple(call.id for call in reply.tool_calls)
    keys = [(form, ids), form, ids, message_digest(reply)] if ids else [form]
    return [digest(before, key) for key in keys]
