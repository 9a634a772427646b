"""`--backend tinker` against SkyRL's real server, from environments that have no torch."""

import json
import math
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from statistics import correlation, fmean

import openai
import peft
import pytest
import torch
import transformers

import pentagym as pg
from bench.common import ROOT, run
from compat.llama_server import free_port
from compat.skyrl_server import Server
from compat.trainer_model import SMOL
from compat.trainer_peers import QUIET, python_of
from pentagym.trainer.sequences import common_length

ENV = ROOT / "examples/trainers/one_word.py"
KEY = "tml-5d1e8b7a9c3f2046"
STEPS = 6
RL = ["--backend", "tinker", "--tasks-per-step", "4", "--samples", "8", "--lr", "1e-3"]
TIMEOUT = 3600
# The server's logprobs are in bf16, so multiples of 1/8, and its layers round differently by CPU.
ROUNDING = 3 / 8


@pytest.fixture(scope="module")
def skyrl(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("skyrl"))
    yield server
    server.kill()


@pytest.fixture
def server(skyrl):
    return skyrl.running()


def variables(server):
    """With the URL always set, no command can reach the hosted service."""
    own = {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    return os.environ | QUIET | own


def command(*words, client="tinker"):
    return [python_of(client).with_name("pentagym"), *map(str, words)]


def pentagym(server, *words, client="tinker"):
    done = run(command(*words, "--json", client=client), timeout=TIMEOUT, env=variables(server))
    return json.loads(done.stdout), done.stderr


@contextmanager
def started(server, log, *words):
    with log.open("w") as output:
        process = subprocess.Popen(
            command(*words), stdout=output, stderr=output, env=variables(server)
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, process, log):
    while not condition():
        assert process.poll() is None, log.read_text()
        time.sleep(0.2)


def metrics(out):
    path = out / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, lines))


def asking(thing):
    return [{"role": "system", "content": "Name the colour."}, {"role": "user", "content": thing}]


def replies(out):
    return {r.task.id: r.turns[0].tokens for r in pg.read_rollouts(out)}


@pytest.fixture(scope="module")
def trained(skyrl, tmp_path_factory):
    """A GRPO run whose client was killed, with an update that its checkpoint does not have."""
    server, folder = skyrl.running(), tmp_path_factory.mktemp("rl")
    out, log = folder / "run", folder / "killed.log"
    words = ["train", ENV, "--model", SMOL, "--out", out, "--steps", STEPS, *RL]

    def saved():
        latest = out / "checkpoints/latest.json"
        return json.loads(latest.read_text()) if latest.exists() else {"step": STEPS}

    with started(server, log, *words) as process:
        wait_until(lambda: len(metrics(out)) > saved()["step"], process, log)
    assert process.returncode == -signal.SIGKILL
    checkpoint, killed = saved(), metrics(out)
    result, said = pentagym(server, *words)
    return {"out": out, "killed": killed, "checkpoint": checkpoint, "result": result, "said": said}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """An agent that names each thing's colour."""
    path = tmp_path_factory.mktemp("logs") / "logs.jsonl"
    env = pg.load_environment(str(ENV))
    with path.open("w") as lines:
        for task in [*env.tasks, *env.eval_tasks]:
            messages = [*asking(task.prompt), {"role": "assistant", "content": task.answer}]
            print(json.dumps({"messages": messages}), file=lines)
    return path


@pytest.mark.parametrize("client", ["tinker", "tinker-newest"])
def test_the_client_has_no_torch(client):
    found = run([python_of(client), "-c", "import torch"], timeout=60, check=False)
    assert "No module named 'torch'" in found.stderr


def test_grpo_raises_the_held_out_reward_by_30_points(trained):
    result, rows = trained["result"], metrics(trained["out"])
    print(result, [row["logprob_gap"] for row in rows])
    assert result["reward_after"] >= result["reward_before"] + 0.3
    assert fmean(row["logprob_gap"] for row in rows if row["logprob_gap"] is not None) < 0.1
    files = (path for path in trained["out"].parent.rglob("*") if path.is_file())
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def test_a_killed_client_resumes_and_repeats_no_update(server, trained):
    out, checkpoint = trained["out"], trained["checkpoint"]
    assert f"Resuming after step {checkpoint['step']}." in trained["said"]
    assert [row["step"] for row in metrics(out)] == list(range(1, STEPS + 1))
    # With the same weights and seeds, a step that is taken again samples what it did before.
    for first, again in zip(trained["killed"], metrics(out), strict=False):
        assert again["reward"] == first["reward"]
        assert again["entropy"] == pytest.approx(first["entropy"], rel=0.02)
    last = json.loads((out / "checkpoints/latest.json").read_text())
    assert last["version"] == sum(row.get("loss") is not None for row in metrics(out))
    with closing(sqlite3.connect(server.folder / "tinker.db")) as database:
        query = "SELECT request_type, COUNT(*) FROM futures WHERE model_id = ? GROUP BY 1"
        sent = dict(database.execute(query, [last["state"].split("/")[2]]))
    since = last["version"] - checkpoint["version"]
    assert (sent["LOAD_WEIGHTS"], sent["FORWARD_BACKWARD"], sent["OPTIM_STEP"]) == (1, since, since)


