"""Pickles for a temporary database, which holds each image once and apart from them.

So an unpickled conversation holds no image's bytes, and reads them when they are used.
"""

import copyreg
import io
import pickle
import sqlite3
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pentagym.core.media import KINDS, Media

MEDIA_TABLE = "CREATE TABLE media (sha256 UNIQUE, data);"


class Pickles:
    """`db` has a `MEDIA_TABLE`. Its `owner`, which would close it, lives while any image does."""

    def __init__(
        self, db: sqlite3.Connection, reducers: Mapping[type, Any] = {}, owner: object = None
    ) -> None:
        self._db, self._owner = db, owner
        own = dict.fromkeys(KINDS.values(), self._put)
        self._reducers: dict[type, Any] = {**reducers, **own}
        self._has_media = bool(db.execute("SELECT 1 FROM media LIMIT 1").fetchall())

    def dumps(self, value: Any) -> bytes:
        pickler = pickle.Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | self._reducers
        pickler.dump(value)
        return data.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(data, self._get).load() if self._has_media else pickle.loads(data)

    def _put(self, media: Media) -> tuple[Any, ...]:
        self._has_media = True
        query = "SELECT 1 FROM media WHERE sha256 = ?"
        if not media.url and not self._db.execute(query, [media.sha256]).fetchall():
            self._db.execute("INSERT INTO media VALUES (?, ?)", [media.sha256, media.data])
        facts = {name: value for name, value in vars(media).items() if not name.startswith("_")}
        return _stored, (media.kind, facts)

    def _get(self, sha256: str) -> bytes:
        query = "SELECT data FROM media WHERE sha256 = ?"
        return bytes(self._db.execute(query, [sha256]).fetchone()[0])


def _stored(kind: str, facts: dict[str, Any], *, read: Callable[[str], bytes]) -> Media:
    if url := facts.get("url"):
        return KINDS[kind].from_url(url, name=facts["name"], detail=facts["detail"])
    return KINDS[kind].stored(partial(read, facts["sha256"]), **facts)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, read: Callable[[str], bytes]) -> None:
        super().__init__(io.BytesIO(data))
        self._read = read

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_stored, read=self._read) if found is _stored else found
