"""One conversation's threads into a tree of turns.

MERGED: Which traces make one conversation: those whose requests repeat another's reply.

Each reply *offers* keys for the messages up to it, and each request *wants* the keys of the replies
in its history. They are matched on disk, so the logs may be in any order and of any size.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from pentagym.core.history import digest, message_digest, prefixes
from pentagym.core.messages import Message
from pentagym.core.rollout import Turn
from pentagym.system.progress import counting
from pentagym.traces.records import Call, Thread, Trace
from pentagym.traces.spool import Spool

Want = tuple[int, bool]
"""A key, and whether a reply that another trace already continues will do."""

_MOST_FORKS = 8  # more than retries explain: many conversations then merely begin alike
_UNIQUE_ID = 16  # shorter ids of tool calls are counters, which every conversation has


class Joiner:
    def __init__(self, spool: Spool) -> None:
        self._spool, self._db = spool, spool.db
        self._db.executescript(
            """
            CREATE TABLE traces (id INTEGER PRIMARY KEY, root, wants);
            CREATE TABLE offers (key, claims, trace, reply,
                PRIMARY KEY (key, claims, trace, reply)) WITHOUT ROWID;
            CREATE INDEX by_reply ON offers (trace, reply);
            """
        )

    def add(self, trace: Trace) -> None:
        number = self._spool.put(trace)
        offers: set[tuple[int, int]] = set()
        wanted = []
        for index, thread in enumerate(() if trace.whole else trace.threads):
            offered, wants = _keys(thread, trace.session)
            offers.update((key, index) for key in offered)
            wanted.append(wants)
        own = {key for key, _ in offers}
        wanted = [wants for wants in wanted if wants and own.isdisjoint(key for key, _ in wants)]
        held = self._spool.put(wanted) if wanted else None
        self._db.execute("INSERT INTO traces VALUES (?, ?, ?)", [number, number, held])
        rows = ((key, number, index) for key, index in offers)
        self._db.executemany("INSERT INTO offers VALUES (?, 0, ?, ?)", rows)

    def join(self) -> int:
        """Returns the number of conversations."""
        self._db.execute("CREATE TABLE roots AS SELECT id, wants FROM traces")
        total = self._one("SELECT COUNT(*) FROM roots WHERE wants")
        wanting = self._db.execute("SELECT id, wants FROM roots WHERE wants")
        for trace, held in counting(wanting, "Joining", total, "traces"):
            for wants in self._spool.get(held):
                if (parent := self._claim(trace, wants)) is not None:
                    first, second = sorted((self._root(parent), self._root(trace)))
                    self._db.execute("UPDATE traces SET root = ? WHERE id = ?", [first, second])
        # A root has the lowest id, so in this order each trace is one step from its own.
        for (trace,) in self._db.execute("SELECT id FROM roots"):
            self._root(trace)
        return int(self._one("SELECT COUNT(*) FROM traces WHERE id = root"))

    def conversations(self) -> Iterator[Iterator[Trace]]:
        rows = self._db.execute("SELECT root, id FROM traces ORDER BY root, id")
        for _, group in groupby(rows, lambda row: row[0]):
            yield (self._spool.get(number) for _, number in group)

    def _claim(self, trace: int, wants: list[Want]) -> int | None:
        for key, may_fork in wants:
            if offer := self._offer(trace, key, _MOST_FORKS if may_fork else 1):
                self._db.execute(
                    "UPDATE offers SET claims = claims + 1 WHERE (trace, reply) = (?, ?)", offer
                )
                return offer[0]
        return None

    def _offer(self, trace: int, key: int, most: int) -> tuple[int, int] | None:
        """Of equal replies, one that is least continued; of those, the latest before it."""
        least = self._one("SELECT MIN(claims) FROM offers WHERE key = ?", key)
        if least is None or least >= most:
            return None
        query = "SELECT trace, reply FROM offers WHERE key = ? AND claims = ? AND trace {} LIMIT 1"
        for side in ("< ? ORDER BY trace DESC", "> ? ORDER BY trace"):
            for offer in self._db.execute(query.format(side), [key, least, trace]).fetchall():
                return offer[0], offer[1]
        return None

    def _root(self, trace: int) -> int:
        path, query = [trace], "SELECT root FROM traces WHERE id = ?"
        while (root := self._one(query, path[-1])) != path[-1]:
            path.append(root)
        self._db.executemany(
            "UPDATE traces SET root = ? WHERE id = ?", ((root, n) for n in path[:-2])
        )
        return int(root)

    def _one(self, query: str, *values: int) -> Any:
        return self._db.execute(query, values).fetchone()[0]


def _keys(thread: Thread, session: str) -> tuple[list[int], list[Want]]:
    """What it offers, and what it wants, the surest first."""
    messages = thread.messages
    digests = list(map(message_digest, messages))
    ids = ["".join(call.id for call in message.tool_calls) for message in messages]
    exact = list(prefixes(zip(digests, ids, strict=True)))
    # This one survives a system prompt that changes with every call, and renamed calls.
    pairs = zip(digests, messages, strict=True)
    loose = list(prefixes(0 if message.role == "system" else one for one, message in pairs))

    def keys(at: int, last: bool) -> list[Want]:
        found = [(digest(session, exact[at]), True)]
        if len(ids[at]) >= _UNIQUE_ID:  # these two survive any rewriting of what came before
            found.append((digest(session, messages[at].tool_calls[0].id), True))
        elif session and last:
            found.append((digest(session, digests[at]), False))
        return [*found, (digest(session, loose[at]), False)]

    replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
    offers = []
    if thread.calls:
        end = max(thread.calls)
        offers = [key for key, _ in keys(end, True)]
        offers += [digest("call", thread.calls[end].id)] if thread.calls[end].id else []
        replies = [at for at in replies if at < end]
    wants = [(digest("call", thread.continues), True)] if thread.continues else []
    for at in reversed(replies):
        # A row that has every call itself continues only an earlier copy of itself.
        logged = at in thread.calls
        wants += [(keys(at, False)[0][0], False)] if logged else keys(at, at == replies[-1])
    results = (message.tool_call_id or "" for message in messages[:2] if not replies)
    return offers, wants + [(digest(session, id_), False) for id_ in results if id_]


class Tree:
    def __init__(self, threads: list[Thread]) -> None:
        self.turns: list[Turn] = []
        self.tail: tuple[Message, ...] = ()
        self.calls: list[Call] = []
        self.without_replies = self.duplicates = 0
        self._by_prefix: dict[int, int] = {}
        self._by_call: dict[tuple[int, str], int] = {}
        self._replies = {message_digest(t.messages[at]) for t in threads for at in t.calls}
        if all(thread.time is not None for thread in threads):
            threads.sort(key=lambda thread: (thread.time, len(thread.messages)))
        elif all(len(thread.calls) < 2 for thread in threads):
            threads.sort(key=lambda thread: len(thread.messages))
        for thread in threads:
            self._add(thread)

    def _add(self, thread: Thread) -> None:
        messages = thread.messages
        digests = list(map(message_digest, messages))
        self.without_replies += not thread.calls
        parent, start, last = None, 0, len(messages) - 1
        for at, prefix in enumerate(prefixes(digests)):
            if at == 0 or messages[at].role != "assistant":
                continue
            call = thread.calls.get(at)
            index = self._by_call.get((prefix, call.id)) if call else self._by_prefix.get(prefix)
            # After a rewriting of history, a reply that is a turn elsewhere is only context.
            if (
                index is None
                and not call
                and (at in thread.context or digests[at] in self._replies)
            ):
                continue
            if index is None:
                index = self._add_turn(thread, parent, self._inputs(thread, parent, start, at), at)
                self._replies.add(digests[at])
                self._by_prefix[prefix] = index
                if call:
                    self._by_call[prefix, call.id] = index
            else:
                self.duplicates += call is not None and len(thread.calls) == 1 and at == last
            parent, start = index, at + 1
        if parent is not None and parent == len(self.turns) - 1:
            self.tail = self._inputs(thread, parent, start, len(messages)) or self.tail

    def _add_turn(
        self, thread: Thread, parent: int | None, inputs: tuple[Message, ...], at: int
    ) -> int:
        reply, tools = thread.messages[at], thread.tools or ()
        if call := thread.calls.get(at):
            self.calls.append(call)
            turn = Turn(
                *(parent, inputs, reply, tools, call.stop, call.usage),
                model=call.model,
                name=call.name,
                time=call.time,
                seconds=call.seconds,
                response_format=call.response_format,
            )
        else:
            turn = Turn(parent, inputs, reply, tools, from_history=True)
        self.turns.append(turn)
        self.tail = ()
        return len(self.turns) - 1

    def _inputs(
        self, thread: Thread, parent: int | None, start: int, end: int
    ) -> tuple[Message, ...]:
        """Each result cites its call as recorded: by id where it has one, else by position."""
        waiting: dict[int, tuple[str, str]] = {}
        if parent is not None:
            waiting = _awaited(thread.messages[start - 1], self.turns[parent].reply)
        inputs = []
        for message in thread.messages[start:end]:
            if message.role == "assistant":
                waiting = _awaited(message, message)
            elif message.role == "tool" and waiting:
                cited = (n for n, ids in waiting.items() if message.tool_call_id in ids)
                # Gemini's calls have no ids, and frameworks make some up for the results.
                _, recorded = waiting.pop(next(cited, next(iter(waiting))))
                message = replace(message, tool_call_id=recorded)
            inputs.append(message)
        return tuple(inputs)


def _awaited(echo: Message, reply: Message) -> dict[int, tuple[str, str]]:
    pairs = zip(echo.tool_calls, reply.tool_calls, strict=True)
    return dict(enumerate((theirs.id, ours.id) for theirs, ours in pairs))
