"""`nemo-gym:URL`, against a stand-in that speaks the protocol. compat/ has the real servers."""

import asyncio
import json
import pickle
import threading
from contextlib import contextmanager
from itertools import count

import pytest
import yaml
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import pentagym as pg
from pentagym.bridges import nemo_gym
from pentagym.bridges.nemo_gym import models
from pentagym.bridges.nemo_gym.client import parse_address
from pentagym.bridges.nemo_gym.rows import read_request
from pentagym.cli import app
from pentagym.core import secrets
from pentagym.core.dialects import chat
from pentagym.core.errors import LimitReached
from pentagym.core.status import Status
from pentagym.models.protocols import HttpRequest, Request

BUMP = {"type": "function", "name": "bump", "description": "Add.", "strict": False}
BUMP["parameters"] = {"type": "object", "properties": {"by": {"type": "integer"}}}
HEAD_ROUTES = ("/server_instances", "/global_config_dict_yaml")


def row(target=3, **request):
    request = {
        "input": [{"role": "user", "content": f"Reach {target}."}],
        "tools": [BUMP],
    } | request
    return {"responses_create_params": request, "target": target}


def bump(by):
    return {"name": "bump", "arguments": {"by": by}}


class Gym:
    """A counter for each cookie. `canned` replaces a route's reply."""

    def __init__(self):
        self.canned, self.posts, self.counters, self.ids = {}, [], {}, count()
        self.routes, self.headers = {"/seed_session", "/verify"}, {}

    async def handle(self, request):
        body = await request.json() if request.method == "POST" else None
        self.posts += [(request.path, body)] if request.method == "POST" else []
        self.authorization = request.headers.get("Authorization")
        if request.method == "GET" and request.path not in HEAD_ROUTES:
            status = 405 if request.path in self.routes else 404
            return web.Response(status=status, headers=self.headers)
        if (canned := self.canned.get(request.path)) == "die":
            request.transport.abort()
        elif canned == "hang":
            await asyncio.Event().wait()
        elif canned is not None:
            return web.json_response(canned[1], status=canned[0])
        cookie = request.headers.get("Cookie")
        if request.path in ("/seed_session", "/reset"):
            self.counters[cookie := f"Gym___x={next(self.ids)}==.a/b"] = 0
            start = {"observation": "Go.", "info": {"supports_explicit_close": True}}
            return web.json_response(start, headers={"Set-Cookie": f"{cookie}; path=/; httponly"})
        if request.path == "/bump":
            self.counters[cookie] += body["by"]
            return web.json_response({"now": self.counters[cookie]})
        if request.path == "/verify":
            reward = float(self.counters.pop(cookie) == body["target"])
            return web.json_response({"reward": reward, "reward_components": {"hit": reward}})
        if request.path == "/step":
            (item,) = body["response"]["output"]
            outputs = [{"call_id": item["call_id"], "output": "ok"}] if "call_id" in item else []
            step = {"observation": "Again.", "reward": 0.25, "info": {"tool_outputs": outputs}}
            return web.json_response(step | {"terminated": "stop" in json.dumps(item)})
        return web.json_response({}, status=200 if request.path == "/close" else 404)


