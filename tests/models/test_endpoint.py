"""What is sent to an endpoint, and what is made of its answers."""

import asyncio
import pickle
import subprocess
import sys

import pytest
from aiohttp import web
from models.endpoint_server import CANARY, Server, ask, error, hurry, ok, one_call, run, serving

from pentagym.core.errors import InputError, LimitReached, ModelFailure
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.rollout import Usage
from pentagym.core.status import Status
from pentagym.models.endpoint.model import Endpoint
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    hurry(monkeypatch)


def test_a_tool_call_goes_there_and_back():
    call = {"id": "c1", "function": {"name": "add", "arguments": '{"a": 1'}}
    choice = {"message": {"content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"}
    body = {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    request = Request([Message("user", "hi")], [ToolSpec("add", "Add.", {})], Sampling(9, 0.0))
    server, result = one_call(lambda _: web.json_response(body), request)
    reply = Message("assistant", "", (ToolCall("c1", "add", '{"a": 1'),))
    assert result == Completion(reply, "end", Usage(7, 3), model="small")
    (sent,) = server.calls
    assert sent.request.path == "/v1/chat/completions"
    assert sent.request.content_type == "application/json"
    assert sent.body["tools"][0]["function"]["name"] == "add"
    assert (sent.body["model"], sent.body["max_tokens"], sent.body["temperature"]) == (
        "small",
        9,
        0,
    )


@pytest.mark.parametrize(
    ("finish", "stop"),
    [("length", "token_limit"), ("model_length", "context_limit"), (None, "end")],
)
def test_finish_reasons(finish, stop):
    _, result = one_call(lambda _: ok("so far", finish))
    assert result == Completion(Message("assistant", "so far"), stop, None, model="small")


def test_a_content_filter_is_a_failure_and_is_not_retried():
    server, result = one_call(lambda _: ok("", "content_filter"))
    assert isinstance(result, ModelFailure) and "content filter" in str(result)
    assert server.attempts() == 1


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "This model's maximum context length is 4097 tokens. However, your messages ..."),
        (400, "Your input exceeds the context window of this model."),
        (400, "The decoder prompt (length 5951) is longer than the maximum model length of 4096."),
        (400, "The input (61709 tokens) is longer than the model's context length (40960 tokens)."),
        (400, "Input length (160062 tokens) exceeds the maximum allowed length (59862 tokens)."),
        (400, "the request exceeds the available context size, try increasing it"),
        (400, "prompt is too long: 213462 tokens > 200000 maximum"),
        (400, "litellm.ContextWindowExceededError: too much"),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 2048"),
        (422, "Input validation error: `inputs` must have less than 4096 tokens. Given: 4545"),
        (200, "This endpoint's maximum context length is 8192 tokens."),
    ],
)
def test_context_overflow_is_a_limit(status, message):
    server, result = one_call(lambda _: error(status, message), ask(max_tokens=50))
    assert isinstance(result, LimitReached) and result.status is Status.OUT_OF_CONTEXT
    assert [call.body["max_tokens"] for call in server.calls] == [50, 1]


@pytest.mark.parametrize("max_tokens", [50, None])
@pytest.mark.parametrize(
    "message",
    [
        "Your input exceeds the context window of this model.",
        "This model's maximum context length is 40 tokens. However, you requested 50 output tokens "
        "and your prompt contains 30 characters (more than 0 characters, which is the upper bound "
        "for 0 input tokens).",
        "`inputs` tokens + `max_new_tokens` must be <= 100. Given: 60 `inputs` tokens",  # too few
    ],
)
def test_a_limit_that_is_too_high_is_not_scored_as_an_overflow(message, max_tokens):
    def reply(call):
        return error(400, message) if call.body.get("max_tokens", 99) > 20 else ok("o", "length")

    _, result = one_call(reply, ask(max_tokens=max_tokens))
    assert isinstance(result, ModelFailure) and "lower --max-tokens" in str(result)


@pytest.mark.parametrize(
    ("text", "finish"), [("", "tool_calls"), ("Let me look.", "tool_calls"), ("", None), (None, "")]
)
def test_a_broken_reply_is_asked_for_again(text, finish):
    server, result = one_call(lambda call: ok(text, finish) if call.attempt == 1 else ok())
    assert (result.reply.content, server.attempts()) == ("fine", 2)


