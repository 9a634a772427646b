import sqlite3
from dataclasses import dataclass, replace
from decimal import Decimal

import pytest
from reward.attempts import attempt, run

import pentagym as pg
from pentagym.core.rollout import Usage
from pentagym.reward import final_state, length_penalty, tool_calls_match, turn_penalty


def book(city: str, nights: float = 1) -> str:
    """Book a room."""
    return "booked"


def call(arguments, name="book"):
    return {"name": name, "arguments": arguments}


ROME, OSLO = call({"city": "Rome", "nights": 2}), call({"city": "Oslo"})


@pytest.mark.parametrize(
    ("turns", "reward"),
    [
        ([ROME, OSLO], 1),
        ([[OSLO, ROME]], 1),
        ([call('{ "nights":2.0, "city":"Rome" }'), call({"city": "Oslo", "nights": 1})], 1),
        ([OSLO, ROME], 0),
        ([[ROME, ROME]], 0),
        ([ROME], 0),
        ([[ROME, OSLO, call({"city": "Bern"})]], 0),
        ([ROME, call({"city": "Oslo", "nights": True})], 0),
        ([ROME, call({"city": "Oslo", "nights": 10**400})], 0),
        ([ROME, call({"city": "Oslo"}, name="cancel")], 0),
        ([ROME, call('{"city": "Bern", "city": "Oslo"}')], 0),
        ([ROME, call('{"city": ')], 0),
    ],
)
def test_tool_calls_match(tmp_path, turns, reward):
    script, harness = [*turns, "Done."], pg.ToolLoop([book])
    [rollout] = run(tmp_path, tool_calls_match, script, answer=[ROME, OSLO], harness=harness)
    assert rollout.reward == reward


def test_no_expected_calls_asks_for_words():
    assert [tool_calls_match(attempt(reply, "[]")) for reply in ("I cannot.", "")] == [1, 0]


class Shop:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table cart (item)")

    @pg.tool
    def add(self, item: str) -> None:
        """Put an item in the cart."""
        self.db.execute("insert into cart values (?)", [item])


def test_final_state_reads_the_state_on_its_own_thread(tmp_path):
    reward = final_state(lambda shop: shop.db.execute("select * from cart").fetchall())
    tasks = [pg.Task("Buy tea.", [["tea"]]), pg.Task("Buy jam.", [["jam"]])]
    script = [call({"item": "tea"}, "add"), "Done."]
    right, wrong = run(tmp_path, reward, script, tasks=tasks, harness=pg.ToolLoop(Shop))
    assert (right.reward, wrong.reward) == (1, 0)
    assert wrong.score.reasons == {"state": "it ended as [('tea',)]"}


@dataclass
class Line:
    price: Decimal


@pytest.mark.parametrize(
    ("answer", "same", "different"),
    [
        (5, 5, 50),
        (True, True, 1),
        (0.3, 0.1 + 0.2, 0.3001),
        (10**17, 10**17, 10**17 + 1),
        ('{"1": ["a", "b"]}', {1: {"b", "a"}}, {1: ["b", "a"]}),
        ([{"price": 1.5}], (Line(Decimal("1.50")),), [{"price": 1.5, "tax": 0}]),
        ("open", "open", None),
    ],
)
def test_final_state_compares_data(answer, same, different):
    scores = [final_state(lambda _, s=s: s)(attempt("", answer)).value for s in (same, different)]
    assert scores == [1, 0]


def test_length_penalty_prefers_counted_tokens():
    penalty, rollout = length_penalty(free=10, limit=30), attempt("x" * 60)
    assert penalty(rollout) == pg.Score(-0.25, {"estimated_tokens": 15})
    for tokens, value in [(3, 0), (20, -0.5), (999, -1)]:
        rollout.turns[0] = replace(rollout.turns[0], usage=Usage(500, tokens))
        assert penalty(rollout) == pg.Score(value, {"tokens": tokens})


def test_turn_penalty(tmp_path):
    penalty = turn_penalty(free=1, limit=5)
    [rollout] = run(tmp_path, penalty, [ROME, OSLO, "Done."], harness=pg.ToolLoop([book]))
    assert rollout.score == pg.Score(-0.5, {"turns": 3})
    with pytest.raises(pg.InputError, match="limit"):
        turn_penalty(free=5, limit=5)
