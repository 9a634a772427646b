"""The logged conversations, by task and by the reads in them. They are kept on disk, in SQLite."""

import pickle
import sqlite3
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from pentagym.core.errors import InputError
from pentagym.core.messages import as_text
from pentagym.core.rollout import Rollout
from pentagym.replay.conversations.tools import call_key, main_branch, scalars
from pentagym.replay.conversations.transcript import Rules, Step, Transcript, read_transcript
from pentagym.runs.curation import Side
from pentagym.runs.logs.conversations import is_made_id, logged_task, without_clock
from pentagym.runs.pickles import MEDIA_TABLE, Pickles

_SIDES: tuple[Side, ...] = get_args(Side)
"""A task is answered from its own side and the earlier ones, so training sees nothing held out."""

_MAX_TRIALS = 32
_MAX_CANDIDATES = 16
_ENOUGH = 3
_MAX_CONFLICTS = 0.1

_LOCAL = ("_db", "_pickles", "task")
_TABLES = """
CREATE TABLE conversations (side, name, variant, succeeded, usable, digest, transcript);
CREATE INDEX by_task ON conversations (side, name, variant);
CREATE TABLE reads (key, state, writes, answer, side, tool, task, repeated, conversation, step,
    PRIMARY KEY (key, state, writes, answer, side)) WITHOUT ROWID;
CREATE INDEX by_tool ON reads (tool, side);
CREATE TABLE tasks (id UNIQUE, side, name, variant, trials, successes);
"""


class Trial(NamedTuple):
    number: int
    succeeded: bool | None
    """None if the logs do not say."""
    usable: bool
    """Whether it is complete enough to set a task's outcome."""
    transcript: Transcript


class Candidates(NamedTuple):
    """The distinct conversations of one task, the successful ones first."""

    side: Side
    name: str
    """The id of the task that curation split by."""
    id: str
    variant: bytes
    trials: list[Trial]


@dataclass(frozen=True)
class LoggedTask:
    id: str
    name: str
    side: Side
    trials: list[Transcript]
    """The first gives the prompt and the user's lines. The rest ran on the same data."""
    successes: list[Transcript]

    @property
    def lead(self) -> Transcript:
        return self.trials[0]


