import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from logged_agent import (
    ANSWER,
    ASK,
    CALL,
    CHAT,
    FUNCTION,
    RESULT,
    SYSTEM,
    TOOLS,
    calling,
    exchange,
    exchanges,
    imported,
    result,
    said,
)

import pentagym as pg
from pentagym.core.messages import ToolSpec


def talk(*texts):
    return [said(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]


def shape(rollout):
    return [(turn.parent, turn.from_history) for turn in rollout.turns]


TALKS = st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4), min_size=1, max_size=6)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(TALKS, st.randoms(use_true_random=False))
def test_shuffled_calls_come_back_as_their_conversations(tmp_path, questions, draw):
    """Many begin alike, and some are the beginning of others."""
    talks = [talk(*(text for q in asked for text in (q, q.upper()))) for asked in questions]
    rows = [row for messages in talks for row in exchanges(messages)]
    rows = [row | {"request_id": f"r{n}"} for n, row in enumerate(rows)]
    draw.shuffle(rows)
    found, rollouts = imported(tmp_path, rows)
    expected = sorted([message["content"] for message in messages] for messages in talks)
    assert sorted([m.content for m in rollout.messages] for rollout in rollouts) == expected
    assert (found.assistant_turns, found.history_turns) == (len(rows), 0)
    assert len({(rollout.task.id, rollout.sample) for rollout in rollouts}) == len(talks)
    assert found.tasks == len({asked[0] for asked in questions})


def test_a_retry_forks(tmp_path):
    rows = [*exchanges(CHAT), exchange([*CHAT[:4], said("assistant", "Again")])]
    assert shape(*imported(tmp_path, rows)[1]) == [(None, False), (0, False), (0, False)]


def test_a_missing_call_is_a_turn_from_history(tmp_path):
    rows = exchanges(talk("a", "b", "c", "d", "e", "f"))
    found, (rollout,) = imported(tmp_path, [rows[0], rows[2]])
    assert shape(rollout) == [(None, False), (0, True), (1, False)]
    assert (found.assistant_turns, found.history_turns) == (2, 1)


def test_a_rewritten_history_forks_and_no_reply_is_a_target_twice(tmp_path):
    rows = [exchange(CHAT[:3]), exchange([said("system", "Help. It is noon."), *CHAT[1:]])]
    _, (rollout,) = imported(tmp_path, rows)
    assert shape(rollout) == [(None, False), (None, False)]
    assert rollout.turns[1].inputs[2] == rollout.turns[0].reply


def test_a_sliding_window_is_followed_by_the_id_of_a_call(tmp_path):
    call = calling(id_ := "call_" + "x" * 20)
    window = [said("user", "Summary"), call, result(id_=id_), ANSWER]
    assert imported(tmp_path, [exchange([ASK, call]), exchange(window)])[0].conversations == 1


def test_an_echo_with_other_ids_and_spacing_is_the_same_turn(tmp_path):
    echo = calling("renamed")
    echo["tool_calls"][0]["function"]["arguments"] = '{ "order":"A1" }'
    rows = [exchange(CHAT[:3]), exchange([SYSTEM, ASK, echo, result(id_="renamed"), ANSWER])]
    _, (rollout,) = imported(tmp_path, rows)
    assert shape(rollout) == [(None, False), (0, False)]
    assert rollout.turns[1].inputs[0].tool_call_id == "c1"


def test_calls_that_history_splits_up_are_one_turn(tmp_path):
    second = calling("c2")
    both = CALL | {"tool_calls": CALL["tool_calls"] + second["tool_calls"]}
    later = [ASK, CALL, RESULT, second, result(id_="c2"), ANSWER]
    rows = [exchange(messages, trace_id="t") for messages in ([ASK, both], later)]
    _, (rollout,) = imported(tmp_path, rows)
    assert [message.tool_call_id for message in rollout.turns[1].inputs] == ["c1", "c2"]


def test_traces_are_joined_within_a_session_only(tmp_path):
    def trace(id_, session, messages):
        head = {"id": id_, "traceId": id_, "sessionId": session, "type": "GENERATION"}
        return head | {"input": messages[:-1], "output": messages[-1]}

    long = talk("a", "b", "c", "d")
    rows = [trace("1", "s", long[:2]), trace("2", "other", long[:2]), trace("3", "s", long)]
    _, rollouts = imported(tmp_path, rows)
    assert [(r.task.data["session_id"], len(r.turns)) for r in rollouts] == [("s", 2), ("other", 1)]


