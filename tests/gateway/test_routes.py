"""The official clients against the gateway."""

import asyncio
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from gateway_clients import (
    AGENTS,
    ANSWER,
    ASKING,
    CALLS,
    QUESTION,
    SYSTEM,
    WEATHER,
    Anthropic,
    Chat,
    Model,
    Responses,
    Said,
    serving,
)
from models.endpoint_server import hurry, run

from pentagym.core.errors import InputError, LimitReached, ModelFailure
from pentagym.core.messages import Message
from pentagym.core.rollout import Usage
from pentagym.core.status import Status
from pentagym.models.endpoint.model import Endpoint
from pentagym.models.protocols import Completion

every_client = pytest.mark.parametrize("agent", AGENTS.values())
every_api = pytest.mark.parametrize("api", AGENTS)
plain_and_streamed = pytest.mark.parametrize("stream", [False, True])
HISTORY = (
    Message("system", SYSTEM),
    Message("user", QUESTION),
    ASKING,
    Message("tool", "Mild in Zürich", tool_call_id="call_a"),
    Message("tool", "Mild in 東京", tool_call_id="call_b"),
)


def talk(agent, model, action, stream=False, **options):
    async def main():
        async with (
            serving(model, **options) as (gateway, key),
            agent(gateway.url, key, stream) as client,
        ):
            return await action(client)

    return run(main())


def expected(agent):
    calls = [("call_a", "weather", {"city": "Zürich"}), ("call_b", "weather", {"city": "東京"})]
    return (
        Said(ASKING.content, calls, agent.stops["calls"], (11, 7)),
        Said(ANSWER.content, [], agent.stops["end"], (11, 7)),
    )


@every_client
@plain_and_streamed
def test_parallel_calls_and_reasoning_come_back_as_they_went(agent, stream):
    thinking = replace(ASKING, reasoning="Two cities.")
    model = Model(thinking, ANSWER)
    assert talk(agent, model, agent.solve, stream) == expected(agent)
    assert model.requests[1].messages == (*HISTORY[:2], thinking, *HISTORY[3:])
    assert model.requests[1].tools == (WEATHER,)


@every_client
@every_api
@plain_and_streamed
def test_any_client_reaches_an_endpoint_of_any_dialect(agent, api, stream):
    model = Model(ASKING, Completion(ANSWER, usage=Usage(11, 7, 6, 3)))

    async def main():
        async with serving(model) as (back, back_key):
            endpoint = Endpoint("policy", back.url + "/v1", api=api, api_key=back_key)
            async with serving(endpoint) as (front, key), agent(front.url, key, stream) as client:
                return await client.solve(), client.cache

    assert run(main()) == (expected(agent), (6, 3))
    assert (model.requests[1].messages, model.requests[1].tools) == (HISTORY, (WEATHER,))


@every_client
@plain_and_streamed
def test_a_cut_reply_says_so(agent, stream):
    said = talk(agent, Model(Completion(ANSWER, "token_limit")), agent.ask, stream)
    assert (said.text, said.stop) == (ANSWER.content, agent.stops["cut"])
    assert min(said.usage) > 0  # estimated, as this model counts nothing


@every_client
def test_a_slow_stream_is_kept_alive_to_its_reply_or_its_error(agent):
    def slowly(reply):
        return Model(lambda request: asyncio.sleep(0.05, reply))

    assert talk(agent, slowly(ASKING), agent.ask, True, keep_alive=0.01) == expected(agent)[0]
    with pytest.raises(agent.errors.APIError, match="It broke"):
        talk(agent, slowly(ModelFailure("It broke.")), agent.ask, True, keep_alive=0.01)


@every_client
@plain_and_streamed
@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (ModelFailure("It broke."), 502, "It broke"),
        (LimitReached(Status.OUT_OF_CONTEXT), 400, "prompt is too long"),
        (LimitReached(Status.OUT_OF_TURNS), 400, "out_of_turns"),
    ],
)
def test_errors_have_the_shape_of_each_api(agent, stream, error, status, words):
    with pytest.raises(agent.errors.APIStatusError) as caught:
        talk(agent, Model(error), agent.ask, stream)
    body = caught.value.response.json()
    assert caught.value.status_code == status and words in body["error"]["message"]
    if agent is Anthropic:
        kind = "api_error" if status == 502 else "invalid_request_error"
        assert (body["type"], body["error"]["type"]) == ("error", kind)
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}


@every_client
def test_a_wrong_or_revoked_key_gets_nothing(agent):
    model = Model(ANSWER)

    async def main():
        async with serving(model) as (gateway, key):
            gateway.register(model)
            gateway.revoke(key)
            for tried in (key, "wrong"):
                async with agent(gateway.url, tried) as client:
                    for call in (client.ask, client.client.models.list):
                        with pytest.raises(agent.errors.AuthenticationError):
                            await call()

    run(main())
    assert not model.requests


def test_requests_that_no_client_would_send(monkeypatch):
    monkeypatch.setattr("pentagym.gateway.routes.MAX_BODY_BYTES", 1 << 20)

    async def main():
        async with serving(Model(ANSWER)) as (gateway, key), aiohttp.ClientSession() as http:

            async def post(path, data, key=key):
                url, headers = gateway.url + path, {"x-api-key": key}
                async with http.post(url, data=data, headers=headers) as response:
                    return response.status, (await response.json())["error"]["message"]

            assert gateway.url.startswith("http://127.0.0.1:")
            assert (await post("/v1/messages", b"{}", key=""))[0] == 401
            assert (await post("/v1/embeddings", b"{}"))[0] == 404
            for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
                for data in (b"", b"\xff{", b"[]", b"{}", b"[" * 100_000):
                    assert (await post(path, data))[0] == 400
                too_large = 413, "The request body is over the limit of 1 MiB."
                assert await post(path, bytearray(1_100_000)) == too_large

    run(main())


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


