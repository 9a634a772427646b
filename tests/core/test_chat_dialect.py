import pytest
from hypothesis import given
from hypothesis import strategies as st

from pentagym.core import jsonio
from pentagym.core.dialects.chat import (
    read_message,
    read_response,
    read_tool,
    write_message,
    write_request,
    write_tool,
)
from pentagym.core.messages import Message, ToolCall, ToolSpec

text = st.text(st.sampled_from('ab "\\\né😀\ud800'), max_size=6)
calls = st.lists(st.builds(ToolCall, text.filter(bool), text, text), max_size=2).map(tuple)
roles = st.sampled_from(["system", "user", "assistant", "tool"])
messages = st.builds(Message, roles, text, calls, st.none() | text, text)
junk = st.sampled_from([None, True, -1, 2.5, "", "x", "error", [], [None], [{}], {}, {"text": 1}])


def response(message, finish="stop", **fields):
    return {"choices": [{"message": message, "finish_reason": finish}], **fields}


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@given(messages)
def test_a_message_survives_the_wire(message):
    assert read_message(jsonio.loads(jsonio.dumps(write_message(message)))) == message


@given(text, text)
def test_a_tool_survives_the_wire(name, description):
    tool = ToolSpec(name, description, {"type": "object"})
    assert read_tool(jsonio.loads(jsonio.dumps(write_tool(tool)))) == tool


@given(messages, st.data())
def test_a_damaged_response_is_read_soundly_or_refused(message, data):
    raw = response(write_message(message), usage={"prompt_tokens": 1, "completion_tokens": 2})
    for container, key in list(places(raw)):
        original, container[key] = container[key], data.draw(junk)
        try:
            reply, finish, usage = read_response(raw)
        except ValueError:
            continue
        finally:
            container[key] = original
        assert (reply.role, reply.tool_call_id) == ("assistant", None)
        texts = [reply.content, reply.reasoning, finish or ""]
        texts += [
            part for call in reply.tool_calls for part in (call.id, call.name, call.arguments)
        ]
        assert all(isinstance(part, str) for part in texts)
        assert usage in (None, (1, 2, 0, 0))


def test_a_request_leaves_out_what_is_unset():
    expected = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
    assert write_request("m", [Message("user", "hi")]) == expected
    assert write_request("m", [Message("user", "hi")], temperature=0) == expected | {
        "temperature": 0
    }


@pytest.mark.parametrize(
    ("message", "reply"),
    [
        ({"content": None, "reasoning": "hmm"}, Message("assistant", reasoning="hmm")),
        ({"role": "model", "content": [{"text": "a"}, {"text": "b"}]}, Message("assistant", "ab")),
        (
            {"tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
            Message("assistant", tool_calls=(ToolCall("call_0", "f", '{"a":1}'),)),
        ),
    ],
)
def test_replies_as_servers_write_them(message, reply):
    assert read_response(response(message)) == (reply, "stop", None)


@pytest.mark.parametrize("finish", ["content_filter", "content_filter: OTHER", "SAFETY"])
def test_a_filtered_response_needs_no_message(finish):
    assert read_response(response(None, finish)).finish_reason == "content_filter"


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        ([], "not a JSON object"),
        ({"choices": None}, "no choices"),
        (response({"content": "a"}, error={"message": "x"}), "holds an error"),
        (response({"content": "a"}, "abort"), "'abort'"),
        (response({}), "no message"),
    ],
)
def test_an_unusable_response_is_refused(raw, problem):
    with pytest.raises(ValueError, match=problem):
        read_response(raw)