@pytest.mark.parametrize(
    "rows",
    [
        exchanges(CHAT),
        exchanges(CHAT, trace_id="t"),
        exchanges(CHAT, request_id="always the same"),
        [{"messages": CHAT}],
    ],
)
def test_duplicates_count_once_and_are_reported(tmp_path, rows):
    found, _ = imported(tmp_path, rows * 2)
    assert (found.conversations, found.assistant_turns, found.tool_calls) == (1, 2, 1)
    assert any("duplicate" in warning for warning in found.warnings)


def test_repeats_are_samples_of_one_task_with_their_labels(tmp_path):
    row = {"task_id": 0, "traj": CHAT, "answer": "Zürich", "cost": 0.5, "model": "big"}
    rows = [row | {"trial": n, "reward": n} for n in (0, 1)]
    found, rollouts = imported(tmp_path, [*rows, row | {"reward": 0, "error": "tool server down"}])
    assert [(r.task.id, r.sample, r.reward) for r in rollouts] == [
        ("0", 0, 0),
        ("0", 1, 1),
        ("0", 2, None),
    ]
    assert (found.scored, found.failed, found.cost, found.models) == (2, 1, 1.5, {"big": 6})
    assert (rollouts[1].task.answer, rollouts[1].task.data["trial"]) == ("Zürich", 1)


def test_a_weight_of_zero_is_context(tmp_path):
    found, (rollout,) = imported(
        tmp_path, [{"messages": [ASK, CALL | {"weight": 0}, RESULT, ANSWER]}]
    )
    assert (found.assistant_turns, len(rollout.turns[0].inputs)) == (1, 3)


def test_inferred_schemas_cover_every_call_and_go_to_all_of_that_agent(tmp_path):
    other = calling(name="refund", arguments={"sum": 1, "why": ["late"]})
    talks = [
        CHAT,
        [SYSTEM, ASK, other],
        [SYSTEM, ASK, calling(name="refund", arguments={"sum": 0.5})],
    ]
    talks += [[SYSTEM, *talk("Hi", "Hello")], [said("system", "Judge."), *talk("Good?", "Yes")]]
    _, rollouts = imported(tmp_path, [{"messages": messages} for messages in talks])
    assert [r.inferred_tools for r in rollouts] == [("find", "refund")] * 4 + [()]
    properties = {"sum": {"type": "number"}, "why": {"type": "array", "items": {"type": "string"}}}
    expected = {"type": "object", "properties": properties, "required": ["sum"]}
    assert rollouts[3].turns[0].tools[1].parameters == expected


def test_given_schemas_take_the_place_of_inferred_ones(tmp_path):
    (path := tmp_path / "tools.json").write_text(json.dumps(TOOLS, indent=1))
    found, (rollout,) = imported(tmp_path, [{"messages": CHAT}], tools=path)
    assert (rollout.turns[1].tools, found.warnings) == ((ToolSpec(**FUNCTION),), [])
    path.write_text('["find"]')
    with pytest.raises(pg.InputError, match="must list tools"):
        imported(tmp_path, [{"messages": CHAT}], tools=path)


PICTURE = said("user", [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}])


@pytest.mark.parametrize(
    ("messages", "warning"),
    [
        ([ASK, ANSWER], "no system prompt"),
        (CHAT[:3], "unanswered tool call"),
        ([SYSTEM, ASK, RESULT, ANSWER], "result without its call"),
        ([SYSTEM, ASK, calling(name="other"), RESULT, ANSWER], "tool that has no schema"),
        ([SYSTEM, said("user", "a (litellm_truncated skipped 9 chars) z"), ANSWER], "truncated"),
        ([SYSTEM, said("user", "__REDACTED__"), ANSWER], "redacted"),
        ([SYSTEM, PICTURE, ANSWER], "media"),
    ],
)
def test_it_says_what_the_logs_lack(tmp_path, messages, warning):
    (only,) = imported(tmp_path, [{"messages": messages, "tools": TOOLS}])[0].warnings
    assert warning in only and "line 1" in only
