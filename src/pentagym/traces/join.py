"""Find which traces make one conversation: those whose requests repeat another's reply.

Each reply *offers* keys for the messages up to it, and each request *wants* the keys of the replies
in its history. They are matched on disk, so the logs may be in any order and of any size.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from pentagym.core.history import digest, message_digest, prefixes
from pentagym.system.progress import counting
from pentagym.traces.records import Branch, Trace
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
        for index, branch in enumerate(() if trace.standalone else trace.branches):
            offered, wants = _keys(branch, trace.session)
            offers.update((key, index) for key in offered)
            wanted.append(wants)
        own = {key for key, _ in offers}
        wanted = [wants for wants in wanted if wants and own.isdisjoint(key for key, _ in wants)]
        held = self._spool.put(wanted) if wanted else None
        self._db.execute("INSERT INTO traces VALUES (?, ?, ?)", [number, number, held])
        rows = ((key, number, index) for key, index in offers)
        self._db.executemany("INSERT INTO offers VALUES (?, 0, ?, ?)", rows)

    def join(self) -> int:
        """Link each trace to the one that it continues. Return the number of conversations."""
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
        """Pick the least continued of equal replies, preferring the latest before the trace."""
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


def _keys(branch: Branch, session: str) -> tuple[list[int], list[Want]]:
    """Return the keys that the branch offers and those that it wants, most reliable first."""
    messages = branch.messages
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
    if branch.calls:
        end = max(branch.calls)
        offers = [key for key, _ in keys(end, True)]
        offers += [digest("call", branch.calls[end].id)] if branch.calls[end].id else []
        replies = [at for at in replies if at < end]
    wants = [(digest("call", branch.continues), True)] if branch.continues else []
    for at in reversed(replies):
        # A row that has every call itself continues only an earlier copy of itself.
        logged = at in branch.calls
        wants += [(keys(at, False)[0][0], False)] if logged else keys(at, at == replies[-1])
    results = (message.tool_call_id or "" for message in messages[:2] if not replies)
    return offers, wants + [(digest(session, id_), False) for id_ in results if id_]
