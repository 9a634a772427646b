import pickle
import sqlite3
from contextlib import closing

from made_media import picture

from pentagym import Image, Message
from pentagym.core.messages import as_text
from pentagym.runs.pickles import MEDIA_TABLE, Pickles


def test_an_image_is_stored_once_and_read_when_it_is_used():
    large, remote = Image(picture(1).data + bytes(50_000)), Image("http://127.0.0.1:9/a.png")
    result = as_text(Message.of("tool", "Here", large, remote))
    with closing(sqlite3.connect("")) as db:
        db.execute(MEDIA_TABLE)
        stored = [Pickles(db).dumps(result) for _ in range(2)]
        assert db.execute("SELECT COUNT(*) FROM media").fetchone() == (1,)
        assert len(stored[0]) < 1000
        loaded = Pickles(db).loads(stored[1])
        assert not any(isinstance(value, bytes) for value in vars(loaded.parts[1]).values())
        sent = pickle.loads(pickle.dumps(loaded))
    assert (sent.parts, sent.parts[1].data, sent.parts[2].url) == (
        result.parts,
        large.data,
        remote.url,
    )
