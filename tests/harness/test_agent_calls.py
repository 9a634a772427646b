"""Agents in this process, with the official clients, through `episode.connect()`."""

import asyncio
import json
from contextlib import suppress

import anthropic
import openai
import pytest
from agent_scripts import ScriptedSampler, tool_call
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_runs import run_one

import pentagym as pg
from pentagym.core.errors import LimitReached, ModelFailure
from pentagym.core.status import Status
from pentagym.harness.agents.link import connect
from pentagym.harness.episode import Budget
from pentagym.models.controls import emulate_controls
from pentagym.models.protocols import Completion
from pentagym.system.clock import queued

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]


def user(text):
    return {"role": "user", "content": text}


def agent(body, prefix="", **budget):
    """`body` gets a function that sends messages and returns the reply as a dict."""

    async def harness(episode):
        linked = connect(episode, Budget(**budget), prefix) if prefix else episode.connect(**budget)
        async with (
            linked as link,
            openai.AsyncOpenAI(base_url=link.base_url, api_key=link.api_key) as client,
        ):

            async def ask(*messages, **options):
                create = client.chat.completions.create
                answer = await create(model="any", messages=messages, **options)
                return answer.choices[0].message.model_dump(exclude_none=True)

            link.output = await body(ask) or ""

    return harness


def sampled(script, harness, **options):
    sampler = ScriptedSampler(script)
    env = pg.Environment(["Hi"], harness=harness, reward=lambda rollout: 1)
    return sampler.run(env, **options), sampler


def parents(rollout):
    return [turn.parent for turn in rollout.turns]


def result_for(reply):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "2"}


def _rewrite(reply):
    function = reply["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(json.loads(function["arguments"]), separators=",:")


ECHOES = {
    "arguments written again": (_rewrite, 0),
    "a call renamed": (lambda r: r["tool_calls"][0]["function"].update(name="invalid"), 0),
    "new ids": (lambda r: r["tool_calls"][0].update(id="theirs"), 0),
    "reasoning dropped": (lambda r: r.pop("reasoning_content"), 0),
    "text dropped": (lambda r: r.pop("content"), 0),
    "text edited": (lambda r: r.update(content="Something else."), None),
    "arguments edited": (lambda r: r["tool_calls"][0]["function"].update(arguments="{}"), None),
}


@pytest.mark.parametrize("kind", ECHOES)
def test_an_echo_continues_the_sampled_ids_and_an_edit_forks(kind):
    change, parent = ECHOES[kind]

    async def body(ask):
        reply = await ask(user("Hi"), tools=TOOLS)
        change(reply)
        await ask(user("Hi"), reply, result_for(reply), tools=TOOLS)

    first = "<think>then</think>Here. " + tool_call("add", a=1)
    rollout, _ = sampled([first, "the end"], agent(body))
    assert (parents(rollout), rollout.reply) == ([None, parent], "the end")
    assert rollout.messages[2].tool_call_id == rollout.messages[1].tool_calls[0].id


async def _responses(link):
    async with openai.AsyncOpenAI(base_url=link.base_url, api_key=link.api_key) as client:
        items, tools = [user("Hi")], [{"type": "function", "name": "add", "parameters": SCHEMA}]
        output = (await client.responses.create(model="m", input=items, tools=tools)).output
        items += [item.model_dump(exclude_none=True) for item in output]
        for call in (item for item in output if item.type == "function_call"):
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": "2"})
        await client.responses.create(model="m", input=items, tools=tools)


async def _anthropic(link):
    url = link.anthropic_base_url
    async with anthropic.AsyncAnthropic(base_url=url, api_key=link.api_key) as client:
        options = {
            "model": "m",
            "max_tokens": 999,
            "tools": [{"name": "add", "input_schema": SCHEMA}],
        }
        blocks = (await client.messages.create(messages=[user("Hi")], **options)).content
        ids = [block.id for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id_, "content": "2"} for id_ in ids]
        messages = [user("Hi"), {"role": "assistant", "content": blocks}, user(results)]
        await client.messages.create(messages=messages, **options)


@pytest.mark.parametrize("speak", [_responses, _anthropic])
@pytest.mark.parametrize("second", [tool_call("add", a=2), "<tool_call>{oops</tool_call>"])
def test_the_other_dialects_give_one_sequence_too(speak, second):
    async def harness(episode):
        async with episode.connect() as link:
            await speak(link)

    first = "<think>then</think>Here." + tool_call("add", a=1) + second
    rollout, _ = sampled([first, "the end"], harness)
    assert (parents(rollout), rollout.reply) == ([None, 0], "the end")


