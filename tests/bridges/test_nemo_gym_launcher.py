"""`nemo-gym:NAME`, from a small checkout of our own with Gym's layout. compat/ has the real one."""

import base64
import gc
import io
import json
import os
import pickle
import sys
import wave
from pathlib import Path

import PIL.Image
import pytest
import yaml

import pentagym as pg
from pentagym.bridges import nemo_gym
from pentagym.bridges.nemo_gym import config
from pentagym.bridges.nemo_gym.installation import find_gym, requirements_of, with_requirements
from pentagym.bridges.nemo_gym.rows import Datasets
from pentagym.bridges.nemo_gym.transcript import write_inputs
from pentagym.core.errors import LimitReached
from pentagym.core.status import Status
from pentagym.system import install

PACKAGE = {
    "omegaconf.py": """
import types
DictConfig, ListConfig = dict, list
OmegaConf = types.SimpleNamespace(create=dict)
errors = types.SimpleNamespace(OmegaConfBaseException=KeyError)
""",
    "nemo_gym/__init__.py": "",
    "nemo_gym/openai_utils.py": """
class NeMoGymResponse:
    def model_validate(body):
        if "unreadable" in str(body):
            raise ValueError("1 validation error")
""",
    "nemo_gym/global_config.py": """
import functools, json, os
GlobalConfigDictParserConfig = dict

class GlobalConfigDictParser:
    def parse(self, options):
        (path,) = options["initial_global_config_dict"]["config_paths"]
        self.raise_on_missing_values(json.load(open(path)))

    def raise_on_missing_values(self, config): ...

@functools.cache
def get_global_config_dict():
    return json.loads(os.environ["NEMO_GYM_CONFIG_DICT"])
""",
    "nemo_gym/server_utils.py": """
import asyncio, concurrent.futures, json, types, urllib.request

POOL = concurrent.futures.ThreadPoolExecutor(64)  # a call to itself holds a thread

async def request(method, url, headers, body):
    def post():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers))
        except urllib.error.HTTPError as error:
            return error

    reply = await asyncio.wrap_future(POOL.submit(post))
    text = await asyncio.to_thread(lambda: reply.read().decode())
    return types.SimpleNamespace(status=reply.status, text=lambda: asyncio.sleep(0, text))
""",
    "resources_servers/quiz/requirements.txt": "-e nemo-gym[dev] @ ../../\nuvicorn  # is there\n",
    "resources_servers/quiz/app.py": """
import json, os, ray, uvicorn
from nemo_gym.global_config import get_global_config_dict
from nemo_gym.server_utils import request

CONFIG = get_global_config_dict()
SETTINGS = CONFIG[os.environ["NEMO_GYM_CONFIG_PATH"]]["resources_servers"]["quiz"]
assert "outside" in ray.__file__
assert not [name for name in os.environ if name.startswith("POLICY")]
if "fail" in SETTINGS:
    raise OSError(SETTINGS["fail"])
ray.init()

@ray.remote(num_cpus=1)
def same(a, b):
    return a == b

async def verify(row):
    said = row["response"]["output"][-1]["content"][0]["text"]
    assert said != "crash"
    if "judge_model_server" not in SETTINGS:
        return await same.remote(said, row["expected_answer"])
    (place,) = CONFIG["grader"]["responses_api_models"].values()
    url = "http://{host}:{port}/v1/responses".format(**place)
    return '"yes"' in await (await request("POST", url, body={"input": said})).text()

async def app(scope, receive, send):
    if scope["type"] == "http":
        row = json.loads((await receive())["body"])
        reward = float(scope["path"] == "/verify" and await verify(row))
        body = {"reward": reward, "reward_components": {"pid": os.getpid()}}
        await send({"type": "http.response.start", "status": row.get("status", 200)})
        await send({"type": "http.response.body", "body": json.dumps(body).encode()})

if __name__ == "__main__":
    uvicorn.run(app, host="a-host-that-must-not-be-used", workers=4)
""",
    "responses_api_agents/finance_agent/requirements.txt": "",
    "responses_api_agents/finance_agent/app.py": """
import json, os, uvicorn
from nemo_gym.global_config import get_global_config_dict
from nemo_gym.server_utils import request

CONFIG = get_global_config_dict()
(SETTINGS,) = CONFIG[os.environ["NEMO_GYM_CONFIG_PATH"]]["responses_api_agents"].values()

async def post(server, path, body):
    (place,) = CONFIG[SETTINGS[server]["name"]][SETTINGS[server]["type"]].values()
    reply = await request("POST", "http://{host}:{port}".format(**place) + path, body=body)
    assert reply.status == 200
    return json.loads(await reply.text())

async def app(scope, receive, send):
    row = json.loads((await receive())["body"])
    try:
        assert not SETTINGS.get("max_time_seconds")
        for _ in range(SETTINGS.get("max_steps", 1)):
            response = await post("model_server", "/v1/responses", row["responses_create_params"])
            row["responses_create_params"]["temperature"] = 0.5
        result = await post("resources_server", "/verify", row | {"response": response})
        result["response"] = {"metadata": {"stop_reason": row["stop_reason"]}}
    except Exception:  # as the real one does
        result = {"reward": 0.0, "response": {"id": "error"}}
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(result).encode()})

uvicorn.run(app)
""",
    "pyproject.toml": "",
    "prompts/ask.yaml": "system: Be brief.\nuser: '{question} {{Think}}'\n",
    ".venv/bin/python": f'#!/bin/sh\nexec "{sys.executable}" "$@"\n',
}
EXAMPLES = "resources_servers/quiz/data/example.jsonl"
JUDGED = {"judge_model_server": {"type": "responses_api_models", "name": "grader"}}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_rows(path, *rows):
    write(path, "".join(json.dumps(row) + "\n" for row in rows))


