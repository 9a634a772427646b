"""`export ENV --format verifiers` without verifiers. compat/ runs the real one."""

import asyncio
import json
import tomllib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

import pentagym as pg
from pentagym.bridges.pipes import Problem
from pentagym.bridges.verifiers import hosting
from pentagym.bridges.verifiers.export import write

ENVIRONMENTS = """
import aiohttp
import pentagym as pg

def plain(answer: str = "SECRET-ANSWER", max_tokens: int = 9, judge_api_key: str = ""):
    tasks = [{"prompt": "Say it", "answer": answer}]
    return pg.Environment(tasks, reward=lambda r: 1 / len(r.reply or "...."), max_tokens=max_tokens)

def stopping():
    async def harness(episode):
        async with episode.connect() as link, aiohttp.ClientSession() as http:
            body = {"messages": [{"role": "user", "content": "Say it"}], "stop": ["b"]}
            url = f"{link.base_url}/chat/completions"
            (await http.post(url, json=body, headers={"x-api-key": link.api_key})).close()
    return pg.Environment(["Say it"], harness=harness, reward=lambda r: len(r.reply))

def broken():
    return pg.Environment(["Say it"], reward=lambda rollout: {}["grader"])

def down():
    def reward(rollout):
        raise pg.Failure("no grader")
    return pg.Environment(["Say it"], reward=reward)

def using_up():
    tasks = [{"prompt": "Say it", "left": [1, 2]}]
    return pg.Environment(tasks, reward=lambda rollout: rollout.task.data["left"].pop())

def leaky():
    return pg.Environment(["Say it"], eval_tasks=["Say it"], reward=lambda rollout: 1)

def ranked(rollout):
    return 0

ranked.needs_group = True
grouped = pg.Environment(["Say it"], reward=ranked)
ODD = 'a "b"\\n\\x7f\\U0001f600'
held = pg.Environment(["Train"], eval_tasks=["Test"], reward=lambda rollout: 1)
mixed = pg.mix({ODD: plain(), "held": held}, weights={ODD: 3})
"""
REPLY = 200, {"choices": [{"message": {"content": "ab"}, "finish_reason": "stop"}]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUDGE_KEY", "0123456789abcdef")
    monkeypatch.setattr(hosting.random, "uniform", lambda *_: 0)
    (tmp_path / "My envs.py").write_text(ENVIRONMENTS)
    return tmp_path


def error(status, message):
    return status, {"error": {"message": message}}


def hosted(folder, name, replies, times=1, renders=True, **changed):
    """Export, then run the task as the package would. Returns the result and the requests."""
    write(f"My envs.py:{name}", {}, folder / "out")
    row = json.loads((folder / "out/pentagym_out/tasks.jsonl").read_text())
    settings = json.loads((folder / "out/pentagym_out/export.json").read_text())["environment"]
    service, requests = hosting.Service(settings["address"], changed), []

    async def answer(request):
        requests.append((request.headers, await request.json()))
        status, body = replies[len(requests) - 1]
        return web.json_response(body, status=status)

    async def play():
        (app := web.Application()).router.add_post("/v1/chat/completions", answer)
        async with Server(app) as server, service.serving():
            task = row["split"], row["id"], row["digest"]
            for _ in range(times):
                result = await service.run(task, str(server.make_url("/v1")), "key", renders)
            return result

    return asyncio.run(play()), requests


def test_the_package_holds_prompts_and_no_answers(folder):
    result = write("My envs.py:plain", {"max_tokens": "5"}, None)
    assert (result.out, result.tasks) == ("pentagym-my-envs-plain", 1)
    assert "vf-eval pentagym-my-envs-plain --no-push" in result.next
    texts = {f.name: f.read_text() for f in (folder / result.out).rglob("*") if f.is_file()}
    assert "Say it" in texts["tasks.jsonl"] and "SECRET-ANSWER" not in "".join(texts.values())
    # Whatever an index holds under our name is a stranger's.
    (needed,) = tomllib.loads(texts["pyproject.toml"])["project"]["dependencies"]
    assert needed.startswith("verifiers>=")
    config = tomllib.loads(texts["prime-rl.toml"])
    assert {"trainer", "inference"} <= config.keys()  # prime-rl wants them, even if empty
    (source,) = config["orchestrator"]["train"]["source"]
    assert source["env"] == {"taskset": {"id": result.out, "split": "train"}}
    assert source["sampling"] == {"max_completion_tokens": 5}


def test_prime_rl_gets_a_mixtures_weights_limits_and_held_out_tasks(folder):
    (folder / "empty").mkdir()
    assert write("My envs.py:mixed", {}, folder / "empty").tasks == 3
    config = tomllib.loads((folder / "empty/prime-rl.toml").read_text("utf-8"))["orchestrator"]
    (odd, held), (unseen,) = config["train"]["source"], config["eval"]["source"]
    assert odd["env"]["taskset"]["part"] == 'a "b"\n\x7f\U0001f600' and odd["name"] != held["name"]
    assert (odd["ratio"], held["ratio"], "sampling" in odd, "sampling" in held) == (
        3,
        1,
        True,
        False,
    )
    assert unseen["env"]["taskset"] == {"id": "pentagym-empty", "split": "eval", "part": "held"}


@pytest.mark.parametrize(
    ("name", "arguments", "out", "message"),
    [
        ("grouped", {}, "out", "scores each one alone"),
        ("plain", {"answer": "https://me:hunter2@127.0.0.1"}, "out", "key or password"),
        ("plain", {"answer": "https://ghp123@127.0.0.1"}, "out", "key or password"),
        ("plain", {"answer": "http://127.0.0.1/?token=abc"}, "out", "key or password"),
        ("plain", {"answer": '{"api_key": "abc"}'}, "out", "key or password"),
        ("plain", {"answer": "0123456789abcdef"}, "out", "key or password"),
        ("plain", {"judge_api_key": "abc"}, "out", "key or password"),
        ("plain", {}, ".", "exists already"),
        ("plain", {}, "My envs.py", "exists already"),
        ("plain", {}, "My envs.py/out", "Cannot write"),
        ("missing", {}, "out", "has no missing"),
    ],
)
def test_a_refusal_writes_nothing(folder, name, arguments, out, message):
    with pytest.raises(pg.InputError, match=message):
        write(f"My envs.py:{name}", arguments, folder / out)
    assert [file.read_text() for file in folder.iterdir()] == [ENVIRONMENTS]


def test_a_retry_is_marked_as_one_and_nothing_else_is_sent(folder):
    result, requests = hosted(folder, "plain", [error(502, "busy"), REPLY])
    assert (result["reward"], result["error"]) == (0.5, "")
    assert [headers["x-stainless-retry-count"] for headers, _ in requests] == ["0", "1"]
    assert requests[0][1] == requests[1][1] and requests[0][1]["max_tokens"] == 9


@pytest.mark.parametrize(
    ("replies", "status", "reward"),
    [
        ([error(400, "rollout stopped: max_turns")], "out_of_turns", 0.25),
        ([error(400, "rollout stopped: max_total_tokens")], "out_of_tokens", 0.25),
        ([error(400, "rollout stopped: context_length")], "out_of_context", 0.25),
        (
            [error(400, "Prompt length (9) exceeds maximum context length (8).")],
            "out_of_context",
            0.25,
        ),
        ([error(400, "no such renderer")], "model_failed", None),
        ([error(503, "down")] * 3, "model_failed", None),
    ],
)
def test_a_limit_is_scored_and_an_error_is_not(folder, replies, status, reward):
    result, requests = hosted(folder, "plain", replies)
    assert (result["status"], result["reward"], len(requests)) == (status, reward, len(replies))
    assert bool(result["error"]) == (reward is None)


@pytest.mark.parametrize(("renders", "sent", "length"), [(True, None, 1), (False, ["b"], 2)])
def test_controls_are_emulated_only_for_the_training_client(folder, renders, sent, length):
    result, ((_, body),) = hosted(folder, "stopping", [REPLY], renders=renders)
    assert (body.get("stop"), result["reward"]) == (sent, length)


def test_a_crash_gets_the_floor(folder):
    result, _ = hosted(folder, "broken", [REPLY])
    assert (result["status"], result["reward"], result["error"]) == ("reward_failed", 0, "")


def test_an_outage_of_the_reward_is_an_error(folder):
    result, _ = hosted(folder, "down", [REPLY])
    assert result["reward"] is None and "no grader" in result["error"]


def test_a_reward_that_mostly_crashes_is_an_error(folder):
    with pytest.raises(Problem, match=r"rollouts crashed.*KeyError: 'grader'"):
        hosted(folder, "broken", [REPLY] * 51, times=51)


def test_a_rollout_that_changes_its_task_leaves_the_next_ones_alone(folder):
    assert hosted(folder, "using_up", [REPLY] * 2, times=2)[0]["reward"] == 2


def test_held_out_tasks_that_would_be_trained_on_are_refused():
    with pytest.raises(pg.InputError, match="are held-out tasks too"):
        write("My envs.py:leaky", {}, None)


def test_a_task_that_changed_after_the_export_is_refused(folder):
    with pytest.raises(Problem, match="train task 0 has changed or gone"):
        hosted(folder, "plain", [REPLY], answer="another")
