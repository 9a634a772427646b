"""The policy and the router, around a stand-in for the small model."""

import asyncio
import json
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
from gateway_clients import (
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
    serving,
)

import pentagym as pg
from pentagym.core.dialects.base import Controls
from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Tokens, Usage
from pentagym.distill.handover import policy as policies
from pentagym.distill.handover import router as routers
from pentagym.distill.handover.policy import Kind, Policy
from pentagym.distill.handover.prompts import TrainedPrompts
from pentagym.models.protocols import Completion, Request, Sampling
from pentagym.models.token_model import TokenModel
from pentagym.replay.prose import ProseRule

PROMPT = Message("system", SYSTEM), Message("user", QUESTION)
REQUEST = Request(PROMPT, (WEATHER,))
PICTURE = pg.Image.from_url("https://image.invalid/a.png")
CALLING = Message("assistant", "", CALLS)
OTHER = Message("assistant", "", CALLS[:1])


def sampled(reply=CALLING, logprob=-0.001, stop="end"):
    return Completion(reply, stop, Usage(5, 2), Tokens([1], [2], [logprob]), "small")


@pytest.fixture
def route(tmp_path, monkeypatch):
    def make(small, fallback=None, always_defer=(), **options):
        prompts = TrainedPrompts.starting_with(PROMPT, [WEATHER])
        prompts.add(PROMPT, [WEATHER], 0)
        policy = Policy({"model": "small"}, 40, ProseRule(), {"agent": prompts}, set(), 0.05)
        policy.least_similarity, policy.thresholds = {"agent": 0.5}, {Kind("agent", False): 3.0}
        policy.always_defer = list(always_defer)
        policy.save(tmp_path)
        monkeypatch.setattr(routers, "open_model", lambda *_, **__: small)
        return pg.Router(tmp_path, fallback or Model(OTHER), **options)

    return make


def ask(router, *requests):
    async def run():
        answers = [await router.complete(request) for request in requests]
        await router.close()
        return answers

    return asyncio.run(run())


def test_a_sure_reply_is_kept_and_was_sampled_as_in_calibration(route):
    small, fallback = Model(sampled()), Model(OTHER)
    asked = replace(REQUEST, sampling=Sampling(4000, 1.0), known_ids=[7], known_messages=1)
    [answer] = ask(route(small, fallback), asked)
    assert (answer.reply, answer.model, answer.small) == (CALLING, "small", True)
    assert small.requests == [replace(REQUEST, sampling=Sampling(40, 0.0))]
    assert answer.tokens is None and not fallback.requests


def calling(name, arguments):
    return sampled(Message("assistant", "", (ToolCall("c", name, arguments),)))


@pytest.mark.parametrize(
    ("small", "reason"),
    [
        (sampled(logprob=-0.5), policies.UNSURE),
        (sampled(stop="token_limit"), policies.BROKEN),
        (sampled(Message("assistant", " ")), policies.BROKEN),
        (sampled(Message("assistant", '<tool_call>{"name"')), policies.BROKEN),
        (calling("weather", '{"city": '), policies.BROKEN),
        (calling("weather", '{"city": 7}'), policies.BROKEN),
        (calling("invented", "{}"), policies.BROKEN),
        (
            sampled(Message("assistant", "It is much warmer in the south.")),
            policies.UNVERIFIED_PROSE,
        ),
        (sampled(ASKING), policies.UNVERIFIED_PROSE),
        (MemoryError(), routers.FAILED),
    ],
)
def test_a_reply_is_deferred_for(route, small, reason):
    router = route(Model(small))
    [answer] = ask(router, REQUEST)
    assert (answer.reply, answer.model, answer.small) == (OTHER, "org/policy", False)
    assert f"1 deferred for {reason}" in router.summary()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"messages": (Message("system", "Be rude."), PROMPT[1])}, policies.NEW_INSTRUCTIONS),
        ({"messages": PROMPT[1:]}, policies.NEW_INSTRUCTIONS),
        ({"tools": (WEATHER, replace(WEATHER, name="tide"))}, policies.NEW_INSTRUCTIONS),
        ({"messages": (PROMPT[0], Message("user", "Cancel my card"))}, policies.UNFAMILIAR),
        ({"messages": (PROMPT[0], Message("user", QUESTION * 9))}, policies.UNFAMILIAR),
        ({"messages": (*PROMPT, Message("assistant", "{"))}, routers.UNREADABLE),
    ],
)
def test_the_small_model_is_not_asked_about(route, change, reason):
    router = route(small := Model(sampled()))
    [answer] = ask(router, replace(REQUEST, **change))
    assert not answer.small and not small.requests and reason in router.summary()