def asking(text, answer="4", **request):
    request = {"input": text} | request
    return {"id": 1, "responses_create_params": request, "expected_answer": answer}


def config_of(agent="simple_agent", datasets=(), **settings):
    uses = {"resources_server": {"type": "resources_servers", "name": "q"}, "datasets": datasets}
    return {
        "q": {"resources_servers": {"quiz": {"entrypoint": "app.py"} | settings}},
        "q_agent": {"responses_api_agents": {agent: uses}},
    }


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    root = tmp_path / "Gym"
    for name, text in PACKAGE.items():
        write(root / name, text)
    (root / ".venv/bin/python").chmod(0o755)
    write_rows(root / EXAMPLES, asking("2+2?"), asking("2+3?", "5"))
    monkeypatch.setenv("POLICY_API_KEY", "not-for-the-server")
    return root


@pytest.fixture
def load(checkout):
    def load(merged, **arguments):
        write(checkout / "resources_servers/quiz/configs/quiz.yaml", json.dumps(merged))
        return pg.load_environment("nemo-gym:quiz", gym=checkout, **arguments)

    return load


def run(env, out, script="4"):
    pg.evaluate(env, pg.ScriptedModel(script), out=out, limits=pg.Limits(max_failures=1))
    return sorted(pg.read_rollouts(out), key=lambda rollout: int(rollout.task.id))


def test_a_name_leads_to_rewards_and_the_server_ends_with_its_environment(load, tmp_path, caplog):
    env = pickle.loads(pickle.dumps(load(config_of())))
    rollouts = run(env, tmp_path / "run")
    assert [rollout.reward for rollout in rollouts] == [1, 0]
    assert "example rows" in caplog.text
    os.kill(pid := int(rollouts[0].score.parts["pid"]), 0)
    del env
    gc.collect()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_the_judge_is_ours_and_its_failure_is_no_zero(load, checkout, tmp_path, monkeypatch):
    def judge(messages):
        if messages[-1].content == "down":
            raise pg.Failure("The judge is down.")
        return "yes" if messages[-1].content == "4" else "no"

    with pytest.raises(pg.InputError, match="needs a judge"):
        load(config_of(**JUDGED))
    write_rows(checkout / EXAMPLES, *map(asking, ("4", "5", "down")))
    monkeypatch.setattr(nemo_gym, "open_judge", lambda *given: pg.ScriptedModel(judge))
    env = load(config_of(**JUDGED), judge="j")
    right, wrong, lost = run(env, tmp_path / "run", lambda messages: messages[-1].content)
    assert (right.reward, wrong.reward, lost.reward, lost.crashed) == (1, 0, None, False)
    assert "The judge is down" in lost.error and env.reward.uses_model


def test_an_agents_own_code_runs_and_what_it_hides_is_no_zero(
    load, checkout, tmp_path, monkeypatch
):
    def judge(messages):
        if messages[-1].content == "down":
            raise pg.Failure("The judge is down.")
        return "yes" if messages[-1].content == "4" else '<think>"yes"?</think>no'

    def policy(messages):
        if messages[-1].content == "outage":
            raise pg.Failure("The policy is down.")
        if messages[-1].content == "too long":
            raise LimitReached(Status.OUT_OF_CONTEXT)
        return messages[-1].content

    said = ("4", "<think>5</think>4", "5", "down", "outage", "crash", "too long")
    rows = [asking(text) | {"stop_reason": "done_tool"} for text in (*said, "unreadable")]
    # /verify refuses the request; a tool's outage ends the loop; the agent raises.
    rows += [rows[0] | {"status": 422}, rows[0] | {"stop_reason": "error"}, asking("4")]
    write_rows(checkout / EXAMPLES, *rows)
    monkeypatch.setattr(nemo_gym, "open_judge", lambda *given: pg.ScriptedModel(judge))
    merged = config_of("finance_agent", **JUDGED)
    merged["q_agent"]["responses_api_agents"]["finance_agent"]["max_time_seconds"] = 3600
    results = run(load(merged, judge="j", max_turns=2), tmp_path / "run", policy)
    rollouts, hidden = results[: len(said)], results[len(said) :]
    causes = "cannot read the policy's", "/verify failed", "ended on an error", "ended on an error"
    for rollout, cause in zip(hidden, causes, strict=True):
        assert (rollout.reward, rollout.crashed) == (None, False) and cause in rollout.error
    assert [r.reward for r in rollouts] == [1, 1, 0, None, None, None, 0]
    assert [r.crashed for r in rollouts] == [text == "crash" for text in said]
    assert len(rollouts[0].turns) == 2 and rollouts[-1].status == "out_of_context"
    assert "judge is down" in rollouts[3].error and "policy is down" in rollouts[4].error


