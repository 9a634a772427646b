"""What the pages ask of one run's rollouts.

MERGED: Which rollouts a link asks for.

MERGED: One request for a page: what its link asks for, and the indexes that it has open.
"""

import io
import json
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl

from pentagym.analysis.compare.arms import STOPPED, Outcome, Outcomes, Place, Scored
from pentagym.core import jsonio
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.core.task import Share
from pentagym.runs.index import ROLLOUTS_FILE
from pentagym.runs.records import read_rollout
from pentagym.viewer import index
from pentagym.viewer.folders import Run, open_run
from pentagym.viewer.index import NO_STEP, PLACES, SEPARATOR, as_query, decoded, encoded

_MOST_DIGITS = 15
_STATUSES = {"failed": "cause IS NOT NULL", "unscored": "cause IS NULL AND reward IS NULL"}
_CHOICES = {"place": [*PLACES], "phase": ["train", "eval"], "status": [*Status, *_STATUSES]}


@dataclass(frozen=True)
class Filter:
    text: str = ""
    place: str = ""
    """Where the text must be."""
    low: float | None = None
    high: float | None = None
    status: str = ""
    cause: str = ""
    task: str = ""
    """A whole id."""
    like: str = ""
    """Part of an id."""
    phase: str = ""
    step: int | None = None
    sample: int | None = None
    tool: str = ""
    env: str = ""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        given: dict[str, Any] = {f.name: query[f.name] for f in fields(cls) if f.name in query}
        given |= {key: _reward(given[key]) for key in ("low", "high") if key in given}
        given |= {key: whole(query, key) for key in ("step", "sample") if key in given}
        given |= {key: one_of(query, key, choices) for key, choices in _CHOICES.items()}
        return cls(**given)

    @classmethod
    def group_of(cls, rollout: Rollout) -> Self:
        """The samples of its task at its step."""
        return cls(task=rollout.task.id, phase=rollout.phase, step=rollout.step)

    def query(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in ("", None)}

    def sql(self) -> tuple[str, list[Any]]:
        """A condition and its values, for all but the text."""
        tool = SEPARATOR + encoded(self.tool) + SEPARATOR
        tests = {
            "reward >= ?": self.low,
            "reward <= ?": self.high,
            "status = CAST(? AS TEXT)": None if self.status in _STATUSES else encoded(self.status),
            "cause = ?": encoded(self.cause),
            "task = ?": encoded(self.task),
            "instr(task, ?)": encoded(self.like),
            "phase = CAST(? AS TEXT)": encoded(self.phase),
            "step = ?": self.step,
            "sample = ?": self.sample,
            "instr(tools, ?)": self.tool and tool,
            "environment = ?": encoded(self.env),
        }
        asked = {test: value for test, value in tests.items() if value or value == 0}
        return " AND ".join([_STATUSES.get(self.status, "1"), *asked]), list(asked.values())


def whole(query: Mapping[str, str], key: str) -> int | None:
    if key not in query:
        return None
    text = query[key].strip()
    if not (text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS):
        raise InputError(f"The {key} must be a whole number, not {text[:40]!r}.")
    return int(text)


def one_of(query: Mapping[str, str], key: str, choices: Collection[str]) -> str:
    """Empty where the link does not give it."""
    if (text := query.get(key, "")) and text not in choices:
        known = ", ".join(filter(None, choices))
        raise InputError(f"The {key} must be one of {known}, not {text[:40]!r}.")
    return text


def _reward(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f"A reward must be a number, not {text[:40]!r}.")


PAGE = 50
ORDERS = {
    "": ("Oldest first", "id"),
    "newest": ("Newest first", "id DESC"),
    "lowest": ("Lowest reward", "reward NULLS LAST, id"),
    "highest": ("Highest reward", "reward DESC, id"),
    "turns": ("Most turns", "turns DESC, id"),
}
_FLOOR = "(SELECT IFNULL(MIN(reward), 0.0) FROM lines WHERE reward < 0)"
_COUNTED = f"CASE WHEN crashed THEN {_FLOOR} ELSE reward END"
TASK_ORDERS = {
    "": ("Lowest reward", f"AVG({_COUNTED}) NULLS LAST, MIN(id)"),
    "highest": ("Highest reward", f"AVG({_COUNTED}) DESC, MIN(id)"),
    "spread": ("Widest spread", f"MAX({_COUNTED}) - MIN({_COUNTED}) DESC, MIN(id)"),
}
_MOST_TOOLS = 200


class Indexing(Exception):
    """The index is not complete yet. Asking again carries on with it."""

    def __init__(self, run: Run, done: float) -> None:
        self.run, self.done = run, done


class Totals(NamedTuple):
    rollouts: int
    scored: int
    failed: int
    crashed: int
    """Those of the failed that are in the mean, at the reward's floor."""
    mean: float | None
    low: float | None
    high: float | None


