"""`nemo-gym:NAME` on the servers that ship with NeMo Gym, against its own agents. No Ray starts."""

import json
import threading
import zlib
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import pentagym as pg
from bench.common import run
from bench.nemo_gym_peer import venv
from bench.rollouts.trial import clean_env
from compat.nemo_gym_peer.scripted_policy import PLANS
from pentagym.bridges.nemo_gym.installation import find_gym, requirements_of, with_requirements
from pentagym.bridges.nemo_gym.launcher import read_plan
from pentagym.bridges.nemo_gym.prompts import with_replies_joined
from pentagym.bridges.nemo_gym.rows import read_request
from pentagym.bridges.nemo_gym.transcript import write_response
from pentagym.core.dialects import chat, responses
from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Turn

ONE_STEP, JUDGED = "single_step_tool_use_with_argument_comparison", "equivalence_llm_judge"
FINANCE, CONVERSATION = "finance_sec_search", "conversational_tool_use_simulation"
CHANGED = {"grl_tetris": {"box_type": 1}}  # with several shapes, a seed does not fix the board
TOO_LONG = Message("assistant", "This model's maximum context length is 4096 tokens.")
OWN_CODE = {
    "toolsandbox": "toolsandbox_agent",
    "labbench2_vlm": "labbench2_vlm_simple_agent",
    FINANCE: "finance_agent",
    CONVERSATION: "conversational_tool_use_agent",
}
SERVERS = (*PLANS, ONE_STEP, JUDGED, "grl_tetris", "circle_count", *OWN_CODE)


def one_step(row, right):
    """A wrong call is followed by the right reply, which Gym's agent never asks for."""
    action = row["expected_action"]
    reply = [(action["name"], action["arguments"])] if "name" in action else "How can I help?"
    guess = [(row["responses_create_params"]["tools"][-1]["name"], "{}")]
    return [reply, "Done."] if right else [guess, reply, "Done."]


def judged(row, right):
    """After an overflow Gym grades an empty reply, and not the right answer before it."""
    answer = f"\\boxed{{{row['expected_answer']}}}"
    return [answer] if right else [replace(call("look"), content=answer), TOO_LONG]


def counted(row, right):
    """A wrong reply is only thinking, which Gym takes out. This release does not ask again."""
    count = sum(circle["color"] == row["target_color"] for circle in row["circles"])
    answer = f"\\boxed{{{count}}}"
    return [answer] if right else [f"<think>{answer}</think>", answer]


def researched(row, right):
    """Gym's agent does not stop at a reply with no call."""
    answer = json.dumps({"final_result": row["expected_answer"] if right else "No idea"})
    return ["Let me see.", "<think>Hm.</think>", [("submit_final_result", answer)]]


def call(name, /, **arguments):
    return Message("assistant", tool_calls=(ToolCall("call_1", name, json.dumps(arguments)),))


def unplanned(messages, tools):
    """The judges and simulated users, and the policy where the prompt is not in the row."""
    text, turn = str(messages), sum(m.role == "assistant" for m in messages)
    if "end_conversation" in tools:
        return call("end_conversation")
    if "Stephen Sondheim" in text:
        if turn == 0 and "add_contact" in tools and len(tools) < 8:
            return call("add_contact", name="Stephen Sondheim", phone_number="+19876543210")
        return "Stephen Sondheim has been added to your contact"
    if shown := [image.sha256 for message in messages for image in message.images]:
        return ("No idea", "That one")[zlib.crc32(str(shown).encode()) % 2]
    right = "No idea" not in text
    if "[[A=B]]" in text:
        return "[[A=B]]" if right else "[[A!=B]]"
    if "[[2]]" in text:
        return "[[2]]" if right else "[[0]]"
    return conversed(messages, tools)


def conversed(messages, tools):
    """Being rude scores 0. For "No idea" the judge blames the user too, so Gym masks the row."""
    text, last = str(messages), messages[-1].content
    if tools:
        return "No idea" if len(tools) > 20 else "Gladly" if "help me?" in last else "Go away"
    if "explanation" in text and "success" in text:
        rude = "Go away" in last and "###STOP###" not in last
        return json.dumps({"success": not (rude or "No idea" in text), "explanation": "So."})
    if any(reply in text for reply in ("No idea", "Gladly", "Go away")):
        return "###STOP###"
    return ("Can you help me?", "Hurry up.")[zlib.crc32(messages[0].content.encode()) % 2]


def examples(server):
    path = find_gym(venv()).root / f"resources_servers/{server}/data/example.jsonl"
    return [json.loads(line) | CHANGED.get(server, {}) for line in path.read_text().splitlines()]