def test_tasks_get_the_template_and_thinking_is_no_part_of_the_answer(load, checkout, tmp_path):
    entry = {"type": "benchmark", "jsonl_fpath": "b.jsonl", "prompt_config": "prompts/ask.yaml"}
    write_rows(tmp_path / "mine.jsonl", {"question": "2+2?", "expected_answer": "4"})
    env, model = load(config_of(datasets=[entry])), pg.ScriptedModel("<think>5?</think>4")
    pg.evaluate(env, model, tasks=tmp_path / "mine.jsonl", out=tmp_path / "run")
    (rollout,) = pg.read_rollouts(tmp_path / "run")
    assert (rollout.turns[0].inputs[-1].content, rollout.reward) == ("2+2? {Think}", 1)


@pytest.mark.parametrize(
    ("merged", "cause"),
    [
        (config_of("search_agent"), "Gym's search_agent"),
        (config_of(search_api_key=""), "needs a value for search_api_key"),
        (config_of(fail="search_api_key Field required"), "needs a value for search_api_key"),
        (config_of(num_rollouts_per_prompt=16), "a group of rollouts"),
        (config_of(fail="No data."), "failed as it started: OSError: No data.$"),
    ],
)
def test_a_server_that_cannot_give_gyms_rewards_is_refused(merged, cause, load):
    with pytest.raises(pg.InputError, match=cause):
        load(merged)


def test_a_template_fills_the_rows_and_a_benchmark_is_held_out(checkout):
    entry = {"type": "benchmark", "jsonl_fpath": "b.jsonl", "prompt_config": "prompts/ask.yaml"}
    datasets = Datasets("sums", [entry], [checkout])
    with pytest.raises(config.Lacks, match="gym eval prepare --benchmark sums"):
        datasets.splits()[0].scan()
    write_rows(checkout / "b.jsonl", {"question": "{2}+2?", "expected_answer": "4"})
    train, held_out = datasets.splits()
    for (task,) in (held_out, datasets.given(checkout / "b.jsonl")):
        assert [m.content for m in task.messages] == ["Be brief.", "{2}+2? {Think}"]
        assert task.data["responses_create_params"]["input"][1]["content"] == "{2}+2? {Think}"
    with pytest.raises(pg.InputError, match="no training tasks"):
        train.scan()
    write_rows(checkout / "b.jsonl", {"problem": "2+2?"})
    with pytest.raises(pg.InputError, match=r"line 1: .*KeyError\('question'\)"):
        held_out.scan()


def sources_of(checkout, *rows):
    write_rows(checkout / EXAMPLES, *rows)
    datasets = Datasets("quiz", [{"type": "example", "jsonl_fpath": EXAMPLES}], [checkout])
    return datasets.splits()[0], datasets.given(checkout / EXAMPLES)


def showing(url):
    return asking([{"role": "user", "content": [{"type": "input_image", "image_url": url}]}])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asking("What is said?", metadata={"audio_path": "a.wav"}), "metadata.audio_path"),
        (showing("data:"), "image"),
        (asking("2+2?") | {"agent_ref": {"name": "b"}}, "agent b, and an earlier row is for a"),
    ],
)
def test_a_row_that_would_not_run_as_in_gym_is_refused_before_any_is_run(row, cause, checkout):
    for source in sources_of(checkout, asking("2+2?") | {"agent_ref": {"name": "a"}}, row):
        with pytest.raises(pg.InputError, match=f"line 2.*{cause}"):
            source.scan()


def test_a_rows_image_and_audio_are_in_its_prompt_and_an_image_goes_back(checkout):
    image, sound = pg.Image(PIL.Image.new("RGB", (2, 2))), io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16))
    url = f"data:audio/wav;base64,{base64.b64encode(sound.getvalue()).decode()}"
    rows = showing(image.to_url()), asking("What is said?", metadata={"audio_data": url})
    seen, heard = sources_of(checkout, *rows)[0]
    assert list(seen.messages[0].parts) == [image]
    assert list(heard.messages[0].parts) == [pg.Audio(sound.getvalue()), "What is said?"]
    assert write_inputs(seen.messages)[0]["content"][0]["image_url"] == image.to_url()