def test_side_requests_sub_agents_and_compaction_fork_and_the_answer_comes_last():
    async def body(ask):
        call = await ask(user("Hi"), tools=TOOLS)
        await ask(user("A smaller job"), tools=TOOLS)
        history = [user("Hi"), call, result_for(call)]
        await ask(*history, tools=TOOLS)
        summary = await ask(*history, user("Sum up."))
        await ask(user(summary["content"]), tools=TOOLS)
        await ask(user("A title for: Hi"), max_tokens=3)

    script = [tool_call("add", a=1), "helped", "more", "the gist", "the answer", "the title"]
    rollout, _ = sampled(script, agent(body))
    assert parents(rollout) == [None, None, 0, None, None, None]
    assert (rollout.reply, rollout.status) == ("the answer", "finished")


def test_what_the_agent_returns_marks_its_answer_even_if_a_title_continues_it():
    async def body(ask):
        answer = await ask(user("Hi"))
        await ask(user("Hi"), answer, user("Now a title."))
        return f"Result: {answer['content']}\n"

    rollout, _ = sampled(["the answer", "the title"], agent(body))
    assert [message.content for message in rollout.messages] == ["Hi", "the answer"]
    assert len(rollout.turns) == 2


def test_a_retry_makes_no_second_turn_but_a_new_seed_does():
    async def body(ask):
        replies = [*await asyncio.gather(ask(user("Hi")), ask(user("Hi"))), await ask(user("Hi"))]
        assert [reply["content"] for reply in replies] == ["one"] * 3
        assert (await ask(user("Hi"), seed=2))["content"] == "two"

    rollout, _ = sampled(["one", "two"], agent(body))
    assert (rollout.status, len(rollout.turns)) == ("finished", 2)


class Gated(pg.ScriptedModel):
    def __init__(self):
        self.calls, self.asked, self.go = 0, asyncio.Event(), asyncio.Event()

    async def complete(self, request):
        self.calls += 1
        self.asked.set()
        await self.go.wait()
        return Completion(pg.Message("assistant", "late"))


def test_a_client_that_hangs_up_and_retries_gets_the_first_calls_reply():
    model = Gated()

    async def body(ask):
        first = asyncio.create_task(ask(user("Hi")))
        await model.asked.wait()
        first.cancel()
        asyncio.get_running_loop().call_later(0.05, model.go.set)
        await ask(user("Hi"))

    rollout = run_one(model, agent(body))
    assert (rollout.reply, len(rollout.turns), model.calls) == ("late", 1, 1)


def test_a_call_that_the_agent_abandons_adds_no_turn_later():
    model = Gated()

    async def body(ask):
        model.go.set()
        await ask(user("Hi"))
        model.go.clear(), model.asked.clear()
        title = asyncio.create_task(ask(user("A title")))
        await model.asked.wait()
        title.cancel()

    async def reward(rollout):
        model.go.set()
        await asyncio.sleep(0.02)
        return len(rollout.turns)

    rollout = run_one(model, agent(body), reward)
    assert (rollout.reward, rollout.tail) == (1, ())


def test_an_agent_that_asks_the_same_for_ever_runs_out_of_turns():
    async def body(ask):
        while True:
            await ask(user("Hi"))

    rollout, _ = sampled(["a", "b"], agent(body, max_turns=2))
    assert (rollout.status, len(rollout.turns)) == ("out_of_turns", 2)


async def endless(ask):
    messages = [user("Hi")]
    while True:
        with suppress(openai.APIError):
            reply = await ask(*messages)
            messages += [reply, user("More")]


def test_the_turn_budget_stops_an_agent_that_ignores_errors():
    rollout, _ = sampled(["abc"] * 3, agent(endless, max_turns=3))
    assert (rollout.status, rollout.reward, parents(rollout)) == ("out_of_turns", 1, [None, 0, 1])
    assert rollout.tail == (pg.Message("user", "More"),)


def test_calls_within_the_turn_budget_are_answered_though_one_beside_them_is_over_it():
    class Slow(pg.ScriptedModel):
        async def complete(self, request):
            await asyncio.sleep(0.2)
            return await super().complete(request)

    async def body(ask):
        await asyncio.gather(*(ask(user(text)) for text in "abc"), return_exceptions=True)

    rollout = run_one(Slow(["a"]), agent(body, max_turns=2))
    assert (rollout.status, rollout.reward, parents(rollout)) == ("out_of_turns", 1, [None, None])