class Line(NamedTuple):
    start: int
    sample: int
    reward: float | None
    crashed: bool


class Cause(NamedTuple):
    status: str
    cause: str
    rollouts: int
    tasks: int
    start: int


_TOTALS = (
    "COUNT(*), COUNT(reward), COUNT(cause), IFNULL(SUM(crashed), 0), "
    f"AVG({_COUNTED}), MIN({_COUNTED}), MAX({_COUNTED})"
)


@contextmanager
def open_index(run: Run, cache: Path, deadline: float) -> Iterator["Index"]:
    """Raises Indexing if it is not up to date by the monotonic deadline."""
    path = run.file(ROLLOUTS_FILE)
    if path is None:
        with closing(index.empty()) as db:
            yield Index(db, io.BytesIO())
        return
    with index.connect(cache, run.path) as db, path.open("rb") as file:
        if (done := index.update(db, file, deadline)) < 1:
            raise Indexing(run, done)
        db.execute("BEGIN")  # so that a page's figures agree, whatever is indexed meanwhile
        yield Index(db, file)


@dataclass(frozen=True)
class Index:
    _db: sqlite3.Connection
    _file: BinaryIO
    _searches: dict[str, str] = field(default_factory=dict)

    def line(self, start: int) -> bytes:
        self._file.seek(start)
        return self._file.readline()

    def read(self, start: int) -> Rollout:
        try:
            return read_rollout(jsonio.loads_exact(self.line(start)))
        except index.DAMAGE:
            raise InputError(f"{ROLLOUTS_FILE} was rewritten just now. Reload the page.") from None

    def totals(self, where: Filter) -> Totals:
        return Totals(*self._select(_TOTALS, where).fetchone())

    def floor(self, like: Rollout) -> float:
        """What a crash counted as, at the step of this rollout."""
        step = Filter(phase=like.phase, step=like.step)
        return min(0.0, self._select("MIN(reward)", step).fetchone()[0] or 0.0)

    def page(self, where: Filter, order: str, first: int, count: int = PAGE) -> list[int]:
        """Where each line starts."""
        by = ORDERS[order][1]
        rows = self._select("start", where, f"ORDER BY {by} LIMIT {count} OFFSET {first}")
        return [start for (start,) in rows]

    def samples(self, where: Filter) -> list[Line]:
        rows = self._select("start, sample, reward, crashed", where, "ORDER BY sample")
        return list(map(Line._make, rows))

    def tasks(self, where: Filter, order: str, first: int) -> list[tuple[int, Totals]]:
        """A page of them, each with where one of its lines starts."""
        by = TASK_ORDERS[order][1]
        rest = f"GROUP BY task, phase ORDER BY {by} LIMIT {PAGE} OFFSET {first}"
        rows = self._select(f"MIN(start), {_TOTALS}", where, rest)
        return [(start, Totals(*totals)) for start, *totals in rows]

    def task_count(self, where: Filter) -> int:
        """A training task and a held-out one may have the same id."""
        counts = (f"COUNT(DISTINCT CASE phase WHEN '{p}' THEN task END)" for p in ("train", "eval"))
        return int(self._select(" + ".join(counts), where).fetchone()[0])

    def steps(self, where: Filter) -> list[tuple[str, int | None, Totals]]:
        rest = "GROUP BY step, phase ORDER BY step, phase DESC"
        rows = self._select(f"phase, step, {_TOTALS}", where, rest)
        return [(phase, None if n == NO_STEP else n, Totals(*rest)) for phase, n, *rest in rows]

    def choices(self) -> dict[str, dict[str, int]]:
        """How many rollouts have each status, phase, environment and tool."""
        found: dict[str, Counter[str]] = {k: Counter() for k in ("status", "phase", "env", "tool")}
        rows = self._db.execute("SELECT * FROM counts WHERE count")
        for status, phase, environment, tools, count in rows:
            found["status"][status] += count
            found["phase"][phase] += count
            if environment:
                found["env"][decoded(environment)] += count
            for tool in filter(None, tools.split(SEPARATOR)):
                found["tool"][decoded(tool)] += count
        return {key: dict(counts.most_common(_MOST_TOOLS)) for key, counts in found.items()}

    def spread(self, where: Filter, bins: int = 10) -> list[tuple[float, float, int]]:
        """The lowest and highest reward and the count, for each reward or for each range."""
        few = self._select("reward, reward, COUNT(*)", where, f"GROUP BY 1 LIMIT {bins + 2}")
        if len(rows := few.fetchall()) <= bins + 1:
            return [row for row in rows if row[0] is not None]
        *_, low, high = self.totals(where)
        if low is None or high is None or not 0 < (width := (high - low) / bins) < math.inf:
            return []
        rest = f"GROUP BY MIN({bins - 1}, CAST((reward - ({low!r})) / {width!r} AS INTEGER))"
        rows = self._select("MIN(reward), MAX(reward), COUNT(*)", where, rest).fetchall()
        return [row for row in rows if row[0] is not None]

    def causes(self) -> list[Cause]:
        columns = "status, cause, COUNT(*), COUNT(DISTINCT task), MAX(start)"
        rest = "GROUP BY status, cause ORDER BY 3 DESC, MIN(id)"
        rows = self._select(columns, Filter(status="failed"), rest)
        return [Cause(status, decoded(cause), *counts) for status, cause, *counts in rows]

    def damaged(self) -> list[tuple[int, str]]:
        return [(n, decoded(cause)) for n, cause in self._db.execute("SELECT * FROM damaged")]

    def is_torn(self) -> bool:
        [read] = self._db.execute("SELECT offset FROM place").fetchone() or [0]
        return bool(read < self._file.seek(0, io.SEEK_END))

    def outcomes(self, where: Filter) -> Outcomes:
        """What pairing needs. Parts, costs and tools are left out."""
        outcomes: Outcomes = {}
        about = "task, family, turn, content, environment, weight, opening"
        columns = f"{about}, status, reward, crashed, cut_off, unverified, judged"
        rows = self._select(columns, where, "ORDER BY id")
        for id_, family, turn, content, environment, weight, opening, *attempt in rows:
            if (outcome := outcomes.get(task := decoded(id_))) is None:
                place, share = (
                    turn and Place(*json.loads(turn)),
                    Share(decoded(environment), weight),
                )
                outcome = outcomes[task] = Outcome(decoded(family), place, content, share)
            outcome.openings.add(opening)
            _count(outcome, *attempt)
        return outcomes

    def _select(self, columns: str, where: Filter, rest: str = "") -> sqlite3.Cursor:
        condition, values = where.sql()
        if where.text:
            condition += f" AND id IN {self._search(as_query(where.text, where.place))}"
        return self._db.execute(f"SELECT {columns} FROM lines WHERE {condition} {rest}", values)

    def _search(self, query: str) -> str:
        """The name of a table of the lines that match. A page asks more than once."""
        if query not in self._searches:
            table = self._searches[query] = f"found{len(self._searches)}"
            self._db.execute(f"CREATE TEMP TABLE {table} (id INTEGER PRIMARY KEY)")
            self._db.execute(f"INSERT INTO {table} SELECT rowid FROM words(?)", (query,))
        return self._searches[query]


