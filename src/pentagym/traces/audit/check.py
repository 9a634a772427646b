"""Look for each item of a row in the traces that were made of it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

from pentagym.core import jsonio
from pentagym.core.history import message_digest, normal_form
from pentagym.core.messages import Message
from pentagym.runs.logs.targets import MEDIA
from pentagym.traces.audit.dropped import NOT_UNDERSTOOD, SKIPPED, Drops
from pentagym.traces.audit.items import (
    BESIDE,
    CALL,
    CONTEXT,
    IMAGE,
    MESSAGE,
    REASONING,
    RESULT,
    SCORE,
    FieldPath,
    Item,
    find_items,
    leaves,
    spelt,
)
from pentagym.traces.records import REWRITTEN, Branch, Drop, Found, Fragment, Notes, Skip, Trace
from pentagym.traces.shapes.values import score
from pentagym.traces.spool import Spool

_MOST_MISSES = 2000  # each costs a search of all the text. After these, only whole texts match
_MOST_COMPARISONS = 200_000  # to place gaps. After these, a gap excludes all its traces' replies
_SYNTAX = re.compile(r"\\u[0-9a-f]{4}|\\[nrt]|[\W_]")


@dataclass(slots=True)
class Row:
    """What a row holds, and what its reader said that it left out."""

    where: str
    items: list[Item]
    declared: list[tuple[str, bool, set[str]]] = field(default_factory=list)
    """The reason, whether the model saw it, and its texts."""
    skipped: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples are pickled several times faster than named ones."""
        return _restored, (self.where, list(map(tuple, self.items)), self.declared, self.skipped)


def _restored(where: str, items: list[tuple[Any, ...]], *rest: Any) -> Row:
    return Row(where, list(map(partial(tuple.__new__, Item), items)), *rest)


class Audit:
    """Rows that make a trace are checked at once, and fragments when they have been assembled."""

    def __init__(self, spool: Spool, drops: Drops) -> None:
        self._spool, self._drops = spool, drops
        self._latest: Fragment | None = None
        self._waiting: list[int] = []

    def add_row(self, value: Any, where: str, found: list[Found], notes: Notes) -> None:
        groups = {one.group: one for one in found if isinstance(one, Fragment)}
        items = find_items(value, groups if len(groups) > 1 else ())
        row = Row(where, items, _declared(notes), any(isinstance(one, Skip) for one in found))
        traces = [one for one in found if isinstance(one, Trace)]
        if groups:
            self._defer(row, groups, traces)
        elif found:
            self._check([row], traces)
        elif items and self._latest:  # a row that makes nothing may repeat its neighbours
            self._spool.attach(self._latest, self._spool.put(row))
        elif items:
            self._waiting.append(self._spool.put(row))

    def end_file(self) -> None:
        self._check(map(self._spool.get, self._waiting), [])
        self._latest, self._waiting = None, []

    def add_assembled(self, fragment: Fragment, found: list[Trace | Skip]) -> None:
        traces = [one for one in found if isinstance(one, Trace)]
        skips = [one.where for one in found if isinstance(one, Skip)]
        self._check(self._spool.attached(fragment), traces, skips)

    def _defer(self, row: Row, groups: dict[str, Fragment], traces: list[Trace]) -> None:
        kept, first = _Kept(traces), next(iter(groups))
        shares: dict[str, list[Item]] = defaultdict(list)
        for item in row.items:
            if not (traces and kept.has(item)):
                shares[item.group or first].append(item)
        for group, items in shares.items():
            share = Row(row.where, items, row.declared, row.skipped)
            self._spool.attach(groups[group], self._spool.put(share))
        self._latest = groups[first]
        while self._waiting:
            self._spool.attach(self._latest, self._waiting.pop())

    def _check(self, rows: Iterable[Row], traces: list[Trace], skips: Iterable[str] = ()) -> None:
        kept, gaps, counted = _Kept(traces), _Gaps(traces), set()
        later = _declared(chain.from_iterable(trace.notes for trace in traces))
        for row in rows:
            lost = [at for at, item in enumerate(row.items) if not kept.has(item)]
            if not lost:
                continue
            skipped = row.skipped or (skips and not traces) or _is_among(row.where, skips)
            gaps.start(row.items, set(lost))
            for at in lost:
                item = row.items[at]
                reason, seen = _explained(item, [*row.declared, *later])
                if reason == REWRITTEN:
                    continue
                if skipped and reason in (NOT_UNDERSTOOD, BESIDE, CONTEXT):
                    reason, seen = SKIPPED, False
                matters = seen and item.kind not in (SCORE, REASONING) and gaps.mark(at)
                if not matters and reason in (NOT_UNDERSTOOD, BESIDE) and kept.has_as_data(item):
                    continue
                # Each request repeats the history of the one before.
                if (key := (item.kind, item.name, jsonio.dumps(item.value))) not in counted:
                    counted.add(key)
                    self._drops.add(item.kind, reason, row.where, spelt(item.path))