def test_the_token_budget_is_exact():
    rollout, sampler = sampled(["abc"] * 3, agent(endless, max_sampled_tokens=10))
    assert (rollout.status, rollout.reward) == ("out_of_tokens", 1)
    assert [len(ids) for _, ids in sampler.calls] == [4, 4, 2]


def test_the_time_budget_is_scored_but_an_agent_that_never_called_has_failed():
    async def slow(ask):
        await ask(user("Hi"))
        await asyncio.Event().wait()

    rollout = run_one(["a"], agent(slow, max_seconds=1.5))
    assert (rollout.status, rollout.reward, rollout.reply) == ("out_of_time", 1, "a")
    rollout = run_one(["a"], agent(lambda ask: asyncio.Event().wait(), max_seconds=0.01))
    assert (rollout.status, rollout.reward) == ("harness_failed", None)


def test_a_wait_in_the_models_queue_counts_against_no_time_limit():
    class Busy(pg.ScriptedModel):
        async def complete(self, request):
            with queued():
                await asyncio.sleep(1.6)
            return await super().complete(request)

    harness = agent(lambda ask: ask(user("Hi")), max_seconds=1.5)
    assert run_one(Busy(["a"]), harness, rollout_timeout=1.5).status == "finished"


class Stalling(pg.ScriptedModel):
    """It answers the first call, and no other."""

    def __init__(self, script):
        super().__init__(script)
        self.stalled = asyncio.Event()

    async def complete(self, request):
        return await emulate_controls(request, self.stall)

    async def stall(self, request):
        if len(request.messages) > 1:
            self.stalled.set()
            await asyncio.Event().wait()
        return await super().complete(request)


def test_a_stalled_model_does_not_use_up_the_agents_time():
    rollout = run_one(Stalling(["a"]), agent(endless, max_seconds=1.5), rollout_timeout=2.5)
    assert (rollout.status, rollout.reward) == ("timed_out", None)


