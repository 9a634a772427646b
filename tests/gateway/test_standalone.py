"""`pentagym gateway` serves a local model as `eval` measured it."""

import json
import shutil
from dataclasses import replace

import pytest
from gateway_clients import AGENTS, ANSWER, ASKING, QUESTION, SYSTEM, WEATHER, Model, serving
from models.endpoint_server import run
from tiny_models import folder_of

import pentagym as pg
from pentagym.core.dialects.chat import write_message, write_tool
from pentagym.gateway.standalone import Served
from pentagym.models.local.model import LocalModel
from pentagym.models.protocols import Request, Sampling

HI = (pg.Message("user", "Hi"),)
CONTEXT = 1500


@pytest.fixture
def model(tmp_path):
    config = shutil.copytree(folder_of("llama"), tmp_path / "tiny") / "config.json"
    longer = json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}
    config.write_text(json.dumps(longer))
    return LocalModel(config.parent)


def test_replies_are_greedy_unless_a_temperature_is_asked_for(model):
    async def distinct(temperature):
        request = Request(HI, (), Sampling(8, temperature))
        return len({(await Served(model).complete(request)).reply for _ in range(3)})

    assert (run(distinct(None)), run(distinct(1))) == (1, 3)


def test_only_the_context_cuts_a_reply(model):
    model.renderer.stop_ids = frozenset()
    request = Request((pg.Message("user", "x" * 900),))
    result = run(Served(model).complete(request))
    assert result.stop == "context_limit"
    assert result.usage.completion_tokens == CONTEXT - result.usage.prompt_tokens > 512


def test_another_model_keeps_its_own_defaults():
    run(Served(model := Model(ANSWER)).complete(Request(HI)))
    assert model.requests[0].sampling == Sampling()


@pytest.mark.parametrize("agent", AGENTS.values())
def test_the_served_prompt_is_the_one_that_was_measured_on_the_logs(agent, model, tmp_path):
    results = [
        pg.Message("tool", f"Mild in {json.loads(call.arguments)['city']}", (), call.id)
        for call in ASKING.tool_calls
    ]
    start = [pg.Message("system", SYSTEM), pg.Message("user", QUESTION)]
    # The log spells the arguments in another way than the clients do.
    calls = [replace(c, arguments=json.dumps(json.loads(c.arguments))) for c in ASKING.tool_calls]
    logged = replace(ASKING, tool_calls=tuple(calls))
    row = {"messages": [*map(write_message, [*start, logged, *results, logged])]}
    (tmp_path / "log.jsonl").write_text(json.dumps(row | {"tools": [write_tool(WEATHER)]}))
    pg.import_traces(tmp_path / "log.jsonl", out=tmp_path / "logs")
    prompts, real = [], model.sampler.sample

    async def sample(prompt, sampling, stop_ids):
        prompts.append(prompt)
        return await real(prompt, Sampling(1), stop_ids)

    async def converse():
        scripted_first = Model(ASKING, Served(model).complete)
        async with serving(scripted_first) as (gateway, key), agent(gateway.url, key) as client:
            await client.solve()

    model.sampler.sample = sample
    pg.evaluate(f"traces:{tmp_path / 'logs'}", model, split="train", out=tmp_path / "eval")
    measured = max(prompts, key=len)
    prompts.clear()
    run(converse())
    assert prompts == [measured]