@pytest.mark.parametrize(
    ("controls", "reply", "kept"),
    [
        (Controls(tool_choice="required", tool_name="weather"), CALLING, True),
        (Controls(tool_choice="required", tool_name="tide"), CALLING, False),
        (Controls(tool_choice="required"), Message("assistant", "A"), False),
        (Controls(tool_choice="none"), CALLING, False),
        (Controls(tool_choice="none", stop=("B",)), Message("assistant", "A"), True),
        (Controls(stop=("B",)), Message("assistant", "AB"), False),
        (Controls(parallel_calls=False), CALLING, False),
        (Controls(parallel_calls=False), OTHER, True),
    ],
)
def test_a_reply_is_never_bent_to_controls_that_calibration_lacked(route, controls, reply, kept):
    async def answer(_):
        return Completion(OTHER)

    small, fallback = Model(sampled(reply)), Model()
    fallback.complete = answer
    [found] = ask(route(small, fallback), replace(REQUEST, controls=controls))
    assert (found.small, found.reply) == (kept, reply if kept else OTHER)
    assert small.requests == [replace(REQUEST, sampling=Sampling(40, 0.0))]


def test_an_image_is_deferred_if_the_logs_had_only_text(route):
    router = route(small := Model(sampled()), pg.ScriptedModel(["A cat."]))
    ask(router, replace(REQUEST, messages=(PROMPT[0], Message.of("user", QUESTION, PICTURE))))
    assert not small.requests and policies.UNFAMILIAR in router.summary()


def test_a_near_miss_of_a_dropped_system_prompt_is_deferred(route):
    small = TokenModel("small", SimpleNamespace(dropped_system=SYSTEM), Model(sampled()))
    small.complete, small.close = small.sampler.complete, small.sampler.close
    near = replace(REQUEST, messages=(Message("system", f"{SYSTEM}\n"), PROMPT[1]))
    assert [answer.small for answer in ask(route(small), REQUEST, near)] == [True, False]
    assert ask(route(Model(sampled())), near)[0].small


def test_a_reserved_tool_is_deferred(route):
    assert not ask(route(Model(sampled()), always_defer=["weather"]), REQUEST)[0].small


def test_a_small_model_that_hangs_is_given_up(route, monkeypatch):
    monkeypatch.setattr(routers, "_SMALL_TIMEOUT", 0.01)
    assert ask(route(Model(lambda _: asyncio.Event().wait())), REQUEST)[0].reply == OTHER


def test_a_template_may_be_filled_in_anew_but_not_reworded():
    def prompt(text):
        return [Message("system", text), Message("user", "Hi")], []

    prompts = TrainedPrompts.starting_with(*prompt("Help Ann on 2026-01-02. Never refund."))
    for name in ("Ann", "Bo"):
        prompts.add(*prompt(f"Help {name} on 2026-01-02. Never refund."), 0)
    assert prompts.describes(*prompt("Help Cy on 2031-11-30. Never refund."))
    assert not prompts.describes(*prompt("Help Cy on 2031-11-30. Always refund."))
    assert not prompts.describes(*prompt("Help Cy on 2031-11-30. Never refund. Speak French."))


def test_a_number_that_never_varied_is_part_of_the_instructions():
    old, new = ([Message("system", f"Refund up to {n}.")] for n in (50, 500))
    prompts = TrainedPrompts.starting_with(old, [])
    prompts.add(old, [], 0)
    assert prompts.describes(old, []) and not prompts.describes(new, [])


def test_an_address_is_deferred_if_the_logs_had_only_stand_ins(route):
    router = route(Model(calling("weather", '{"city": "person1@example.com"}')))
    router._policy.contacts_masked = True
    assert not ask(router, REQUEST)[0].small and policies.CONTACTS in router.summary()