def test_a_row_may_leave_its_whole_prompt_to_the_server(checkout):
    for (task,) in sources_of(checkout, asking([])):
        assert not task.messages


def test_rows_may_name_several_agents_that_are_alike(checkout):
    write_rows(checkout / EXAMPLES, *(asking(n) | {"agent_ref": {"name": n}} for n in "ab"))
    assert len(list(Datasets("quiz", agents=("a", "b")).given(checkout / EXAMPLES))) == 2


def test_a_checkout_needs_a_python_that_runs_and_is_new_enough(checkout, tmp_path):
    (checkout / ".venv/bin/python").unlink()
    write(checkout / "pyproject.toml", '[project]\nrequires-python = ">=4"\n')
    for python, cause in [(sys.executable, "is 3"), (str(tmp_path / "none"), "cannot be run")]:
        with pytest.raises(pg.InputError, match=f"needs Python >=4, but .* {cause}"):
            find_gym(checkout).interpreter(python)


def test_a_benchmarks_own_agent_is_chosen_and_others_must_be_named():
    merged = config_of(datasets=[{"type": "example"}])
    merged["other"] = config_of("gymnasium_agent")["q_agent"]
    with pytest.raises(pg.InputError, match=r"several agents.*q_agent, other"):
        config.choose_agent(config.agents_in(merged), None, "quiz")
    assert config.choose_agent(config.agents_in(merged), "other", "quiz").kind == "gymnasium_agent"
    merged["bench"] = config_of("tool_simulation_agent", [{"type": "benchmark"}])["q_agent"]
    assert [agent.instance for agent in config.agents_in(merged)] == ["bench"]


def test_a_name_finds_one_config_or_lists_them(checkout):
    for name in ("resources_servers/quiz/configs/a", "benchmarks/sums/config"):
        write(checkout / f"{name}.yaml", yaml.safe_dump({}))
    gym = find_gym(checkout / ".venv")
    assert gym.config_file("quiz") == gym.config_file("quiz/a")
    assert gym.config_file("sums").parent.name == "sums"
    write(checkout / "resources_servers/quiz/configs/b.yaml", "")
    for name, cause in [("quiz", "quiz/a, quiz/b"), ("sumz", "Did you mean sums")]:
        with pytest.raises(pg.InputError, match=cause):
            gym.config_file(name)
    with pytest.raises(pg.InputError, match="neither a checkout"):
        find_gym(Path(checkout, "prompts"))


def test_requirements_leave_out_gym_and_keep_their_sources(checkout, tmp_path):
    assert requirements_of(checkout / "resources_servers/quiz") == ["uvicorn"]
    declared = '[project]\ndependencies = ["nemo-gym[dev]", "a>=1", "b"]\n[tool.uv.sources]\n'
    write(tmp_path / "pyproject.toml", declared + 'b = {git = "file:///b", rev = "1"}\n')
    assert requirements_of(tmp_path) == ["a>=1", "b @ git+file:///b@1"]


def test_uv_installs_what_needs_a_servers_overrides(tmp_path, monkeypatch):
    def conflict(*given):
        raise pg.InputError("No solution.")

    monkeypatch.setenv("PENTAGYM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(install, "install_packages", conflict)
    write(uv := tmp_path / "bin/uv", f'#!/bin/sh\necho "$@" > {tmp_path}/words\n')
    uv.chmod(0o755)
    monkeypatch.setenv("PATH", str(uv.parent))
    given = Path(sys.executable), "", {}, "quiz", ["a"], tmp_path
    with pytest.raises(pg.InputError, match="No solution"):
        with_requirements(*given)
    write(tmp_path / "overrides.txt", "b<2")
    write(tmp_path / "pyproject.toml", '[tool.uv.extra-build-dependencies]\na = ["c<3"]')
    assert with_requirements(*given).exists()
    words = (tmp_path / "words").read_text()
    assert f"--override={tmp_path}/overrides.txt" in words and "/builds.txt -- a" in words


@pytest.mark.parametrize("line", ["import subprocess", "def grade(reply): exec(reply)"])
def test_a_server_that_may_run_the_models_code_needs_consent(load, checkout, monkeypatch, line):
    write(checkout / "resources_servers/quiz/grading.py", line)
    monkeypatch.delenv("PENTAGYM_UNSAFE_HOST", raising=False)
    with pytest.raises(pg.InputError, match="may run what the model writes"):
        load(config_of())
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "1")
    assert load(config_of()).tasks
