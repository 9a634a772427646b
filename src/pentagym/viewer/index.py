"""Keep a SQLite index of a `rollouts.jsonl`, in the user's cache. Only new lines are read.

MERGED: A rollout's text as the search index takes it, and a search as the index's query.
"""

import hashlib
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pentagym.analysis.compare.arms import is_cut_off, is_judged, is_unverified, outcome_of
from pentagym.core import jsonio
from pentagym.core.errors import InputError, describe
from pentagym.core.rollout import Rollout
from pentagym.core.task import share_of
from pentagym.runs.records import read_rollout

PLACES = {"model": "Model's text", "tools": "Tool results", "other": "The rest"}

# A private-use character is a word to the index, so no phrase runs on into the next message.
_BETWEEN = " \ue000 "
# These scripts put no spaces between words, so each character is indexed as one.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff])"
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt\\])")
_WORD = re.compile(r"[^\W_]+")
_SHORTEST_PREFIX = 3
_LONGEST_SEARCH = 500


def searchable(rollout: Rollout) -> tuple[str, ...]:
    """Its text in each of the PLACES."""
    model: list[str] = []
    tools: list[str] = []
    other = [rollout.error or "", *(rollout.score.reasons.values() if rollout.score else ())]
    messages = [message for turn in rollout.turns for message in (*turn.inputs, turn.reply)]
    for message in [*(messages or rollout.task.messages), *rollout.tail]:
        if message.role == "assistant":
            model += [message.reasoning, message.content]
            model += [f"{call.name} {_unescaped(call.arguments)}" for call in message.tool_calls]
        elif message.role == "tool":
            is_json = message.content[:1] in '{["'
            tools.append(_unescaped(message.content) if is_json else message.content)
        else:
            other.append(message.content)
    places = (dict.fromkeys(filter(None, texts)) for texts in (model, tools, other))
    return tuple(_BETWEEN.join(map(_spaced, texts)) for texts in places)


def as_query(text: str, place: str = "") -> str:
    """The words in order, the last perhaps unfinished. Nothing in `text` acts as an operator."""
    if len(text) > _LONGEST_SEARCH:
        raise InputError(f"A search may have up to {_LONGEST_SEARCH} characters.")
    text = _spaced(text).replace('"', " ").replace("\0", " ")
    if not (words := _WORD.findall(text)):
        raise InputError("The search goes by letters and digits, and this has none.")
    unfinished = len(words[-1]) >= _SHORTEST_PREFIX and text.endswith(words[-1])
    return (f"{place}: " if place else "") + f'"{text}"' + "*" * unfinished


def _spaced(text: str) -> str:
    if text.isascii():
        return text
    return " ".join(_UNSPACED.split(text.encode(errors="replace").decode()))


def _unescaped(text: str) -> str:
    """In JSON, a word that starts a line would otherwise begin with the n of its line break."""
    if "\\" not in text:
        return text
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)


NO_STEP = -1
SEPARATOR = b"\x1f"
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)

_VERSION = 4  # of what the tables hold. It is in the file's name, so raising it indexes afresh
_KEPT_SECONDS = 30 * 24 * 3600
_MARK_BYTES = 4096
_CAUSE_CHARACTERS = 200
_NUMBER = re.compile(r"(?<!HTTP )(?<!status )(?<![\w.])(?:0x)?[a-f-]*\d[\da-f.-]*(?<![.-])")

# Text from a run goes in as bytes, because SQLite refuses a lone surrogate.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA recursive_triggers = ON;  -- or a replaced line would stay in the counts
PRAGMA temp_store = MEMORY;
CREATE TABLE IF NOT EXISTS lines (
    id INTEGER PRIMARY KEY, task, phase, step, sample, start, status, reward, turns, tools, cause,
    environment, weight, family, turn, content, opening, crashed, cut_off, unverified, judged,
    UNIQUE (task, phase, step, sample));
CREATE INDEX IF NOT EXISTS penalties ON lines (reward) WHERE reward < 0;
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5({", ".join(PLACES)}, content='', columnsize=0);
CREATE TABLE IF NOT EXISTS counts (status, phase, environment, tools, count,
    PRIMARY KEY (status, phase, environment, tools)) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON lines BEGIN
    INSERT INTO counts VALUES (NEW.status, NEW.phase, NEW.environment, NEW.tools, 1)
    ON CONFLICT (status, phase, environment, tools) DO UPDATE SET count = count + 1; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON lines BEGIN
    UPDATE counts SET count = count - 1 WHERE (status, phase, environment, tools)
    = (OLD.status, OLD.phase, OLD.environment, OLD.tools); END;