def parts_of(messages: Iterable[Message]) -> Iterator[tuple[str, str]]:
    """The kind and the text of each item in these messages."""
    for message in messages:
        role, content, calls, media = normal_form(message)
        yield from ((IMAGE, sha256) for sha256 in media) if media else ()
        if content:
            yield RESULT if role == "tool" else MESSAGE, content
        for call in calls:
            yield CALL, call.name + call.arguments


class _Texts:
    """Finds a logged text in what was kept, which may be joined, trimmed or serialised again."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = dict.fromkeys(texts)
        self._searched: dict[str, bool] = {}
        self._at = self._misses = 0

    def has(self, value: Any) -> bool:
        if not isinstance(value, str):
            return all(map(self.has, _longest(value)))
        if value in self._texts:
            return True
        if (found := self._searched.get(value)) is None:
            found = self._misses < _MOST_MISSES and (
                self._contains(value.strip()) or all(map(self._has_leaf, _longest(value)))
            )
            self._searched[value] = found
            self._misses += not found
        return found

    def _has_leaf(self, leaf: str) -> bool:
        if leaf in self._texts or self._contains(leaf.strip()):
            return True
        if any(self._contains(json.dumps(leaf, ensure_ascii=a)[1:-1]) for a in (False, True)):
            return True
        return _SYNTAX.sub("", leaf) in self._letters

    def _contains(self, text: str) -> bool:
        # Texts mostly come in order, so a stream's many pieces do not each search from the start.
        if (at := self._joined.find(text, self._at)) < 0:
            at = self._joined.find(text, 0, self._at + len(text))
        self._at = self._at if at < 0 else at
        return at >= 0

    @cached_property
    def _joined(self) -> str:
        return "\0".join(self._texts)

    @cached_property
    def _letters(self) -> str:
        return _SYNTAX.sub("", self._joined)


class _Kept:
    def __init__(self, traces: list[Trace]) -> None:
        self._traces = traces
        self._texts = _Texts(_texts(m for t in traces for b in t.branches for m in b.messages))
        scores = [one for trace in traces for one in trace.scores]
        self._names, self._values = {name for name, _ in scores}, {value for _, value in scores}

    def has(self, item: Item) -> bool:
        if item.kind == SCORE:
            return item.name in self._names or score(item.value) in self._values
        if item.kind == IMAGE:
            return self._has_media
        if item.kind == CALL and item.name and not self._texts.has(item.name):
            return False
        return self._texts.has(item.value)

    def has_as_data(self, item: Item) -> bool:
        """A row's other fields are kept with its task."""
        return self._data.has(item.name if item.kind == SCORE else item.value)

    @cached_property
    def _has_media(self) -> bool:
        messages = (m for trace in self._traces for b in trace.branches for m in b.messages)
        return any(message.media or MEDIA in message.content for message in messages)

    @cached_property
    def _data(self) -> _Texts:
        about = ((trace.data, trace.answer, trace.error) for trace in self._traces)
        return _Texts(jsonio.dumps(fields).decode() for fields in about)