def _count(
    outcome: Outcome,
    status: str,
    reward: float | None,
    crashed: int,
    cut_off: int,
    unverified: int,
    judged: int,
) -> None:
    if reward is not None:
        outcome.scored.append(
            _scored(status, reward, bool(cut_off), bool(unverified), bool(judged))
        )
    elif crashed:
        outcome.crashed += 1
        outcome.crashed_cut_off += cut_off
    elif Status(status).failed:
        outcome.outages += 1
    else:
        outcome.unscored += 1


@lru_cache(maxsize=1024)  # so that equal ones share their memory
def _scored(status: str, reward: float, cut_off: bool, unverified: bool, judged: bool) -> Scored:
    in_context, stopped = status != Status.OUT_OF_CONTEXT, status in STOPPED
    return Scored(reward, {}, in_context, cut_off, unverified, frozenset(), stopped, judged)


T = TypeVar("T")

PATIENCE_SECONDS = 1.5
"""How long a request indexes before it answers with its progress."""


@dataclass
class Visit:
    root: Path
    cache: Path
    query: dict[str, str]
    memory: dict[object, Any]
    """Shared by all visits."""
    stack: ExitStack = field(default_factory=ExitStack)
    started: float = field(default_factory=time.monotonic)
    incomplete: bool = False
    """Whether asking again would show more."""

    @staticmethod
    def parse(query: str) -> dict[str, str]:
        """A task's id or a folder's name may hold half a character."""
        try:
            return dict(parse_qsl(query, errors="surrogatepass"))
        except ValueError:
            raise InputError("This link is damaged.") from None

    @cached_property
    def filter(self) -> Filter:
        return Filter.of(self.query)

    def number(self, key: str) -> int | None:
        return whole(self.query, key)

    def first(self, per_page: int) -> int:
        return ((self.number("page") or 1) - 1) * per_page

    def run(self, key: str = "run") -> Run:
        run = open_run(self.root, self.query.get(key, "."))
        if run.problem:
            raise InputError(run.problem)
        return run

    def index(self, run: Run) -> AbstractContextManager[Index]:
        return open_index(run, self.cache, self.started + PATIENCE_SECONDS)

    def open(self, key: str = "run") -> tuple[Run, Index]:
        run = self.run(key)
        return run, self.stack.enter_context(self.index(run))

    def remembered(self, key: object, work: Callable[[], T]) -> T:
        """Only the latest result is kept, which is enough for turning its pages."""
        if (found := self.memory.get(key)) is None:
            self.memory.clear()
            found = self.memory[key] = work()
        return found
