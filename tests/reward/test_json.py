import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reward.attempts import attempt

import pentagym as pg
from pentagym.core.errors import RewardFailure
from pentagym.reward import field_f1, json_schema
from pentagym.reward.answers.values import find_json
from pentagym.reward.code import workers

TEXT = st.text('ab {}[]"\\é', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
OBJECTS = st.dictionaries(TEXT, VALUES, max_size=4)
PERSON = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/age"}},
    "required": ["age"],
    "$defs": {"age": {"type": "integer"}},
}


@given(OBJECTS, st.sampled_from(["{}", "```json\n{}\n```", 'See [1], {{so}} "here: {} Done.']))
def test_json_is_found_among_words(value, form):
    reply = form.format(json.dumps(value))
    assert find_json(reply) == value
    assert field_f1(attempt(reply, value)).value == 1


@given(OBJECTS, st.data())
def test_no_piece_of_cut_off_json_is_taken(value, data):
    text = json.dumps({"outer": value})
    with pytest.raises(ValueError):
        find_json(text[: data.draw(st.integers(0, len(text) - 1))])


@given(OBJECTS, OBJECTS)
def test_f1_is_symmetric_and_bounded(one, other):
    forward, backward = (
        field_f1(attempt(json.dumps(a), b)) for a, b in [(one, other), (other, one)]
    )
    assert 0 <= forward.value == backward.value <= 1


@pytest.mark.parametrize(
    ("reply", "f1"),
    [
        ('{"tags": ["y", "x"], "to": {"city": " new  YORK"}, "total": "12.50", "note": null}', 1),
        ('{"total": 12.5}', 0.4),
        ('{"total": [12.5, 13]}', 0),
        ('{"total": 13, "total": 12.5}', 0),
        ('[{"total": 12.5}]', 0),
        ('{"city": "New York"}', 0),
        ('{"tags": ["x", "x", "y", "z"]}', 0.5),
        ('{"total": NaN}', 0),
        ("{}", 0),
    ],
)
def test_field_f1(reply, f1):
    answer = {"total": 12.5, "to": {"city": "New York"}, "tags": ["x", "y"]}
    assert field_f1(attempt(reply, answer)).value == pytest.approx(f1)


def test_field_f1_keeps_apart_what_only_looks_alike():
    answer = {"zip": "007", "paid": True, "rows": [{"a": 1, "b": 2}, {"a": 3, "b": 4}], "n": 1}
    reply = {"zip": 7, "paid": 1, "rows": [{"a": 1, "b": 4}, {"a": 3, "b": 2}], "n": 1.0, "x": 0}
    score = field_f1(attempt(json.dumps(reply), answer))
    assert score.parts == {"precision": 1 / 6, "recall": 1 / 5}


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ('Here: {"age": 3}', None),
        ('{"age": "3"}', "$.age: '3' is not of type 'integer'"),
        ('{"age": 3} {"age": 4}', "several"),
        ("", "no JSON"),
        ("[" * 50_000 + "]" * 50_000, "nested"),
        ('{"age": ' + "9" * 50_000 + "}", "digits"),
    ],
    ids=range(6),
)
def test_json_schema_says_why(reply, reason):
    score = json_schema(PERSON)(attempt(reply))
    assert score.value == (reason is None)
    assert reason is None or reason in score.reasons["json"]


def test_a_reply_that_makes_a_pattern_backtrack_scores_zero(monkeypatch):
    monkeypatch.setattr(workers, "CPU_SECONDS", 0.3)
    score = json_schema({"pattern": "^(a+)+$"})(attempt(json.dumps("a" * 80 + "b")))
    assert (score.value, score.reasons) == (0, {"json": "the JSON takes too long to check"})


@pytest.mark.parametrize("schema", [{"type": "thing"}, {"const": object()}, "{}"])
def test_a_bad_schema_is_refused_at_once(schema):
    with pytest.raises(pg.InputError, match="schema"):
        json_schema(schema)


def test_references_are_never_fetched():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        check = json_schema({"$ref": f"http://127.0.0.1:{server.server_port}/schema.json"})
        try:
            with pytest.raises(RewardFailure, match="Unresolvable"):
                check(attempt("{}"))
        finally:
            server.shutdown()
    assert asked == []