class _Gaps:
    """Marks the replies that were written with a lost item in view, or that lost a part."""

    def __init__(self, traces: list[Trace]) -> None:
        self._branches = [(trace, branch) for trace in traces for branch in trace.branches]
        self._size = sum(len(branch.messages) for _, branch in self._branches)
        self._placed: dict[bytes, bool] = {}
        self.start([], set())

    def start(self, items: list[Item], lost: set[int]) -> None:
        """Begin a row."""
        self._items, self._lost = items, lost
        self._lists: dict[tuple[FieldPath, str], bool] = {}

    def mark(self, at: int) -> bool:
        """Return whether any reply is affected. The first gap in a list covers the later ones."""
        item = self._items[at]
        key = (item.message[0], "") if item.message else ((), item.name)
        if key not in self._lists:
            before, after = self._neighbour(at, -1), self._neighbour(at, 1)
            gap = jsonio.dumps([near and (near.name, near.value) for near in (before, item, after)])
            if gap not in self._placed:  # each request repeats the gaps of the one before
                self._placed[gap] = self._place(item, before, after)
            self._lists[key] = self._placed[gap]
        return self._lists[key]

    def _place(self, item: Item, before: Item | None, after: Item | None) -> bool:
        spent, marked = len(self._placed) * self._size, False
        if spent - self._size > _MOST_COMPARISONS:
            return True
        for trace, branch in self._branches:
            start = 0 if spent > _MOST_COMPARISONS else _gap(branch, item, before, after)
            if start is not None:
                replies = [m for m in branch.messages[start:] if m.role == "assistant"]
                trace.incomplete.update(map(message_digest, replies))
                marked |= bool(replies)
        return marked

    def _neighbour(self, at: int, step: int) -> Item | None:
        """The nearest kept item of the same list of messages."""
        if (own := self._items[at].message) is None:
            return None
        for near in range(at + step, len(self._items) if step > 0 else -1, step):
            item = self._items[near]
            if item.message is None or not _in_one_list(own, item.message):
                break
            if near not in self._lost and item.kind not in (SCORE, IMAGE) and item.name != BESIDE:
                return item
        return None


def _gap(branch: Branch, item: Item, before: Item | None, after: Item | None) -> int | None:
    """Where the lost item belongs in this branch, if it does."""
    messages = branch.messages
    if item.name == CONTEXT:
        return 0
    if before is None and after is None:
        if item.name in ("system", "user") and all(m.role != item.name for m in messages):
            return 0
        empty = (at for at, m in enumerate(messages) if not (m.content or m.tool_calls))
        return next(empty, None) if item.message is not None else None
    start, end = (None if near is None else _position(messages, near) for near in (before, after))
    if (before and start is None) or (after and end is None):
        return None
    if before and before.message == item.message:
        return start
    return end if after else (start or 0) + 1


def _position(messages: list[Message], item: Item) -> int | None:
    found = (at for at, m in enumerate(messages) if _Texts(_texts([m])).has(item.value))
    return next(found, None)


def _in_one_list(one: FieldPath, other: FieldPath) -> bool:
    if one == other:
        return True
    return bool(one and other) and isinstance(one[1], int) and one[0] == other[0]


def _texts(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        yield message.content
        if message.reasoning:
            yield message.reasoning
        for call in message.tool_calls:
            yield call.name
            yield call.arguments


def _longest(value: Any) -> list[str]:
    """A structure's longest text stands for it, as readers take the wrappers off."""
    return sorted(leaves(value), key=len)[-1:]


def _declared(notes: Iterable[str | Drop]) -> list[tuple[str, bool, set[str]]]:
    texts: dict[tuple[str, bool], set[str]] = defaultdict(set)
    for note in notes:
        if isinstance(note, Drop):
            values = note.value if isinstance(note.value, list | tuple) else [note.value]
            found = texts[note.reason, note.seen]
            for value in values:
                found.update(leaves([*_texts([value])] if type(value) is Message else value, True))
                found.update(item.name for item in find_items(value) if item.kind == SCORE)
    return [(reason, seen, found) for (reason, seen), found in sorted(texts.items())]


def _explained(item: Item, declared: list[tuple[str, bool, set[str]]]) -> tuple[str, bool]:
    wanted = [item.name] if item.kind == SCORE else _longest(item.value) or [item.name]
    found = ((reason, seen) for reason, seen, texts in declared if wanted[0] in texts)
    reason = item.name if item.name in (BESIDE, CONTEXT) else NOT_UNDERSTOOD
    return next(found, (reason, reason != BESIDE))


def _is_among(where: str, places: Iterable[str]) -> bool:
    return any(p.startswith(where) and not p[len(where) :][:1].isdigit() for p in places)