@pytest.mark.parametrize("client", ["tinker", "tinker-newest"])
def test_the_downloaded_adapter_gives_the_greedy_replies(server, trained, tmp_path, client):
    adapter, greedy = tmp_path / "adapter", ["--temperature", "0"]
    words = ["eval", ENV, "--model", trained["out"] / "model", *greedy, "--out", tmp_path / "there"]
    summary, _ = pentagym(server, *words, client=client)
    assert summary["mean_reward"] == trained["result"]["reward_after"]
    words = ["export", trained["out"] / "model", "--format", "adapter", "--out", adapter]
    pentagym(server, *words, client=client)
    pg.evaluate(pg.load_environment(str(ENV)), adapter, temperature=0, out=tmp_path / "here")
    there, here = replies(tmp_path / "there"), replies(tmp_path / "here")
    parted = [
        (there[id], own) for id, own in here.items() if own.sampled_ids != there[id].sampled_ids
    ]
    assert here.keys() == there.keys() and len(parted) <= 2
    for theirs, own in parted:  # only where two tokens are about equally likely
        at = common_length(list(theirs.sampled_ids), list(own.sampled_ids))
        assert own.logprobs[at] < math.log(0.6)
        assert theirs.logprobs[at] == pytest.approx(own.logprobs[at], abs=ROUNDING)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    weights = dict(peft.PeftModel.from_pretrained(base, adapter).named_parameters())
    assert sum(bool(w.any()) for name, w in weights.items() if "lora_B" in name) == 30 * 7


@pytest.mark.parametrize("loss", ["sft", "grpo"])
def test_one_update_is_that_of_the_local_back_end(server, loss):
    def update(python, backend, *sampled):
        words = [python, ROOT / "compat/tinker_probe.py", backend, loss, *sampled]
        found = json.loads(run(words, timeout=TIMEOUT, env=variables(server)).stdout)
        return found | {
            "moves": [b - a for a, b in zip(*map(found.get, ("before", "after")), strict=True)]
        }

    here = update(sys.executable, "local")
    there = update(python_of("tinker"), "tinker", json.dumps(here["before"]))
    print(there, here)
    assert there["loss"] == pytest.approx(here["loss"], rel=0.02, abs=1 / 16)
    assert there["before"] == pytest.approx(here["before"], rel=0.05, abs=ROUNDING)
    assert correlation(there["moves"], here["moves"]) > 0.9
    pairs = zip(there["moves"], here["moves"], strict=True)
    clear = [a * b > 0 for a, b in pairs if abs(a) > ROUNDING]
    assert len(clear) >= 5 and all(clear)
    # The two draw their adapters differently, so only each one's own norms can be compared.
    assert there["norms"][0] == pytest.approx(there["norms"][1], rel=0.03)


@pytest.mark.parametrize("client", ["tinker", "tinker-newest"])
def test_sft_lowers_the_held_out_loss(server, logs, tmp_path, client):
    imported = pg.import_traces(logs, out=tmp_path / "logs").out
    words = ["sft", imported, "--model", SMOL, "--backend", "tinker", "--out", tmp_path / "sft"]
    result, _ = pentagym(server, *words, "--steps", 4, "--batch-size", 8, client=client)
    print(result)
    assert result["loss_after"] < result["loss_before"] / 2


def test_overlap_and_a_kl_term(server, tmp_path):
    words = ["train", ENV, "--model", SMOL, "--out", tmp_path, "--steps", 3, "--eval-limit", 16]
    pentagym(server, *words, *RL, "--overlap", "--max-staleness", 2, "--kl", 0.05)
    rows = metrics(tmp_path)
    print(rows)
    assert any(row.get("stale_tokens") for row in rows) and rows[-1]["kl"] > rows[0]["kl"]


def test_distill_ends_with_a_report_and_a_model_to_hand_over_to(server, logs, tmp_path):
    out = tmp_path / "small"
    words = ["distill", logs, "--model", SMOL, "--backend", "tinker", "--backend-url", server.url]
    words += ["--sft-steps", 6, "--batch-size", 8, "--steps", 0, "--max-tokens", 4, "--out", out]
    result, said = pentagym(server, *words, "--backend-price", "100,200,300", "--margin", 0.4)
    print(said)
    assert re.search(r"Billable +.*trained tokens, costing about", said)
    assert result["best"] == "SFT" and result["validation"]["SFT"] > result["validation"]["base"]
    assert "<html" in (out / "report.html").read_text()
    # Nothing listens for the fallback, so only the small model can answer.
    words = ["gateway", "--model", out, "--port", 0, "--json", "--audit", 0, "--fallback", "large"]
    words += ["--fallback-base-url", f"http://127.0.0.1:{free_port()}/v1"]
    with started(server, log := tmp_path / "gateway.log", *words) as process:
        wait_until(lambda: re.search(r"(?ms)^\{.*\}$", log.read_text()), process, log)
        found = json.loads(re.search(r"(?ms)^\{.*\}$", log.read_text())[0])
        agent = openai.OpenAI(base_url=f"{found['url']}/v1", api_key=found["key"])
        reply = agent.chat.completions.create(model="large", messages=asking("green lamp"))
    assert reply.choices[0].message.content == "green"


@pytest.mark.parametrize("fault", ["hangs", "is killed"])
def test_a_server_that_fails_stops_the_run_within_two_minutes(server, tmp_path, fault):
    out, log = tmp_path / "run", tmp_path / "log"
    words = ["train", ENV, "--model", SMOL, "--out", out, "--steps", 100, "--eval-limit", 16, *RL]
    with started(server, log, *words) as process:
        wait_until(lambda: metrics(out), process, log)
        os.killpg(server.process.pid, signal.SIGSTOP if fault == "hangs" else signal.SIGKILL)
        began = time.monotonic()
        try:
            assert process.wait(120) == 1
        finally:
            server.kill() if fault == "is killed" else os.killpg(server.process.pid, signal.SIGCONT)
    print(time.monotonic() - began, log.read_text())
    assert f"{server.url} has not answered" in log.read_text()