CREATE TABLE IF NOT EXISTS damaged (number, cause);
CREATE TABLE IF NOT EXISTS place (offset, number, mark, written);
"""


class _Place(NamedTuple):
    """How far the file has been read."""

    offset: int = 0
    number: int = 1
    """Of the line that `offset` is in."""
    mark: bytes = b""
    written: int = 0


@contextmanager
def connect(cache: Path, folder: Path) -> Iterator[sqlite3.Connection]:
    """A damaged index is deleted, as it holds nothing that the run does not."""
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]
    path = cache / f"{name}-{_VERSION}.sqlite"
    path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
            db.executescript(_SCHEMA)
            yield db
    except sqlite3.DatabaseError as error:
        if is_corruption(error):
            path.unlink(missing_ok=True)
        raise


def is_corruption(error: Exception) -> bool:
    # The low byte is the primary code. Errors of Python's own module have none.
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def empty() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:")
    db.executescript(_SCHEMA)
    return db


def tidy(cache: Path) -> None:
    """Indexes must not outlive their runs for ever."""
    for path in cache.glob("*.sqlite*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


def update(db: sqlite3.Connection, file: BinaryIO, deadline: float) -> float:
    """Index new lines until the monotonic deadline. Returns the share that is done."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        stat = os.fstat(file.fileno())
        before = _Place(*db.execute("SELECT * FROM place").fetchone() or ())
        offset, number = before.offset, before.number
        edited = stat.st_size == offset and stat.st_mtime_ns != before.written
        if offset and (edited or _mark(file, offset) != before.mark):
            db.execute("INSERT INTO words (words) VALUES ('delete-all')")
            db.execute("DELETE FROM lines")
            db.execute("DELETE FROM damaged")
            offset, number = 0, 1
        done = 1.0
        file.seek(offset)
        while offset < stat.st_size and (line := file.readline(stat.st_size - offset)):
            if not _add(db, line, offset, number):
                break
            offset, number = offset + len(line), number + line.endswith(b"\n")
            if offset < stat.st_size and time.monotonic() > deadline:
                done = offset / stat.st_size
                break
        if (place := _Place(offset, number, _mark(file, offset), stat.st_mtime_ns)) != before:
            db.execute("DELETE FROM place")
            db.execute("INSERT INTO place VALUES (?, ?, ?, ?)", place)
    return done


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _mark(file: BinaryIO, offset: int) -> bytes:
    """Shows whether what was read is still there: the gateway sweeps, and people delete lines."""
    digest = hashlib.blake2b(str(os.fstat(file.fileno()).st_ino).encode(), digest_size=16)
    for start in (0, max(0, offset - _MARK_BYTES)):
        file.seek(start)
        digest.update(file.read(min(offset, _MARK_BYTES)))
    return digest.digest()


def _add(db: sqlite3.Connection, line: bytes, start: int, number: int) -> bool:
    """False for a torn last line, which is left for when it is whole."""
    if line.isspace():
        return True
    try:
        rollout = read_rollout(jsonio.loads_exact(line))
        row, text = _row(rollout, start), searchable(rollout)
        db.execute(f"REPLACE INTO lines VALUES (?{', ?' * len(row)})", (number, *row))
    except DAMAGE as error:
        if whole := line.endswith(b"\n"):
            db.execute("INSERT INTO damaged VALUES (?, ?)", (number, encoded(describe(error))))
        return whole
    # A replaced line's words stay, but lead to no row.
    columns = ", ".join(PLACES)
    db.execute(f"INSERT INTO words (rowid, {columns}) VALUES (?, ?, ?, ?)", (number, *text))
    return True


def _row(rollout: Rollout, start: int) -> tuple[Any, ...]:
    task, outcome = rollout.task, outcome_of(rollout.task)
    tools = sorted({encoded(call.name) for call in rollout.tool_calls})
    return (
        encoded(task.id),
        "train" if rollout.phase == "train" else "eval",
        NO_STEP if rollout.step is None else int(rollout.step),
        int(rollout.sample),
        start,
        rollout.status.value,
        None if rollout.reward is None else float(rollout.reward),
        len(rollout.turns),
        SEPARATOR.join([b"", *tools, b""]),
        encoded(_cause(rollout.error or "")) if rollout.status.failed else None,
        encoded(share_of(task).name),
        float(outcome.share.weight),
        encoded(outcome.group),
        outcome.turn and json.dumps(outcome.turn),
        outcome.content,
        outcome.openings.pop(),
        bool(rollout.crashed),
        is_cut_off(rollout),
        is_unverified(rollout),
        is_judged(rollout),
    )


def _cause(error: str) -> str:
    """Failures that differ only in a number or an id have one cause."""
    line = error.strip().partition("\n")[0][: 2 * _CAUSE_CHARACTERS]
    return _NUMBER.sub("#", line)[:_CAUSE_CHARACTERS] or "No cause was recorded."