@pytest.mark.parametrize(("choice", "said"), [("auto", "had answered"), ("required", "refused")])
@pytest.mark.parametrize("has_answer", [False, True])
def test_an_agent_that_gives_up_on_its_next_call_has_failed(choice, said, has_answer):
    model = Stalling(["draft"])

    async def body(ask):
        reply = await ask(user("Hi"), tools=TOOLS)
        more = ask(user("Hi"), reply, user("More"), tools=TOOLS, tool_choice=choice)
        waits = [asyncio.create_task(more), asyncio.create_task(model.stalled.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
        return reply["content"] if has_answer else "Sorry."

    rollout = run_one(model, agent(body))
    if has_answer:
        assert (rollout.status, rollout.reward) == ("finished", 1)
    else:
        assert (rollout.status, rollout.reward) == ("harness_failed", None)
        assert said in rollout.error


@pytest.mark.parametrize(("again", "prefix"), [(False, ""), (True, ""), (False, "ours_")])
def test_an_agent_that_ends_on_unsupported_content_has_failed(again, prefix):
    async def body(ask):
        reply = await ask(user("Hi"))
        with pytest.raises(openai.BadRequestError):
            await ask(user("Hi"), reply, user([{"type": "video_url", "video_url": {"url": ""}}]))
        if again:
            await ask(user("Hi"), reply, user("In words"))

    rollout = run_one(["a", "b"], agent(body, prefix))
    assert rollout.reward == (1 if again else None)
    assert again or "'video_url' is not supported" in rollout.error


def test_the_model_sees_its_tools_after_a_first_call_that_forbade_them():
    async def body(ask):
        plan = await ask(user("Hi"), tools=TOOLS, tool_choice="none")
        await ask(user("Hi"), plan, user("Go on."), tools=TOOLS)

    _, sampler = sampled(["a plan", "done"], agent(body))
    prompts = [sampler.tokenizer.decode(prompt) for prompt, _ in sampler.calls]
    assert ['"add"' in prompt for prompt in prompts] == [False, True]


@pytest.mark.parametrize(
    ("run", "asked", "used"),
    [
        ({"max_tokens": 9, "temperature": 0.0}, {"max_tokens": 99, "temperature": 2}, (9, 0)),
        ({"max_tokens": 9}, {"max_tokens": 5, "temperature": 2}, (5, 2)),
    ],
)
def test_the_runs_sampling_settings_come_before_the_agents(run, asked, used):
    _, sampler = sampled(["a"], agent(lambda ask: ask(user("Hi"), **asked)), **run)
    assert [(s.max_tokens, s.temperature) for s in sampler.settings] == [used]


def test_the_model_never_sees_what_it_wrote_past_a_stop_sequence():
    async def body(ask):
        reply = await ask(user("Hi"), stop="Result:")
        await ask(user("Hi"), reply, user("Result: real"))

    _, sampler = sampled(["Look. Result: invented", "done"], agent(body))
    assert "invented" not in sampler.tokenizer.decode(sampler.calls[1][0])


def failing(error, times=99):
    def script(messages):
        if len(messages) > 1 and next(left, None) is not None:
            raise error
        return "fine"

    left = iter(range(times))
    return script


def test_a_model_failure_ends_the_agent_and_is_no_zero():
    rollout = run_one(failing(ModelFailure("It is down.")), agent(endless))
    assert (rollout.status, rollout.reward) == ("model_failed", None)
    assert rollout.error.startswith("It is down.")


def test_a_crash_is_a_failure_unless_a_limit_caused_it():
    async def body(ask):
        await ask(user("Hi"))
        raise KeyError("answer")

    rollout, _ = sampled(["long enough"], agent(body))
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert "KeyError" in rollout.error
    rollout, _ = sampled(["long enough"], agent(body), max_tokens=2)
    assert (rollout.status, rollout.reward) == ("out_of_tokens", 1)


@pytest.mark.parametrize(("compacts", "status"), [(False, "out_of_context"), (True, "finished")])
def test_a_full_context_ends_the_rollout_unless_the_agent_compacts(compacts, status):
    async def body(ask):
        reply = await ask(user("Hi"))
        try:
            await ask(user("Hi"), reply, user("More"))
        except openai.BadRequestError:
            if not compacts:
                raise
            await ask(user("In short"))

    rollout = run_one(failing(LimitReached(Status.OUT_OF_CONTEXT)), agent(body))
    assert (rollout.status, rollout.reward) == (status, 1)


@pytest.mark.parametrize(("again", "status"), [(True, "finished"), (False, "harness_failed")])
def test_an_agent_may_recover_from_a_refused_parameter_and_else_has_failed(again, status):
    async def body(ask):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            await ask(user("Hi"), tools=TOOLS, tool_choice="required")
        if again:
            await ask(user("Hi"), tools=TOOLS)

    assert run_one(["a"], agent(body, max_turns=1)).status == status


def test_rollouts_share_a_gateway_and_each_key_dies_with_its_rollout(tmp_path):
    links = []

    async def harness(episode):
        async with episode.connect() as link:
            links.append(link)
            client = episode.state = openai.AsyncOpenAI(
                base_url=link.base_url, api_key=link.api_key
            )
            episode.resources.push_async_callback(client.close)
            await client.chat.completions.create(model="m", messages=[user(episode.task.prompt)])

    async def reward(rollout):
        with pytest.raises(openai.AuthenticationError):
            await rollout.state.models.list()
        return rollout.reply == rollout.task.prompt

    env = pg.Environment(list("abcd"), harness=harness, reward=reward)
    model = pg.ScriptedModel(lambda messages: messages[0].content)
    summary = pg.evaluate(env, model, out=tmp_path, concurrency=2)
    assert (summary.rollouts, summary.mean_reward) == (4, 1)
    assert len({link.base_url for link in links}) == 1
    assert len({link.api_key for link in links}) == 4
    with pytest.raises(openai.APIConnectionError):
        openai.OpenAI(base_url=links[0].base_url, api_key="gone", max_retries=0).models.list()


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=7), st.integers())
def test_in_any_tree_each_sampled_token_is_trained_once_whichever_turn_is_final(steps, final):
    """`ScriptedSampler.run` compares the trainer's sequences with what was sampled."""

    async def harness(episode):
        histories = [[]]
        async with episode.connect() as link:
            for number, (pick, with_tools) in enumerate(steps):
                messages = [*histories[pick % len(histories)], user(f"step {number}")]
                reply = await episode.chat(messages, tools=TOOLS if with_tools else ())
                histories.append([*messages, reply])
            link.output = script[final % len(steps)]

    script = [f"the reply {number}" for number in range(len(steps))]
    rollout, _ = sampled(script, harness)
    assert rollout.reply == script[final % len(steps)]
