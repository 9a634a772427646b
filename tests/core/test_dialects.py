"""The three dialects, as plain functions."""

import copy
import json

import pytest
from gateway_clients import ASKING, WEATHER
from hypothesis import given, settings
from hypothesis import strategies as st

from pentagym.core.dialects import anthropic, chat, responses
from pentagym.core.dialects.base import ApiRequest, ApiResponse, Controls
from pentagym.core.messages import Message, ToolCall

every_dialect = pytest.mark.parametrize("dialect", [chat, responses, anthropic])
USER = Message("user", "Hi")
HISTORY = [Message("system", "Be brief."), USER, ASKING, Message("tool", "Mild", (), "call_a")]
ASK = ApiRequest("m", (USER,))
FORMAT = {"schema": {"type": "object"}}

words = st.text(min_size=1, max_size=12).filter(str.strip)
arguments = st.dictionaries(words, words, max_size=2).map(
    lambda value: json.dumps(value, separators=(",", ":"), ensure_ascii=False)
)
calls = st.builds(ToolCall, st.text("ab_-1", min_size=1), words, arguments)
replies = st.builds(Message, st.just("assistant"), words, st.lists(calls, max_size=3).map(tuple))
junk = st.sampled_from([None, True, -1, 1.5, "", "x", [], [1], [{}], {}, {"type": []}])


@every_dialect
@given(st.lists(st.tuples(replies, words), max_size=3))
def test_a_conversation_goes_there_and_back(dialect, rounds):
    messages = HISTORY[:2]
    for reply, text in rounds:
        results = [Message("tool", text, tool_call_id=call.id) for call in reply.tool_calls]
        messages += [reply, *results, Message("user", text)]
    raw = dialect.write_request("m", messages, [WEATHER], max_tokens=9, temperature=0)
    ask = dialect.read_request(raw)
    assert (ask.messages, ask.tools) == (tuple(messages), (WEATHER,))
    assert (ask.max_tokens, ask.temperature) == (9, 0)


@every_dialect
@pytest.mark.parametrize(
    ("reply", "stop", "finish"),
    [
        (ASKING, "end", "tool_calls"),
        (Message("assistant", "Hi", reasoning="Hm"), "end", "stop"),
        (Message("assistant"), "token_limit", "length"),
    ],
)
def test_a_reply_goes_there_and_back(dialect, reply, stop, finish):
    raw = dialect.write_response(ASK, ApiResponse(reply, stop, 3, 4))
    assert dialect.read_response(raw) == (reply, finish, (3, 4, 0, 0))


@every_dialect
def test_controls_go_there_and_back(dialect):
    controls = Controls((), "required", "weather", False, frozenset(["weather"]), FORMAT, 0.5)
    raw = dialect.write_request("m", [USER], [WEATHER], controls=controls)
    read = dialect.read_request(raw).controls
    assert read.json_format["schema"] == FORMAT["schema"]
    for name in ("tool_choice", "tool_name", "parallel_calls", "strict_tools", "top_p"):
        assert getattr(read, name) == getattr(controls, name)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@every_dialect
@settings(max_examples=11)
@given(junk)
def test_damage_anywhere_is_read_or_raises_value_error(dialect, damage):
    controls = Controls(("x",), "required", "weather", False, json_format=FORMAT)
    request = dialect.write_request("m", HISTORY, [WEATHER], controls=controls)
    response = dialect.write_response(ASK, ApiResponse(ASKING, "token_limit", 3, 4))
    refused = 0
    for body, read in ((request, dialect.read_request), (response, dialect.read_response)):
        for holder, key in list(places(body := copy.deepcopy(body))):
            sound, holder[key] = holder[key], damage
            try:
                read(body)
            except ValueError:
                refused += 1
            holder[key] = sound
    assert refused


def test_a_reasoning_summary_does_not_pass_for_reasoning():
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "I thought."}]}
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    assert responses.read_items([summary, refusal]) == [Message("assistant", "No.")]


def test_anthropic_prompt_counts_include_cached_tokens():
    cached = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    usage = {"input_tokens": 3, "output_tokens": 5} | cached
    assert anthropic.read_usage(usage) == (123, 5, 100, 20)


@pytest.mark.parametrize(
    ("fields", "cache"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}}, (60, 30)),
        ({"prompt_cache_hit_tokens": 60, "prompt_cache_miss_tokens": 40}, (60, 0)),
        ({"cached_tokens": 60, "prompt_tokens_details": {"cached_tokens": None}}, (60, 0)),
        ({"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}, (60, 30)),
        ({"prompt_tokens_details": {"cached_tokens": 90, "cache_write_tokens": 90}}, (90, 10)),
        ({"prompt_tokens_details": None, "cached_tokens": "60"}, (0, 0)),
    ],
)
def test_cached_tokens_are_read_as_each_provider_spells_them(fields, cache):
    raw = chat.write_response(ASK, ApiResponse(ASKING, "end", 0, 0))
    raw["usage"] = {"prompt_tokens": 100, "completion_tokens": 5} | fields
    assert chat.read_response(raw).usage == (100, 5, *cache)


def test_anthropic_gets_only_what_its_api_takes():
    call = ToolCall("functions.f:0", "f", '{"a": ')
    reply = Message("assistant", " ", (call,), reasoning="Hm")
    history = [USER, reply, Message("tool", "Bad", tool_call_id=call.id), USER]
    _, asking, results = anthropic.write_request("m", history)["messages"]
    [use], [result, text] = asking["content"], results["content"]
    assert use["input"] == {"INVALID_JSON": '{"a": '}
    assert use["id"] == result["tool_use_id"] and use["id"].replace("_", "").isalnum()
    assert text == {"type": "text", "text": "Hi"}


def test_a_cache_mark_on_a_block_becomes_one_for_the_prompt():
    mark = {"type": "ephemeral"}
    system = [{"type": "text", "text": "Be brief.", "cache_control": mark}]
    raw = {"system": system, "messages": [{"role": "user", "content": "Hi"}]}
    controls = anthropic.read_request(raw).controls
    assert anthropic.write_request("m", [USER], controls=controls)["cache_control"] == mark
    assert "cache_control" not in chat.write_request("m", [USER], controls=controls)


@pytest.mark.parametrize(
    ("dialect", "field"),
    [(chat, "messages"), (responses, "input"), (anthropic, "messages")],
)
def test_a_users_text_parts_do_not_run_together_and_a_replys_do(dialect, field):
    parts = [{"type": "text", "text": text} for text in ("Question 1", "2 apples")]
    sent = [{"role": role, "content": parts} for role in ("user", "assistant")]
    messages = dialect.read_request({field: sent}).messages
    assert [m.content for m in messages] == ["Question 1\n\n2 apples", "Question 12 apples"]


def test_a_tools_examples_are_refused_and_not_dropped():
    tool = {"name": "add", "input_schema": {"type": "object"}, "input_examples": [{"a": 1}]}
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool]}
    with pytest.raises(ValueError, match="input_examples"):
        anthropic.read_request(request)