class Policy:
    """Right on every other row. In Tetris it only moves left, or only down, by the first board."""

    def __init__(self):
        self.plans = {}
        more = {ONE_STEP: one_step, JUDGED: judged, "circle_count": counted, FINANCE: researched}
        for server, plan in (PLANS | more).items():
            for index, row in enumerate(examples(server)):
                prompt = responses.read_conversation(row["responses_create_params"])
                self.plans[self.given(prompt)] = plan(row, right=index % 2 == 0)

    def given(self, messages):
        return tuple(tuple(m.parts) for m in messages if m.role != "assistant")

    def __call__(self, messages, tools):
        if "Tetris" in messages[0].content:
            board = [m for m in messages[:3] if m.role == "user"][-1].content
            move = ("Left", "Down")[zlib.crc32(board.encode()) % 2]
            return Message("assistant", f"<action>{move}</action>")
        ends = [n for n in range(1, len(messages) + 1) if self.given(messages[:n]) in self.plans]
        if not ends:
            reply = unplanned(messages, tools)
            return Message("assistant", reply) if isinstance(reply, str) else reply
        prompt = max((self.given(messages[:n]) for n in ends), key=len)
        later = messages[min(n for n in ends if self.given(messages[:n]) == prompt) :]
        step = self.plans[prompt][turn := sum(m.role == "assistant" for m in later)]
        step = step([m.content for m in later if m.role == "tool"]) if callable(step) else step
        if isinstance(step, str | Message):
            return Message("assistant", step) if isinstance(step, str) else step
        calls = [ToolCall(f"call_{turn}_{n}", *call) for n, call in enumerate(step)]
        return Message("assistant", tool_calls=tuple(calls))


@pytest.fixture(scope="module")
def url():
    policy = Policy()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tools = [tool["function"]["name"] for tool in raw.get("tools") or ()]
            try:
                reply = policy([chat.read_message(message) for message in raw["messages"]], tools)
            except Exception as error:  # Gym would retry a dropped connection for ever
                self.send_error(400, explain=repr(error))
                raise
            choice = {"index": 0, "message": chat.write_message(reply)}
            choice["finish_reason"] = "tool_calls" if reply.tool_calls else "stop"
            usage = {"prompt_tokens": 2, "completion_tokens": 1, "total_tokens": 3}
            body = {"id": "c", "created": 0, "model": "m", "object": "chat.completion"}
            body |= {"choices": [choice], "usage": usage}
            if reply is TOO_LONG:
                body = {"error": {"message": reply.content}}
            self.send_response(400 if reply is TOO_LONG else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *words):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def chat_model(url):
    given = {"entrypoint": "app.py", "base_url": url, "api_key": "none", "model": "j"}
    given |= {"return_token_id_information": False, "uses_reasoning_parser": True}
    return {"responses_api_models": {"vllm_model": given}}


def merged(a, b):
    return a | {k: merged(a[k], v) if k in a else v for k, v in b.items()}


@pytest.fixture(scope="module")
def settings(url, tmp_path_factory):
    """With its list of companies in a cache, the finance server starts with no network."""
    cache = tmp_path_factory.mktemp("finance")
    (cache / "tickers.json").write_text('{"0": {"ticker": "A", "cik_str": 1, "title": "A"}}')
    finance = {FINANCE: {"use_cache": True, "cache_dir": str(cache)}}
    return {f"{FINANCE}_resources_server": {"resources_servers": finance}}


@pytest.fixture(scope="module")
def theirs(url, settings, tmp_path_factory, request):
    cases = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    chosen = [name for name in SERVERS if {"server": name} in cases]
    folder, gym = tmp_path_factory.mktemp("gym"), find_gym(venv())
    plan = read_plan(gym, "grl_tetris", None, None)
    site, installed = plan.described["site"], plan.described["installed"]
    folders = map(gym.server_folder, ("grl_tetris", *OWN_CODE))
    wanted = [line for server in folders for line in requirements_of(server)]
    python = with_requirements(gym.python, site, installed, "own-agents", wanted)
    paths = [f"resources_servers/{name}/configs/{name}.yaml" for name in chosen]
    config = {"config_paths": [*paths, "responses_api_models/vllm_model/configs/vllm_model.yaml"]}
    config |= {"policy_base_url": url, "policy_model_name": "m", "policy_api_key": "none"}
    config["judge_model"] = chat_model(url)
    config["search_judge_model_base_url"] = url
    judge = {"judge_model_server": {"name": "judge_model"}}
    if FINANCE in chosen:
        config |= merged(
            settings, {f"{FINANCE}_resources_server": {"resources_servers": {FINANCE: judge}}}
        )
    agents = {name: f"{name}_simple_agent" for name in SERVERS} | OWN_CODE
    agents |= {ONE_STEP: f"{ONE_STEP}_agent", "grl_tetris": "grl_tetris_gymnasium_agent"}
    agents["example_multi_turn_gymnasium"] = "example_multi_turn_gymnasium_agent"
    agents = {name: agents[name] for name in chosen}
    rows = {agent: examples(name) for name, agent in agents.items()}
    job, out = folder / "job.json", folder / "rewards.json"
    job.write_text(json.dumps({"config": config | {"default_host": "127.0.0.1"}, "rows": rows}))
    program = Path(__file__).parent / "nemo_gym_peer" / "own_agents.py"
    run([python, program, job, out], timeout=3000, env=clean_env(folder), cwd=folder)
    rewards = json.loads(out.read_text())
    return {name: rewards[agent] for name, agent in agents.items()}