@contextmanager
def standing_in():
    gym, loop = Gym(), asyncio.new_event_loop()

    async def start():
        runner = web.ServerRunner(web.Server(gym.handle), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = loop.run_until_complete(start())
    gym.port = runner.addresses[0][1]
    gym.url = f"http://127.0.0.1:{gym.port}"
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    yield gym
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def gym():
    with standing_in() as gym:
        yield gym


@pytest.fixture
def play(gym, tmp_path):
    runs = count()

    def play(script, rows=None, address=None, arguments=None, **options):
        env = pg.load_environment(f"nemo-gym:{address or gym.url}", **arguments or {})
        model = pg.ScriptedModel(script) if isinstance(script, list) else script
        out, limits = tmp_path / str(next(runs)), pg.Limits(max_failures=1)
        try:
            pg.evaluate(env, model, tasks=rows or [row()], out=out, **{"limits": limits} | options)
        except pg.RunError:  # every rollout failed, and has been saved
            assert all(r.reward is None for r in pg.read_rollouts(out))
        return sorted(pg.read_rollouts(out), key=lambda r: int(r.task.id))

    return play


def test_each_rollout_has_its_own_cookies_and_the_verifier_sees_every_item(gym, play):
    rollouts = play([bump(1), bump(2), "Done."], [row(n % 2 + 2) for n in range(20)])
    assert [r.reward for r in rollouts] == [0, 1] * 10
    assert rollouts[1].score.parts == {"hit": 1}
    sent = next(body for path, body in gym.posts if path == "/verify")
    output = sent.pop("response")["output"]
    assert sent in (row(2), row(3))
    assert [i["type"] for i in output] == ["function_call", "function_call_output"] * 2 + [
        "message"
    ]
    assert (output[3]["call_id"], output[3]["output"]) == (output[2]["call_id"], '{"now": 3}')


def test_only_the_rows_tools_reach_the_server(gym, play):
    calls = [{"name": "verify"}, {"name": "../seed_session"}, {"name": "bump", "arguments": "{"}]
    (rollout,) = play([calls, "Done."])
    assert [path for path, _ in gym.posts] == ["/seed_session", "/verify"]
    said = [m.content for m in rollout.messages if m.role == "tool"]
    assert said[0] == "Error: unknown tool 'verify'. The tools are: bump."
    assert said[2].startswith('{"error": "Invalid tool call arguments: JSONDecodeError(')


@pytest.mark.parametrize("status", [422, 500])
def test_a_tools_error_is_shown_to_the_model(status, gym, play):
    gym.canned["/bump"] = status, "KeyError('by')"
    (rollout,) = play([bump(3), "Done."])
    assert (rollout.reward, rollout.messages[2].content) == (0, "\"KeyError('by')\"")


def test_running_out_of_turns_is_scored_with_the_last_results(gym, play):
    (rollout,) = play([bump(1), bump(2), bump(4)], arguments={"max_turns": "2"})
    assert (rollout.status, rollout.reward) == ("out_of_turns", 1)
    assert gym.posts[-1][1]["response"]["output"][-1]["output"] == '{"now": 3}'


@pytest.mark.parametrize(
    ("condition", "reward", "items"),
    [
        ("not all_fn_calls", 0, "reasoning"),
        (
            "not all_fn_calls and all_output_messages",
            1,
            "reasoning reasoning function_call function_call_output message",
        ),
    ],
)
def test_after_only_reasoning_it_does_what_this_gyms_agent_does(
    condition, reward, items, gym, play, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "responses_api_agents/simple_agent").mkdir(parents=True)
    (folder / "app.py").write_text(f"if {condition}:\n    break\n")
    replies = iter([pg.Message("assistant", reasoning="Hm."), "<think></think>", bump(3), "Done."])
    (rollout,) = play(pg.ScriptedModel(lambda messages: next(replies)))
    output = gym.posts[-1][1]["response"]["output"]
    assert (rollout.reward, [item["type"] for item in output]) == (reward, items.split())
    assert output[0]["summary"][0]["text"] == "Hm."


def test_replies_with_nothing_between_them_are_one_message_as_in_gym(
    gym, play, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "responses_api_agents/simple_agent").mkdir(parents=True)
    (folder / "app.py").write_text("if not all_fn_calls and all_output_messages:\n    break\n")
    thoughts = [pg.Message("assistant", reasoning=text) for text in ("One.", "Two.")]
    replies, prompts = [*thoughts, bump(1), "<think>Three.</think>", bump(2), "Done."], []

    def policy(messages):
        prompts.append([(m.content, m.reasoning, len(m.tool_calls)) for m in messages[1:]])
        return replies[len(prompts) - 1]

    (rollout,) = play(pg.ScriptedModel(policy))
    first = [("", "One.", 1), ('{"now": 1}', "", 0)]
    assert prompts[1:4] == [[("", "One.", 0)], [("", "One.", 0)], first]
    assert prompts[5] == [*first, ("", "Three.", 1), ('{"now": 3}', "", 0)]
    call = ["reasoning", "function_call", "function_call_output"]
    output = gym.posts[-1][1]["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", *call, *call, "message"]
    assert rollout.reward == 1


def test_a_rows_request_is_read_as_gyms_model_server_reads_it():
    def thought(text):
        return {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": text}]}

    items = [{"role": "developer", "content": "B"}, {"role": "user", "content": "Q"}]
    items += [thought("One."), {"role": "assistant", "content": "x"}]
    items += [thought("Two."), {"role": "assistant", "content": "y"}]
    given = {"tools": [BUMP | {"strict": True}], "reasoning": {"effort": "low"}}
    messages, request = read_request(row(input=items, instructions="A", **given))
    said = [(m.role, m.content, m.reasoning) for m in messages]
    assert said == [("system", "A\n\nB", ""), ("user", "Q", ""), ("assistant", "xy", "One.")]
    sent = chat.write_request("m", messages, request.tools, controls=request.controls)
    assert sent["reasoning_effort"] == "low" and "strict" not in sent["tools"][0]["function"]

    def from_agent(*items):
        body = json.dumps({"input": [{"role": "user", "content": "Q"}, *items]}).encode()
        return models._as_gym_sends(
            Request((), original=HttpRequest("POST", "/responses", body=body))
        )

    once, twice = from_agent(thought("One.")), from_agent(thought("One."), thought("Two."))
    assert once.messages == twice.messages and twice.messages[1].reasoning == "One."
    assert repr(once) != repr(twice)  # or the second would get the first one's reply


def test_a_prompt_that_is_too_long_gets_an_empty_reply_as_in_gym(gym, play):
    def policy(messages):
        if any(message.role == "assistant" for message in messages):
            raise LimitReached(Status.OUT_OF_CONTEXT)
        return bump(3)

    (rollout,) = play(pg.ScriptedModel(policy))
    response = gym.posts[-1][1]["response"]
    _, result, last = response["output"]
    assert (result["output"], last["content"][0]["text"]) == ('{"now": 3}', "")
    assert (response["status"], rollout.status) == ("incomplete", "out_of_context")
    gym.routes = {"/reset", "/step"}
    (rollout,) = play(pg.ScriptedModel(policy), arguments={"max_turns": 3})
    assert (rollout.status, len(rollout.turns), rollout.reward) == ("out_of_context", 1, 0.75)


MISSING = {"detail": [{"loc": ["body", "options"], "msg": "Field required", "input": "x" * 999}]}


@pytest.mark.parametrize(
    ("path", "reply", "cause"),
    [
        ("/seed_session", (500, "full"), "/seed_session with HTTP 500"),
        ("/seed_session", "hang", "to answer /seed_session (--tool-timeout)"),
        ("/bump", "die", "did not answer /bump"),
        ("/bump", (502, "bad gateway"), "HTTP 502"),
        ("/verify", "die", "did not answer /verify"),
        ("/verify", (422, MISSING), "['body', 'options']: Field required"),
        ("/verify", (200, {"reward": None}), "not a finite number"),
        ("/verify", (200, {"reward": 0, "mask_sample": True, "failure_reason": "judge"}), "judge"),
        ("/verify", (200, {"reward": 0, "instance_config": {"mask_sample": True}}), "could not"),
        ("/verify", (200, {"reward": 0, "_ng_failure_class": "judge_failed"}), "could not"),
    ],
)
def test_a_server_that_fails_gives_no_reward(path, reply, cause, gym, play):
    gym.canned[path] = reply
    limits = pg.Limits(max_failures=1, tool_timeout=0.1 if reply == "hang" else 60)
    (rollout,) = play([bump(3), "Done."], limits=limits)
    assert rollout.status.failed and rollout.reward is None and cause in rollout.error


@pytest.mark.parametrize(
    ("reply", "crashed"),
    [
        ((500, "KeyError('by')"), True),
        ((200, {"reward": None}), True),
        ((200, {"reward": 0, "pentagym_crashed": True}), True),
        ((503, "busy"), False),
        ((200, {"reward": 0, "mask_sample": True}), False),
    ],
)
def test_only_a_verifier_that_breaks_on_the_reply_is_a_crash(reply, crashed, gym, play):
    gym.canned["/verify"] = reply
    (rollout,) = play([bump(3), "Done."], limits=pg.Limits(max_failures=1))
    assert (rollout.status, rollout.crashed) == ("reward_failed", crashed)


def test_the_runs_settings_come_before_the_rows(play):
    class Noting(pg.ScriptedModel):
        async def complete(self, request):
            sampling = request.sampling
            seen.append((sampling.max_tokens, sampling.temperature, request.controls.top_p))
            return await super().complete(request)

    seen, rows = [], [row(temperature=0.5, top_p=0.9, max_output_tokens=20)]
    play(Noting("A"), rows)
    play(Noting("A"), rows, temperature=0.0, max_tokens=10)
    assert seen == [(20, 0.5, 0.9), (10, 0, None)]


def test_the_reset_and_step_kind(gym, play):
    gym.routes = {"/reset", "/step"}
    (rollout,) = play([bump(1), "more", "stop", "never"])
    assert (rollout.status, rollout.reward) == ("finished", 0.75)
    said = [m.content for m in rollout.messages]
    assert said[:6] == ["Reach 3.", "Go.", "", "ok", "Again.", "more"]
    assert [path for path, _ in gym.posts] == ["/reset", "/step", "/step", "/step", "/close"]
    (rollout,) = play(["a", "b", "c"], arguments={"max_turns": 2})
    assert (rollout.status, rollout.reward) == ("out_of_turns", 0.5)
    for broken in ("die", (200, {"reward": "high"}), (200, {"observation": 7})):
        gym.canned["/step"] = broken
        assert play(["a"])[0].status == "harness_failed"
    gym.canned["/step"] = 400, {"detail": "No action was found."}
    assert play(["a"])[0].crashed


def test_a_server_that_hides_its_routes_shows_its_kind_when_it_is_played(gym, play):
    gym.routes, gym.canned["/seed_session"] = set(), (404, "no such task")
    gym.canned["/close"] = 500, "too late to matter"
    assert play(["more", "stop"])[0].reward == 0.5
    gym.canned["/reset"] = 404, "no such route"
    assert '/seed_session with HTTP 404: "no such task' in play(["A"])[0].error


def test_a_seed_need_not_say_anything(gym, play):
    gym.canned |= {"/seed_session": (200, None), "/verify": (200, {"reward": 0.5})}
    assert play(["A"])[0].reward == 0.5


def test_a_key_that_a_server_repeats_does_not_reach_the_model(gym, play):
    secrets.remember(key := "a-key-in-a-traceback-5512")
    gym.canned["/bump"] = 500, key
    assert play([bump(3), "."])[0].messages[2].content == '"[redacted]"'
    gym.routes, gym.canned["/reset"] = {"/step"}, (200, {"observation": key})
    assert play(["stop"])[0].messages[1].content == "[redacted]"


def test_a_row_is_not_refused_for_the_names_of_its_fields(gym, play):
    rows = [row() | {"solution": "1 + 2"}, row() | {"expected_answer": "3"}]
    rollouts = play([bump(3), "."], rows)
    assert [(r.reward, r.task.answer) for r in rollouts] == [(1, None), (1, "3")]


@pytest.mark.parametrize("write", [json.dumps, yaml.safe_dump])
def test_a_head_may_offer_only_its_config(write, gym, play):
    place = {"host": "127.0.0.1", "port": gym.port}
    config = {"policy_api_key": "hidden", "mine": {"resources_servers": {"count": place}}}
    with standing_in() as head:
        head.canned["/global_config_dict_yaml"] = 200, write(config)
        for name in ("mine", "count"):
            assert play([bump(3), "."], None, f"{name}@{head.url}")[0].reward == 1
        head.canned["/global_config_dict_yaml"] = 200, "policy_api_key: [hidden"
        with pytest.raises(pg.RunError, match=r"cannot be read as YAML\.$"):
            pg.load_environment(f"nemo-gym:{head.url}")


def test_a_head_finds_a_server_by_name_and_keeps_its_token(gym, play, monkeypatch):
    server = {"server_type": "resources_servers", "host": "127.0.0.1", "port": gym.port}
    listed = [server | {"config_path": "count_server", "name": "count"}]
    listed.append(server | {"config_path": "agent", "server_type": "responses_api_agents"})
    monkeypatch.setenv("TOKEN", "a-token-for-tests-7731")
    with standing_in() as head:
        head.canned["/server_instances"] = 200, listed
        for address in (head.url, f"count@{head.url}", f"count_server@{head.url}"):
            assert play([bump(3), "."], None, address, {"key_env": "TOKEN"})[0].reward == 1
        assert (head.authorization, gym.authorization) == ("Bearer a-token-for-tests-7731", None)
        listed.append(server | {"config_path": "other"})
        for address, problem in [(head.url, "several"), (f"agent@{head.url}", "named agent")]:
            with pytest.raises(pg.InputError, match=f"{problem}.*count_server, other"):
                pg.load_environment(f"nemo-gym:{address}")
        with pytest.raises(pg.InputError, match="Did you mean count_server"):
            pg.load_environment(f"nemo-gym:count_servr@{head.url}")


def head_config(gym, agent, **settings):
    server = {"resources_server": {"type": "resources_servers", "name": "count"}}
    config = {
        "count": {"resources_servers": {"count": {"host": "127.0.0.1", "port": gym.port}}},
        "its_agent": {"responses_api_agents": {agent: server | settings}},
    }
    return 200, yaml.safe_dump(config)


@pytest.mark.parametrize(
    ("agent", "settings", "posts"),
    [
        ("simple_agent", {}, ["/seed_session", "/bump", "/bump", "/verify"]),
        ("simple_agent", {"max_steps": 1}, ["/seed_session", "/bump", "/verify"]),
        ("non_executing_simple_agent", {}, ["/seed_session", "/verify"]),
        ("tool_simulation_agent", {}, ["/verify"]),
        ("gymnasium_agent", {"max_steps": 2}, ["/reset", "/step", "/step", "/close"]),
    ],
)
def test_the_loop_is_that_of_the_agent_in_gyms_config(
    agent, settings, posts, gym, play, monkeypatch
):
    gym.canned["/verify"] = 200, {"reward": 0.5}
    with standing_in() as head:
        head.canned["/global_config_dict_yaml"] = head_config(gym, agent, **settings)
        monkeypatch.setattr(nemo_gym, "USUAL_HEAD", head.url)
        assert play([bump(1), bump(2), "Done."], None, "count")[0].reward == 0.5
    assert [path for path, _ in gym.posts] == posts


def test_an_agent_that_is_unknown_or_not_reproduced_is_refused(gym, play):
    with standing_in() as head:
        head.canned["/global_config_dict_yaml"] = head_config(gym, "browsing_agent")
        with pytest.raises(pg.InputError, match="Gym's browsing_agent, which Pentagym does not"):
            play(["A"], None, f"count@{head.url}")
    gym.headers = {"Set-Cookie": "CountServer___count=abc"}
    with pytest.raises(pg.InputError, match="does not say which agent"):
        play(["A"])
    assert not gym.posts
    assert play([bump(3), "."], arguments={"agent": "simple_agent"})[0].reward == 1


def test_a_verifier_finds_the_reasoning_where_gym_puts_it(gym, play):
    play([pg.Message("assistant", "A", reasoning="Hmm.")])
    assert gym.posts[-1][1]["response"]["output"][0]["summary"][0]["text"] == "Hmm."


def test_bad_input_names_its_cause(gym, play):
    for problem, changes in {
        "--tasks FILE": {"tasks": None},
        "responses_create_params is missing": {"rows": ["A plain prompt"]},
        "'web_search' are not supported": {"rows": [row(tools=[{"type": "web_search"}])]},
        "metadata.audio_url": {"rows": [row(metadata={"audio_url": "data:audio/wav;base64,"})]},
        "not a head server": {"address": f"name@{gym.url}"},
        "URL is malformed": {"address": "http://a b"},
        "begins with http": {"address": "localhost:80"},
    }.items():
        with pytest.raises(pg.InputError, match=problem):
            if "tasks" in changes:
                pg.evaluate(f"nemo-gym:{gym.url}", pg.ScriptedModel("A"))
            play(["A"], **changes)
    gym.routes = {"/run"}
    with pytest.raises(pg.InputError, match="is an agent"):
        play(["A"])
    gym.canned["/server_instances"] = "die"
    with pytest.raises(pg.RunError, match="did not answer"):
        pg.load_environment(f"nemo-gym:{gym.url}")


def test_a_run_resumes_when_the_server_has_moved_and_the_environment_pickles(gym, tmp_path):
    with standing_in() as moved:
        for samples, server in enumerate((gym, moved), 1):
            env = pickle.loads(pickle.dumps(pg.load_environment(f"nemo-gym:{server.url}")))
            model = pg.ScriptedModel([bump(3), "."])
            summary = pg.evaluate(env, model, tasks=[row()], out=tmp_path, samples=samples)
    assert (summary.rollouts, summary.mean_reward, len(moved.posts)) == (2, 1, 3)


def test_check_takes_a_task_file_whose_ids_repeat(gym, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps(row(n) | {"id": 1}) for n in (0, 0.0))
    )
    words = ["check", f"nemo-gym:{gym.url}", f"--tasks={file}", "--column=id=", "--json"]
    report = json.loads(CliRunner().invoke(app, words).stdout)
    # Doing nothing reaches 0, which is what a check is there to find.
    assert (report["tasks"], report["passed"], max(report["scores"].values())) == (2, False, 1)


@given(st.text("a@:/.h tp", max_size=12), st.sampled_from(["", "http://", "n@https://"]))
def test_any_address_is_split_without_loss_or_refused(text, start):
    try:
        name, url = parse_address(address := start + text)
    except pg.InputError:
        assert not start
    else:
        assert address in (url, name, f"{name}@{url}")
        assert address == name or url.startswith("http")