def test_an_empty_reply_that_the_model_chose_is_kept():
    server, result = one_call(lambda _: ok(""))
    assert (result.reply.content, server.attempts()) == ("", 1)


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 100 tokens. However, you requested 130 tokens "
        "(80 in the messages, 50 in the completion).",
        "'max_tokens' or 'max_completion_tokens' is too large: 50. This model's maximum context "
        "length is 100 tokens and your request has 80 input tokens (50 > 100 - 80).",
        "Requested token count exceeds the model's maximum context length of 100 tokens. You "
        "requested a total of 130 tokens: 80 tokens from the input messages and 50 tokens for",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 100. Given: 80 "
        "`inputs` tokens and 50 `max_new_tokens`",
        "This endpoint's maximum context length is 100 tokens. However, you requested about 130 "
        "tokens (70 of text input, 10 of tool input, 50 in the output). Please reduce the length",
    ],
)
def test_a_prompt_that_fits_gets_the_room_that_is_left(message):
    def reply(call):
        return error(400, message) if call.body["max_tokens"] > 20 else ok("cut", "length")

    server, result = one_call(reply, ask(max_tokens=50))
    assert [call.body["max_tokens"] for call in server.calls] == [50, 20]
    assert result.stop == "context_limit"
    server, result = one_call(lambda _: error(400, message), ask(max_tokens=50))
    assert isinstance(result, LimitReached) and server.attempts() == 3


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "temperature must be at most 2"),
        (400, "max_tokens above 4 is not supported"),
        (400, "max_completion_tokens is too large: 50.This model supports at most 4 tokens."),
        (413, "Request Entity Too Large"),
        (429, "Request too large for gpt-4o on tokens per min (TPM)"),
    ],
)
def test_another_refusal_fails_the_call_at_once(status, message):
    server, result = one_call(lambda _: error(status, message), ask(max_tokens=50))
    assert isinstance(result, ModelFailure) and f"HTTP {status}: {message}" in str(result)
    assert len(server.calls) == 1


def test_max_completion_tokens_is_used_once_the_server_asks_for_it():
    def reply(call):
        if "max_tokens" in call.body:
            return error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        return (
            error(500) if call.prompt == "poison" else ok(str(call.body["max_completion_tokens"]))
        )

    async def main():
        async with serving(reply) as (server, endpoint):
            first = await asyncio.gather(*(endpoint.complete(ask(max_tokens=n)) for n in (5, 6)))
            assert [result.reply.content for result in first] == ["5", "6"]
            server.calls.clear()
            with pytest.raises(ModelFailure):
                await endpoint.complete(ask("poison", max_tokens=7))
            assert server.attempts(CANARY)
            assert not any("max_tokens" in call.body for call in server.calls)

    run(main())


def test_reasoning_is_sent_back_unless_the_server_refuses_it():
    request = Request([Message("user", "hi"), Message("assistant", "a", reasoning="hmm")])
    server, result = one_call(lambda _: error(400, "'reasoning_content' is unsupported"), request)
    sent = [call.body["messages"][1].get("reasoning_content") for call in server.calls]
    assert sent == ["hmm", None]
    assert isinstance(result, ModelFailure)


def test_it_works_after_close_in_another_loop_and_after_pickling():
    async def call(port, endpoint):
        server = Server(lambda _: ok())
        await server.start(port)
        endpoint = endpoint or Endpoint("small", server.url)
        for _ in range(2):
            assert (await endpoint.complete(ask())).reply.content == "fine"
            copy = pickle.loads(pickle.dumps(endpoint))
            await endpoint.close()
        await server.stop()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return server.port, endpoint, copy

    port, endpoint, copy = asyncio.run(call(0, None))
    assert isinstance(endpoint, ChatModel)
    asyncio.run(call(port, endpoint))
    asyncio.run(call(port, copy))


@pytest.mark.parametrize("suffix", ["/", "/chat/completions", "?api-version=1"])
def test_base_urls_as_people_paste_them(suffix):
    server, _ = one_call(lambda _: ok(), url=lambda url: url + suffix)
    query = suffix if suffix.startswith("?") else ""
    assert server.calls[0].request.path_qs == f"/v1/chat/completions{query}"


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:8000/v1",
        "ftp://localhost",
        "http://",
        "http://[::1",
        "http://localhost:99999",
        "http://local host",
        "http://local..host",
        "http://local\nhost",
        "http://me:hunter2/x@localhost",
        "http://me:12/hunter2@localhost",
    ],
)
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match="base URL is malformed") as caught:
        Endpoint("small", url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": "a\nb"},
        {"api_key": "clé"},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": None},
        {"timeout": "60"},
        {"model": ""},
        {"model": None},
        {"base_url": None},
        {"api_key": 12345678},
    ],
)
def test_other_malformed_settings_are_refused(options):
    with pytest.raises(InputError):
        Endpoint(**{"model": "small", "base_url": "http://localhost"} | options)


def test_making_an_endpoint_does_not_import_aiohttp():
    code = (
        "import sys; from pentagym.models.endpoint.model import Endpoint; "
        "Endpoint('m', 'http://localhost'); sys.exit('aiohttp' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
