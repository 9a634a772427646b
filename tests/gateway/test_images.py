"""The official clients send images through the gateway, to an endpoint of each API."""

from contextlib import closing
from itertools import product

import pytest
from gateway_clients import AGENTS, ANSWER, ASKING, Anthropic, Chat, Model, Responses, serving
from made_media import PDF, SOUND, media_of, picture
from models.endpoint_server import run

import pentagym as pg
from pentagym.gateway.recorder import Recording
from pentagym.gateway.standalone import Served
from pentagym.models.controls import Unsupported
from pentagym.models.protocols import Completion, Request

PHOTO, SHOT = picture(0, "JPEG"), picture(1)


def parts(agent, text, image):
    """As each API's own reference spells them."""
    source = {"type": "base64", "media_type": image.media_type, "data": image.base64()}
    return {
        Chat: [
            {"type": "text", "text": text},
            {"type": "image_url", "image_url": {"url": image.to_url()}},
        ],
        Responses: [
            {"type": "input_text", "text": text},
            {"type": "input_image", "image_url": image.to_url(), "detail": "auto"},
        ],
        Anthropic: [{"type": "text", "text": text}, {"type": "image", "source": source}],
    }[agent]


class Provider(Model):
    async def complete(self, request):
        self.requests.append(request)
        return Completion(ASKING if len(request.messages) < 3 else ANSWER)


def test_images_reach_an_endpoint_of_any_api_and_are_recorded(tmp_path):
    async def talk(agent, api, out):
        provider, stream = Provider(), api != "responses"
        with closing(Recording(out, {"model": "big"})) as recording:
            async with serving(provider) as (upstream, key):
                endpoint = pg.Endpoint("big", f"{upstream.url}/v1", api=api, api_key=key)
                async with (
                    serving(Served(endpoint, recording)) as (gateway, key),
                    agent(gateway.url, key, stream) as client,
                ):
                    client.history = [{"role": "user", "content": parts(agent, "Where?", PHOTO)}]
                    await client.ask()
                    client.answer([("call_a", parts(agent, "Here:", SHOT)), ("call_b", "None.")])
                    assert (await client.ask()).text == ANSWER.content
        return provider.requests[-1].messages

    for name, api in product(AGENTS, AGENTS):
        seen = run(talk(AGENTS[name], api, out := tmp_path / name / api))
        assert (seen[1].parts, media_of(seen)) == (("Where?", PHOTO), [PHOTO, SHOT])
        moved = api == "chat" != name
        assert next(m.role for m in seen if SHOT in m.images) == ("user" if moved else "tool")
        [rollout] = pg.read_rollouts(out)
        assert [turn.parent for turn in rollout.turns] == [None, 0]
        assert rollout.turns[1].inputs[0].parts == ("Here:", SHOT)
        assert [item.data for item in media_of(rollout.messages)] == [PHOTO.data, SHOT.data]


def test_a_model_without_vision_refuses_and_the_count_includes_images():
    model, large = Model(ANSWER), pg.Image(picture().pil().resize((750, 400)))

    async def main():
        async with serving(model) as (gateway, key), Anthropic(gateway.url, key) as agent:
            asked = [{"role": "user", "content": parts(Anthropic, "Where?", large)}]
            with pytest.raises(agent.errors.BadRequestError, match="cannot take an image"):
                await agent.ask(messages=asked)
            return await agent.client.messages.count_tokens(model="m", messages=asked)

    assert 400 < run(main()).input_tokens < 410
    assert not model.requests


def test_pdfs_and_audio_pass_only_to_an_api_that_takes_them():
    async def send(api, item):
        async with serving(provider := Provider()) as (upstream, key):
            endpoint = pg.Endpoint("big", f"{upstream.url}/v1", api=api, api_key=key)
            try:
                await endpoint.complete(Request([pg.Message.of("user", "What?", item)]))
            finally:
                await endpoint.close()
        return media_of(provider.requests[0].messages)

    for api, item in [*product(AGENTS, [PDF]), ("chat", SOUND)]:
        assert run(send(api, item)) == [item]
    with pytest.raises(Unsupported, match="Anthropic's API cannot take audio"):
        run(send("anthropic", SOUND))


def test_sessions_with_equal_text_are_told_apart_even_after_a_restart(tmp_path):
    openings = [pg.Message.of("user", "What is it?", picture(n)) for n in range(2)]
    later = [[], [ANSWER, pg.Message("user", "Sure?")]]
    for rest in later:
        with closing(Recording(tmp_path, {"model": "big"})) as recording:
            for opening in openings[::-1] if rest else openings:
                recording.add(Request([opening, *rest]), Completion(ANSWER), 0.1)
    rollouts = list(pg.read_rollouts(tmp_path))
    assert [(r.messages[0], len(r.turns)) for r in rollouts] == [(each, 2) for each in openings]
    assert rollouts[0].task.id != rollouts[1].task.id