class Index:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.per_task: set[str] = set()
        """Reads whose answers may differ between tasks, and so are never shared."""
        self.affects: dict[tuple[str, str], bool] = {}
        """Whether a write changes a read's answers though they share no value, where logs show."""
        self.dialogues = False
        """Whether users ever answer the assistant."""
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        """A worker on another machine cannot open our temporary file."""
        self._db.commit()
        public = {key: value for key, value in vars(self).items() if key not in _LOCAL}
        return public | {"_db": self._db.serialize()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(state["_db"])

    def read(self, rollout: Rollout) -> Transcript:
        """A logged conversation's transcript."""
        messages, first = main_branch(rollout), rollout.turns[0].inputs
        opening = len(logged_task(messages).messages)
        if tuple(messages[: len(first)]) == first:  # the prompt may hold examples
            opening = max(opening, len(first))
        tools = tuple({tool.name: tool for turn in rollout.turns for tool in turn.tools}.values())
        return read_transcript(messages, opening, tools, self.rules)

    def add(
        self,
        rollout: Rollout,
        made: Transcript,
        side: Side,
        *,
        succeeded: bool | None,
        usable: bool,
    ) -> None:
        self.dialogues |= bool(made.lines)
        rank, name, variant = (
            _SIDES.index(side),
            _stored(rollout.task.id),
            variant_of(rollout, made),
        )
        digest = call_key("", [[(s.key.hex(), s.result) for s in made.steps], len(made.lines)])
        row = rank, name, variant, succeeded, usable, digest, self._pickles.dumps(made)
        added = self._db.execute("INSERT INTO conversations VALUES (?,?,?,?,?,?,?)", row)
        states = [b""]
        for write in made.writes:
            states.append(call_key(states[-1].hex(), write.key.hex()))
        self._db.executemany(
            "INSERT INTO reads VALUES (?,?,?,?,?,?,?,0,?,?)"
            " ON CONFLICT DO UPDATE SET repeated = repeated OR task != excluded.task",
            (
                (
                    *(step.key, step.state, states[step.state], call_key("", step.result), rank),
                    *(_stored(step.call.name), name + variant, added.lastrowid, at),
                )
                for at, step in enumerate(made.steps)
                if step.is_lookup and step.result is not None
            ),
        )

    def learn(self) -> None:
        """Call it once every conversation is added. It compares only training answers."""
        tools = self._db.execute(
            "SELECT tool, SUM(answers > 1), COUNT(*) FROM (SELECT tool, COUNT(*) AS answers"
            " FROM reads WHERE state = 0 AND side = 0 GROUP BY key"
            " HAVING MAX(repeated) OR COUNT(DISTINCT task) > 1) GROUP BY tool"
        ).fetchall()
        self.per_task = {_text(tool) for tool, bad, n in tools if bad > _MAX_CONFLICTS * n}
        if self.per_task:  # tasks have data of their own, so a tool has to show that it is shared
            shown = {_text(tool) for tool, _, n in tools if n >= _ENOUGH}
            lookups = self._db.execute("SELECT DISTINCT tool FROM reads")
            self.per_task |= {_text(tool) for (tool,) in lookups} - shown
        unchanged = Counter[tuple[str, str]]()
        for *places, same in self._db.execute(
            "SELECT first.conversation, first.step, later.conversation, later.step,"
            " MAX(later.answer = first.answer)"
            " FROM reads AS later JOIN reads AS first USING (key, side)"
            " WHERE side = 0 AND first.state = 0 AND later.state > 0"
            " GROUP BY later.key, later.state, later.writes, later.answer"
        ):
            # By the first answer, as the later one may show the write, and a rollout lacks it.
            step, writes = self._read_at(*places[:2])[0], self._read_at(*places[2:])[1]
            if not any(overlaps(write, step) for write in writes):
                pairs = {(write.call.name, step.call.name) for write in writes}
                unchanged.update(pairs if same else ())
                self.affects |= dict.fromkeys(() if same else pairs, True)
        self.affects = {p: False for p, n in unchanged.items() if n >= _ENOUGH} | self.affects

    def known_successes(self) -> int:
        """How many tasks have a conversation that the logs score as a success."""
        query = (
            "SELECT COUNT(*) FROM"
            " (SELECT DISTINCT name, variant FROM conversations WHERE succeeded)"
        )
        return int(self._db.execute(query).fetchone()[0])

    def candidates(self) -> Iterator[Candidates]:
        for rank, name, variant, variants in self._db.execute(
            "SELECT side, name, variant, COUNT(*) OVER (PARTITION BY side, name)"
            " FROM conversations GROUP BY side, name, variant ORDER BY MIN(rowid)"
        ):
            rows = self._db.execute(
                "SELECT rowid, succeeded, usable, transcript FROM conversations WHERE rowid IN"
                " (SELECT rowid FROM conversations WHERE (side, name, variant) = (?, ?, ?)"
                " ORDER BY IFNULL(succeeded, 0.5) * usable DESC,"
                " ROW_NUMBER() OVER (PARTITION BY digest ORDER BY rowid), rowid LIMIT ?)",
                (rank, name, variant, _MAX_TRIALS),
            )
            trials = [
                Trial(
                    number,
                    None if ok is None else bool(ok),
                    bool(usable),
                    self._pickles.loads(stored),
                )
                for number, ok, usable, stored in rows
            ]
            id = _text(name) + (f"/{variant.hex()[:8]}" if variants > 1 else "")
            yield Candidates(_SIDES[rank], _text(name), id, variant, trials)

    def add_task(self, of: Candidates, trials: Sequence[Trial], successes: Sequence[Trial]) -> None:
        numbers = (pickle.dumps([trial.number for trial in each]) for each in (trials, successes))
        row = _stored(of.id), _SIDES.index(of.side), _stored(of.name), of.variant, *numbers
        self._db.execute("INSERT INTO tasks VALUES (?,?,?,?,?,?)", row)

    def ids(self, side: Side) -> Iterator[str]:
        query = "SELECT id FROM tasks WHERE side = ? ORDER BY rowid"
        return (_text(id) for (id,) in self._db.execute(query, [_SIDES.index(side)]))

    def id_of(self, rollout: Rollout, made: Transcript) -> str | None:
        """The task that a logged conversation is a trial of, if it became one."""
        name = _stored(rollout.task.id)
        query = "SELECT id FROM tasks WHERE id BETWEEN ? AND ? AND (name, variant) = (?, ?)"
        row = self._db.execute(query, (name, name + b"0", name, variant_of(rollout, made)))
        return next((_text(id) for (id,) in row), None)

    def reads(self, key: bytes, side: Side) -> Iterator[tuple[Step, list[Step]]]:
        """Logged calls with this key, each with the writes before it. The fewest come first."""
        query = (
            "SELECT conversation, step FROM reads WHERE key = ? AND +side <= ?"
            " ORDER BY state LIMIT ?"
        )
        rows = self._db.execute(query, (key, _SIDES.index(side), _MAX_CANDIDATES)).fetchall()
        return (self._read_at(*row) for row in rows)

    def seen_in_several_tasks(self, key: bytes, side: Side) -> bool:
        query = (
            "SELECT MAX(repeated) OR COUNT(DISTINCT task) > 1 FROM reads"
            " WHERE key = ? AND +side <= ?"
        )
        return bool(self._db.execute(query, (key, _SIDES.index(side))).fetchone()[0])

    def examples(self, tool: str, count: int) -> list[Step]:
        """A few of the training side's calls to a tool that reads."""
        query = "SELECT conversation, step FROM reads WHERE tool = ? AND side = 0 LIMIT ?"
        return [self._read_at(*row)[0] for row in self._db.execute(query, (_stored(tool), count))]

    def _open(self, copy: bytes | None = None) -> None:
        # Scripted policies read it from threads, which must not share a prepared statement.
        self._db = sqlite3.connect("", check_same_thread=False, cached_statements=0)
        weakref.finalize(self, self._db.close)
        if copy is None:
            self._db.executescript(_TABLES + MEDIA_TABLE)
        else:
            self._db.deserialize(copy)
        self._pickles = Pickles(self._db, owner=self)
        self.task = lru_cache(maxsize=128)(self._task)

    def _task(self, id: str) -> LoggedTask:
        query = "SELECT side, name, trials, successes FROM tasks WHERE id = ?"
        if (row := self._db.execute(query, [_stored(id)]).fetchone()) is None:
            raise InputError(f"These logs have no task {id!r} to replay.")
        trials = {number: self._transcript(number) for number in pickle.loads(row[2])}
        successes = [trials[number] for number in pickle.loads(row[3])]
        return LoggedTask(id, _text(row[1]), _SIDES[row[0]], list(trials.values()), successes)

    def _transcript(self, number: int) -> Transcript:
        query = "SELECT transcript FROM conversations WHERE rowid = ?"
        made: Transcript = self._pickles.loads(self._db.execute(query, [number]).fetchone()[0])
        return made

    def _read_at(self, number: int, at: int) -> tuple[Step, list[Step]]:
        made = self._transcript(number)
        return made.steps[at], made.writes[: made.steps[at].state]


def variant_of(rollout: Rollout, made: Transcript) -> bytes:
    """Without a logged id, conversations that open alike may be of different users and goals.

    They are then trials of one task only if they are told the same, and first read the same.
    """
    if not is_made_id(rollout.task.id):
        return b""
    told = [*made.opening, *(message for line in made.lines for message in line.messages)]
    texts = [without_clock(as_text(m)) if m.role == "system" else as_text(m) for m in told]
    reads = (s.result for s in made.steps if s.is_lookup)
    return call_key("", [texts, next(reads, None)])


def overlaps(write: Step, other: Step) -> bool:
    """Whether either call was given a value that the other was given or returned."""
    ours, theirs = set(scalars(write.arguments)), set(scalars(other.arguments))
    pairs = (ours, other.result or ""), (theirs, write.result or "")
    return bool(ours & theirs) or any(value in text for values, text in pairs for value in values)


def _stored(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _text(stored: bytes) -> str:
    return stored.decode(errors="surrogatepass")
