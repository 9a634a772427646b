import asyncio

import pytest

import pentagym as pg
from pentagym.core.errors import ModelFailure
from pentagym.models.protocols import Request


@pytest.mark.parametrize("reply", [42, None, {"tool": "add"}, {"name": "add", "args": {"a": 1}}])
def test_what_is_not_a_reply_is_named(reply):
    with pytest.raises(pg.InputError, match="reply for turn 2 is"):
        pg.ScriptedModel(["ok", reply])
    with pytest.raises(ModelFailure, match="reply for turn 1 is"):
        asyncio.run(pg.ScriptedModel(lambda _: reply).complete(Request([])))


def test_a_call_on_its_own_is_not_a_script():
    with pytest.raises(pg.InputError, match="a list of replies or a function"):
        pg.ScriptedModel({"name": "add", "arguments": {}})
