"""The whole of it in separate processes: overlap, Ray's workers, and a server that is killed."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_models import folder_of

import pentagym as pg
from bench.common import ROOT

pytest.importorskip("ray")

STEPS = 20
ENV = """
import asyncio, os, pathlib
import pentagym as pg

MARKS = pathlib.Path(__file__).parent

async def harness(episode):
    reply = await episode.chat(episode.task.messages)
    if episode.task.id == "0":
        try:
            await asyncio.sleep(3600)
        finally:
            (MARKS / "stopped").touch()
    await episode.chat([*episode.task.messages, reply, pg.Message("user", "more")])

def low_ids(rollout):
    ids = [i for turn in rollout.turns for i in turn.tokens.sampled_ids]
    parts = {"pid": os.getpid(), "stopped": (MARKS / "stopped").exists()}
    return pg.Score(-sum(ids) / len(ids) / 300, parts)

tasks = [f"task {n}" for n in range(9)]
held_out = [{"id": f"held {n}", "prompt": f"task {n}"} for n in range(10, 26)]
env = pg.Environment(tasks, eval_tasks=held_out, harness=harness, reward=low_ids)
"""


def start_server(port):
    command = [sys.executable, ROOT / "tests/inference_server.py", folder_of("llama"), "vllm", port]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    with process.stdout:
        assert process.stdout.readline() == "ready\n"
    return process


def test_training_on_ray_waits_out_a_killed_server_and_learns(tmp_path):
    (tmp_path / "env.py").write_text(ENV)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    out, servers = tmp_path / "run", [start_server(port)]
    command = [sys.executable, "-m", "pentagym", "train", tmp_path / "env.py", "--out", out]
    command += ["--model", folder_of("llama"), "--base-url", f"http://127.0.0.1:{port}"]
    command += f"--steps {STEPS} --tasks-per-step 3 --samples 16 --max-tokens 2 --lr 1e-2".split()
    command += ["--overlap", "--max-staleness", "2", "--json", "--ray"]
    try:
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(
                subprocess.run, command, capture_output=True, text=True, timeout=900
            )
            while not running.done() and not list(out.glob("checkpoints/step-*")):
                time.sleep(0.05)
            servers[0].kill()
            servers[0].wait()
            time.sleep(3)
            servers.append(start_server(port))
            done = running.result()
    finally:
        for server in servers:
            server.kill()
            server.wait()
    assert done.returncode == 0, done.stderr
    assert "is down" in done.stderr and "is back after" in done.stderr
    result = json.loads(done.stdout)
    assert result["reward_after"] > result["reward_before"] + 0.1
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["failed"] for row in rows] == [0] * STEPS
    assert max(row["staleness"] for row in rows) <= 2 and any(row["stale_groups"] for row in rows)
    rollouts = list(pg.read_rollouts(out))
    assert {rollout.task.id for rollout in rollouts if rollout.reward is None} == {"0"}
    parts = [rollout.score.parts for rollout in rollouts if rollout.score]
    assert len({part["pid"] for part in parts}) >= min(2, len(os.sched_getaffinity(0)))
    assert any(part["stopped"] for part in parts), "a rollout that was given up went on running"
