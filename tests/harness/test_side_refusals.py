"""A side model's refusal is an outage. The policy's own is a reply."""

import pytest
from aiohttp import web
from models.endpoint_server import ask, one_call, run, serving

import pentagym as pg
from pentagym.bridges.nemo_gym.models import Judge
from pentagym.core.errors import Failure, RewardFailure
from pentagym.core.settings import Limits
from pentagym.models.endpoint.model import Endpoint
from pentagym.models.protocols import Sampling
from pentagym.models.thinking import complete_with_reasoning
from pentagym.reward.judges.model import YES_OR_NO, JudgeModel, Section
from pentagym.rollout.runner import Runner

NO = "I cannot help with that."
PART = {"type": "refusal", "refusal": NO}


def chat(finish="stop", **message):
    return {"choices": [{"message": {"role": "assistant"} | message, "finish_reason": finish}]}


def answering(body):
    return lambda call: web.json_response(body)


@pytest.mark.parametrize("role", ["user", "asked"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (chat(content=None, refusal=NO), NO),
        (chat(content="[END]", refusal=NO), "refused"),
        (chat("refusal", content=NO), NO),
        (chat("content_filter", content="It is"), "content filter"),
        (chat("content_filter: PROHIBITED_CONTENT", content="It is"), "content filter"),
    ],
)
def test_a_refusal_is_never_a_line_or_a_zero(role, body, cause):
    async def main():
        async with serving(answering(body)) as (_, model):

            async def asks(episode):
                await episode.chat(episode.task.messages)
                await episode.ask(model, [pg.Message("user", "What does the tool return?")])

            harness = asks if role == "asked" else pg.ToolLoop(user=pg.SimulatedUser(model))
            task = pg.Task("Where is it?", data={"scenario": "Your number is 7."})
            policy = pg.ScriptedModel(lambda messages: "Which one?")
            runner = Runner(harness, lambda rollout: 0, policy, Sampling(), Limits())
            return await runner.run([pg.Rollout(task)])

    [rollout] = run(main())
    assert (rollout.reward, rollout.crashed, len(rollout.turns)) == (None, False, 1)
    assert cause in rollout.error


def test_a_judge_that_refuses_gives_no_verdict():
    async def main():
        async with serving(answering(chat(refusal=NO))) as (_, model):
            await JudgeModel(model, 99, 0).ask([Section("a", "b")], "Right?", 1, YES_OR_NO)

    with pytest.raises(RewardFailure, match="refused to answer"):
        run(main())


def test_a_nemo_gym_servers_judge_that_refuses_gives_no_verdict():
    async def main():
        async with serving(answering(chat(refusal=NO))) as (_, model):
            await Judge(model, {}).complete(ask())

    with pytest.raises(Failure, match="refused to answer"):
        run(main())


def test_a_refusal_in_the_responses_api_is_known_too():
    model = Endpoint("small", "http://127.0.0.1:1/v1", api="responses")
    output = [{"type": "message", "role": "assistant", "content": [PART]}]

    async def post(*_):
        return model._read({"status": "completed", "output": output})

    model._post = post
    with pytest.raises(Failure, match=NO):
        run(complete_with_reasoning(model, ask()))


def test_the_policys_own_refusal_is_its_reply():
    _, completion = one_call(answering(chat(refusal=NO)))
    assert (completion.reply.content, completion.stop) == (NO, "end")
