"""`accelerate launch -m pentagym ...` in two CPU processes, beside the same command in one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import folder_of

import pentagym as pg

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

ENV = """
import pentagym as pg

def low_ids(rollout):
    return sum(token < 60 for token in rollout.turns[-1].tokens.sampled_ids)

env = pg.Environment([f"task {n}" for n in range(6)], eval_tasks=["a", "b"], reward=low_ids)
"""
TRAIN = {"tasks_per_step": 3, "samples": 4, "max_tokens": 6, "lr": 1e-3, "kl": 0.1}


def launch(mode, *words, **options):
    # The launcher listens on every interface, so it gets a network that has only loopback.
    command = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
    command += ["--unshare-pid", "--proc", "/proc", "--die-with-parent"]
    command += [Path(sys.executable).with_name("accelerate"), "launch", mode, "--num_processes=2"]
    command += ["-m", "pentagym", *words, "--json"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)


def assert_same_model(one, other):
    a, b = (load_file(next((out / "model").glob("*.safetensors"))) for out in (one, other))
    torch.testing.assert_close(a, b, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("mode", "full"), [("--multi_gpu", False), ("--use_fsdp", True)])
def test_train_resumes_in_two_processes_and_ends_as_one_would(mode, full, tmp_path):
    (env := tmp_path / "env.py").write_text(ENV)
    model, one, two = folder_of("llama"), tmp_path / "one", tmp_path / "two"
    alone = pg.train(env, model, out=one, steps=4, full=full, **TRAIN)
    pg.train(env, model, out=two, steps=1, full=full, **TRAIN)
    done = launch(mode, "train", env, *["--full"] * full, model=model, out=two, steps=4, **TRAIN)
    assert done.returncode == 0, done.stderr
    assert f"2 processes on cpu ({'FSDP' if full else 'DDP'}" in done.stderr
    assert done.stderr.count("Resuming after step 1") == 1 and "Traceback" not in done.stderr
    assert json.loads(done.stdout)["reward_after"] == alone.reward_after
    assert len(list(pg.read_rollouts(two))) == len(list(pg.read_rollouts(one))) + 2
    assert_same_model(one, two)


@pytest.mark.parametrize(("mode", "full"), [("--multi_gpu", True), ("--use_fsdp", False)])
def test_sft_gives_the_model_of_one_process(mode, full, tmp_path):
    env = pg.Environment([f"task {n}" * (1 + n % 3) for n in range(40)], reward=lambda rollout: 1)
    run = pg.evaluate(env, pg.ScriptedModel(["Done."]), out=tmp_path / "run").out
    options = {"model": folder_of("llama"), "steps": 3, "lr": 1e-3}
    alone = pg.sft(run, out=tmp_path / "one", full=full, **options)
    done = launch(mode, "sft", run, *["--full"] * full, out=tmp_path / "two", **options)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["loss_after"] == pytest.approx(alone.loss_after, rel=1e-4)
    assert_same_model(tmp_path / "one", tmp_path / "two")


def test_bad_input_is_said_once_and_ends_the_launch(tmp_path):
    done = launch("--multi_gpu", "sft", tmp_path / "absent", model=folder_of("llama"))
    assert done.returncode and "absent" in json.loads(done.stdout)["error"]