IMAGE = {"type": "image", "source": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}


@pytest.mark.parametrize(
    ("agent", "fields", "name"),
    [
        (Chat, {"messages": saying({"type": "image_url", "image_url": {}})}, "data URL"),
        (Chat, {"n": 2}, "'n'"),
        (Chat, {"tool_choice": "required"}, "tool_choice"),
        (Chat, {"response_format": {"type": "json_object"}}, "response format"),
        (Responses, {"input": saying({"type": "input_file", "file_id": "f"})}, "file_id"),
        (Responses, {"input": [{"type": "item_reference", "id": "i"}]}, "item_reference"),
        (Responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (Responses, {"tools": [{"type": "web_search"}]}, "web_search"),
        (Anthropic, {"messages": saying(IMAGE)}, "image"),
        (Anthropic, {"messages": saying(RESULT)}, "image"),
        (Anthropic, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (Anthropic, {"extra_body": {"novelty": 1}}, "novelty"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(agent, fields, name):
    model = Model(ANSWER)
    with pytest.raises(agent.errors.BadRequestError, match=name):
        talk(agent, model, lambda client: client.ask(**fields))
    assert not model.requests


@every_client
def test_the_model_list(agent):
    async def names(client):
        listed = [model.id async for model in client.client.models.list()]
        return listed, (await client.client.models.retrieve("org/policy")).id

    assert talk(agent, Model(ANSWER), names) == (["org/policy"], "org/policy")


def test_counting_tokens_calls_no_model():
    model = Model(ANSWER)
    model.count_tokens = lambda request: asyncio.sleep(0, len(request.messages[0].content))

    def messages(agent):
        return agent.client.messages.count_tokens(model="any", messages=agent.history)

    def items(agent):
        return agent.client.responses.input_tokens.count(input=QUESTION)

    assert talk(Anthropic, model, messages).input_tokens == len(QUESTION)
    assert talk(Responses, model, items).input_tokens == len(QUESTION)
    assert not model.requests


def test_one_call_at_a_time_if_the_agent_asks():
    said = talk(Chat, Model(ASKING), lambda client: client.ask(parallel_tool_calls=False))
    assert [call[0] for call in said.calls] == [CALLS[0].id]


@every_api
def test_stop_sequences_hold_behind_any_endpoint(api):
    async def main():
        async with serving(Model(ANSWER)) as (back, back_key):
            endpoint = Endpoint("policy", back.url + "/v1", api=api, api_key=back_key)
            async with serving(endpoint) as (front, key), Anthropic(front.url, key) as client:
                return await client.ask(stop_sequences=["\n"])

    said = run(main())
    # Chat Completions does not say whether a stop sequence was met.
    assert (said.text, said.stop) == ("東京,", "end_turn" if api == "chat" else "stop_sequence")


@every_api
@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_the_upstream_key_never_reaches_the_agent(api, status, monkeypatch):
    hurry(monkeypatch)
    secret, seen = "sk-upstream-4f9a1c77e2", []

    async def echo(request):
        seen.append(text := str(dict(request.headers)))
        message = {"role": "assistant", "content": text}
        reply = {"choices": [{"message": message}], "output": [message], "content": text}
        body = reply if status == 200 else {"error": {"message": text}}
        return web.json_response(body, status=status)

    async def main():
        runner = web.ServerRunner(web.Server(echo))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        endpoint = Endpoint("policy", url, api=api, api_key=secret)
        async with serving(endpoint) as (gateway, key), aiohttp.ClientSession() as http:
            options = {"json": {"messages": saying()}, "headers": {"x-api-key": key}}
            async with http.post(f"{gateway.url}/v1/chat/completions", **options) as response:
                told = await response.text()
        await runner.cleanup()
        return key, told

    key, told = run(main())
    assert "[redacted]" in told and secret not in told
    assert secret in seen[0] and key not in seen[0]


def test_streams_do_not_wait_for_each_other():
    everyone = asyncio.Barrier(200)

    async def reply(request):
        await everyone.wait()
        return Message("assistant", f"re {request.messages[0].content}.")

    async def one(http, url, number):
        body = {"input": str(number), "stream": True}
        async with http.post(f"{url}/v1/responses", json=body) as response:
            return f"re {number}." in await response.text()

    async def main():
        async with serving(Model(reply)) as (gateway, key):
            options = {"connector": aiohttp.TCPConnector(limit=0), "headers": {"x-api-key": key}}
            async with aiohttp.ClientSession(**options) as http:
                return await asyncio.gather(*(one(http, gateway.url, n) for n in range(200)))

    assert all(run(main()))


def test_revoking_a_key_ends_its_call():
    async def main():
        async def reply(request):
            gateway.revoke(key)
            await asyncio.Event().wait()

        async with serving(Model(reply)) as (gateway, key), Chat(gateway.url, key) as client:
            await client.ask()

    with pytest.raises(Chat.errors.AuthenticationError):
        run(main())


def test_a_port_in_use_is_named():
    async def main():
        async with serving(Model(ANSWER)) as (gateway, _):
            await gateway.start(port=int(gateway.url.rpartition(":")[2]))

    with pytest.raises(InputError, match="already in use"):
        run(main())
