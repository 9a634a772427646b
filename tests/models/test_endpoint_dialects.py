"""What differs when an endpoint speaks Responses or Anthropic Messages."""

import asyncio
import pickle

import pytest
from aiohttp import web
from gateway_clients import Model, serving
from models.endpoint_server import ask, error, one_call, run

import pentagym as pg
from pentagym.core.errors import LimitReached, ModelFailure
from pentagym.core.messages import Message
from pentagym.core.status import Status
from pentagym.models.endpoint.address import Address
from pentagym.models.open import open_model


def said(text="fine", reason="end_turn"):
    return web.json_response({"content": [{"type": "text", "text": text}], "stop_reason": reason})


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/messages"])
def test_anthropic_gets_its_own_path_and_headers(ending):
    options = {"api": "anthropic", "api_key": "k", "url": lambda url: url[:-3] + ending}
    server, result = one_call(lambda call: said(), **options)
    request = server.calls[0].request
    assert (result.reply.content, request.path) == ("fine", "/v1/messages")
    assert (request.headers["x-api-key"], request.headers["anthropic-version"]) == (
        "k",
        "2023-06-01",
    )
    assert "Authorization" not in request.headers and server.calls[0].body["max_tokens"] == 8192


def test_each_vendors_key_stays_with_its_own_origin(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a")
    monkeypatch.setenv("OPENAI_API_KEY", "o")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://localhost:1")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:2/v1")
    assert Address("http://localhost:1", None, "/messages").headers["x-api-key"] == "a"
    assert not Address("http://localhost:2", None, "/messages").has_credentials
    assert not Address("http://localhost:1", None, "/responses").has_credentials


def test_anthropic_is_asked_again_with_the_room_that_is_left():
    words = "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000"

    def reply(call):
        return error(400, words) if call.body["max_tokens"] > 1000 else said(reason="max_tokens")

    server, result = one_call(reply, api="anthropic")
    assert [call.body["max_tokens"] for call in server.calls] == [8192, 1000]
    assert result.stop == "context_limit"


@pytest.mark.parametrize("reason", ["refusal", "pause_turn"])
def test_a_withheld_or_unfinished_reply_is_a_failure(reason):
    _, result = one_call(lambda call: said(reason=reason), api="anthropic")
    assert isinstance(result, ModelFailure)


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_an_overflow_is_known_in_each_dialect(api):
    async def main():
        async with serving(Model(LimitReached(Status.OUT_OF_CONTEXT))) as (gateway, key):
            endpoint = pickle.loads(pickle.dumps(open_model("m", gateway.url, key, 10, api)))
            try:
                await endpoint.complete(ask())
            finally:
                await endpoint.close()

    with pytest.raises(LimitReached):
        run(main())


def test_evaluate_takes_an_api(tmp_path):
    env = pg.Environment(
        tasks=[{"prompt": "Hi"}], harness=pg.ToolLoop([]), reward=lambda r: float(r.reply == "Yes")
    )
    model = Model(Message("assistant", "Yes"))

    async def main():
        async with serving(model) as (gateway, key):
            options = {"base_url": gateway.url, "api": "anthropic", "api_key": key, "out": tmp_path}
            return await asyncio.to_thread(pg.evaluate, env, "m", **options)

    assert run(main()).mean_reward == 1
    assert model.requests[0].sampling.max_tokens == 8192  # which only that API sends unasked


def test_a_wrong_api_is_refused():
    with pytest.raises(pg.InputError, match="chat, responses, anthropic"):
        pg.Endpoint("m", "http://localhost/v1", api="claude")
    with pytest.raises(pg.InputError, match=r"Did you mean anthropic\?"):
        pg.Endpoint("m", "http://localhost/v1", api="antropic")
    with pytest.raises(pg.InputError, match=r"Did you mean tokens\?"):
        open_model("m", "http://localhost/v1", None, 10, "token")
    with pytest.raises(pg.InputError, match="--base-url"):
        open_model("m", None, None, 10, "anthropic")