@pytest.mark.parametrize("server", SERVERS)
def test_a_name_gives_the_rewards_of_gyms_own_agent(
    server, url, theirs, settings, tmp_path, monkeypatch
):
    monkeypatch.delenv("PENTAGYM_UNSAFE_HOST", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "env.yaml").write_text(json.dumps(settings if server == FINANCE else {}))
    judge = {"judge": "j", "judge_base_url": url} if server in (JUDGED, *OWN_CODE) else {}
    env = pg.load_environment(f"nemo-gym:{server}", gym=venv(), **judge)
    tasks = examples(server) if server in CHANGED else None
    pg.evaluate(env, "m", base_url=url, tasks=tasks, limit=5, out=tmp_path / "run")
    ours = sorted(pg.read_rollouts(tmp_path / "run"), key=lambda rollout: rollout.task.id)
    assert [rollout.reward for rollout in ours] == theirs[server]
    assert len(set(theirs[server]) - {None}) > 1
    assert (None in theirs[server]) == (server == CONVERSATION)
    answered = [rollout for rollout in ours if rollout.status != "out_of_context"]
    assert {bool(rollout.side_usage) for rollout in answered} == {bool(judge)}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("math_with_code", "may run what the model writes"), ("xstest", "waits for a model server")],
)
def test_a_server_is_refused_with_its_reason(name, cause, monkeypatch):
    monkeypatch.delenv("PENTAGYM_UNSAFE_HOST", raising=False)
    with pytest.raises(pg.InputError, match=cause):
        pg.load_environment(f"nemo-gym:{name}", gym=venv())


def test_a_rows_audio_is_in_its_prompt():
    for row in examples("asr_with_pc"):
        audio = pg.Audio.from_url(row["responses_create_params"]["metadata"]["audio_data"])
        assert read_request(row)[0][-1].parts[0] == audio


def test_the_model_gets_the_messages_and_tools_that_gym_would_send(tmp_path):
    """For every example row, and for a rollout whose replies follow one another."""
    files = sorted(find_gym(venv()).root.glob("resources_servers/*/data/example.jsonl"))
    lines = [line for file in files for line in file.read_bytes().splitlines() if line.strip()]
    requests, ours = [], []
    for row in map(json.loads, lines):
        raw = row.get("responses_create_params") or {}
        with suppress(ValueError):  # it is refused
            if raw.get("input") and "audio_data" not in (raw.get("metadata") or {}):
                ours.append(read_request(row))
                requests.append(raw)
    call = Message("assistant", "So.", (ToolCall("c", "f", "{}"),), reasoning="Four.")
    said = ["<think></think>", "<think>One.</think><think>Two.</think>", "Well. "]
    replies = [*(Message("assistant", text) for text in said), call]
    for count in range(2, len(replies) + 1):
        output = write_response([Turn(None, (), r) for r in replies[:count]], (), tokens=False)
        requests.append({"input": [{"role": "user", "content": "Q"}, *output["output"]]})
        joined = with_replies_joined([Message("user", "Q"), *replies[:count]])
        ours.append((joined, read_request({"responses_create_params": requests[-1]})[1]))
    (given := tmp_path / "requests.json").write_text(json.dumps(requests))
    program = Path(__file__).parent / "nemo_gym_peer" / "chat_requests.py"
    words = [find_gym(venv()).python, program, given, tmp_path / "sent.json"]
    run(words, timeout=300, env=clean_env(tmp_path), cwd=tmp_path)
    pairs = zip(ours, json.loads((tmp_path / "sent.json").read_text()), strict=True)
    compared = [(mine, theirs) for mine, theirs in pairs if "error" not in theirs]
    assert len(compared) > 400 and compared[-1][0] is ours[-1]
    for (messages, request), theirs in compared:
        assert list(messages) == list(map(chat.read_message, theirs["messages"]))
        sent = chat.write_request("m", messages, request.tools, controls=request.controls)
        for name in ("tools", "reasoning_effort", "response_format"):
            assert sent.get(name) == theirs.get(name)
    print(len(compared), "of", len(ours))


def test_a_benchmarks_template_gives_the_prompt_that_gym_renders(tmp_path):
    gym, rows, theirs = find_gym(venv()), tmp_path / "rows.jsonl", tmp_path / "theirs.jsonl"
    rows.write_text(json.dumps({"question": "What is {1} + 1?", "expected_answer": "2"}) + "\n")
    datasets = read_plan(gym, "aime24", None, None).datasets
    (template,) = {each.get("prompt_config") for each in datasets.entries} - {None}
    render = "import sys, nemo_gym.prompt as p; p.materialize_prompts(*sys.argv[1:])"
    words = [gym.python, "-c", render, rows, template, theirs]
    run(words, timeout=600, env=clean_env(tmp_path), cwd=tmp_path)
    (task,) = datasets.given(rows)
    request = json.loads(theirs.read_text())["responses_create_params"]
    assert task.data["responses_create_params"] == request
    assert list(task.messages) == responses.read_conversation(request)