def test_in_shadow_the_agent_does_not_wait_for_the_small_model(route):
    async def run():
        async def held(_):
            await release.wait()
            return sampled()

        release = asyncio.Event()
        router = route(Model(held), Model(CALLING, OTHER), shadow=True)
        answers = [await router.complete(REQUEST) for _ in range(2)]
        release.set()
        await router.close()
        return answers, router.summary()

    answers, summary = asyncio.run(run())
    assert [answer.reply for answer in answers] == [CALLING, OTHER]
    assert "would have taken 2 of 2 calls" in summary and "50.0% of 2" in summary


def test_an_audited_call_gets_the_fallbacks_answer_and_stands_for_the_others(route):
    router = route(Model(sampled()), Model(CALLING), audit=0.25)
    router._random = Random(0)
    answers = ask(router, *[REQUEST] * 200)
    audited = [answer for answer in answers if not answer.small]
    assert 30 < len(audited) < 70 and {answer.weight for answer in audited} == {4}
    assert f"100.0% of {len(audited)}" in router.summary()


@pytest.mark.parametrize(
    "outage",
    [
        pg.Failure("down"),
        Completion(Message("assistant"), unsupported="the stream ended in an error"),
        lambda _: asyncio.Event().wait(),
    ],
)
def test_an_outage_during_an_audit_leaves_the_small_models_answer(route, outage, monkeypatch):
    monkeypatch.setattr(routers, "_AUDIT_TIMEOUT", 0.01)
    [answer] = ask(route(Model(sampled()), Model(outage), audit=1), REQUEST)
    assert answer.small


def test_when_agreement_collapses_the_handover_stops_and_stays_stopped(route, tmp_path):
    ask(route(small := Model(sampled()), audit=1), *[REQUEST] * 30)
    assert len(small.requests) == 10
    assert not ask(route(Model(sampled())), REQUEST)[0].small
    (tmp_path / "narrowed.json").unlink()
    assert ask(route(Model(sampled())), REQUEST)[0].small


def test_when_only_unsure_calls_disagree_the_threshold_rises(route, tmp_path):
    replies = [sampled(CALLING, -0.02), *[sampled(OTHER, -0.0001)] * 3] * 30
    router = route(Model(*replies), audit=1)
    ask(router, *[REQUEST] * 120)
    [[name, prose, threshold]] = json.loads((tmp_path / "narrowed.json").read_text())
    assert (name, prose) == ("agent", False) and threshold == pytest.approx(9.21, abs=0.01)
    assert policies.UNSURE in router.summary()


def test_errors_within_the_margin_narrow_nothing(route, tmp_path):
    random = Random(1)
    answers = [OTHER if random.random() < 0.04 else CALLING for _ in range(400)]
    ask(route(Model(sampled()), Model(*answers), audit=1), *[REQUEST] * 400)
    assert not (tmp_path / "narrowed.json").exists()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [Chat, Responses, Anthropic])
@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_the_official_clients_go_from_the_small_model_to_the_fallback(route, kind, api, stream):
    async def run():
        async with serving(large := Model(ANSWER)) as (provider, provider_key):
            url = provider.url + "/v1"
            router = route(Model(sampled()), pg.Endpoint("big", url, api=api, api_key=provider_key))
            async with serving(router) as (gateway, key), kind(gateway.url, key, stream) as agent:
                return await agent.solve(), large.requests

    (first, second), [passed_on] = asyncio.run(run())
    assert [arguments["city"] for *_, arguments in first.calls] == ["Zürich", "東京"]
    assert second.text == ANSWER.content and passed_on.messages[-1].content == "Mild in 東京"


def test_a_folder_without_a_policy_and_other_weights_are_refused(tmp_path):
    with pytest.raises(pg.InputError, match="holds no hand-over"):
        pg.Router(tmp_path, Model(OTHER))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/adapter.safetensors").write_bytes(b"retrained")
    Policy({"model": "model", "model_weights": "0"}, 9, ProseRule(), {}, set(), 0.05).save(tmp_path)
    with pytest.raises(pg.InputError, match="not the model that the hand-over was calibrated for"):
        pg.Router(tmp_path / "model", Model(OTHER))
