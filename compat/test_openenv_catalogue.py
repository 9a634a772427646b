"""Environments of OpenEnv's repository, started from their folders, against its own client.

OPENENV_CHECKOUT names a checkout of huggingface/OpenEnv.
"""

import json
import math
import os
import re
import sys
from pathlib import Path

import pytest

import pentagym as pg
from bench.common import run
from compat.openenv_peer import catalogue_policies
from pentagym.bridges.openenv.launcher import Package
from pentagym.system import shared_venvs

CHECKOUT = Path(os.environ.get("OPENENV_CHECKOUT", "")).absolute()
pytestmark = pytest.mark.skipif(
    not (CHECKOUT / "envs").is_dir(), reason="OPENENV_CHECKOUT is not set"
)

# For each task, the number of resets that go before its own in the session.
JOBS = {
    "reasoning_gym_env": {"tasks": [1, 2, 3, 4, 5, 7], "max_turns": 30},
    "wildfire_env": {"tasks": [1, 2, 3, 4], "max_turns": 30},
    "grid_world_env": {"tasks": [0] * 4, "max_turns": 30},
    "connect4_env": {"tasks": [0] * 3, "max_turns": 30},
    "maze_env": {"tasks": [0] * 3, "max_turns": 30},
}


@pytest.fixture(scope="module")
def their_rewards(request):
    """Only for the environments whose tests were selected."""
    jobs = {n: JOBS[n] for n in JOBS if any(f"[{n}]" in i.name for i in request.session.items)}
    needs = {line for name in JOBS for line in Package(CHECKOUT / "envs" / name).requirements()}
    venv = shared_venvs.create("openenv-all", sys.executable, sorted(needs), similar=["openenv-*"])
    env = {"PYTHONPATH": f"{CHECKOUT}/src:{CHECKOUT}/envs", "HF_HUB_OFFLINE": "1"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
    env["PATH"] = os.defpath
    program = Path(catalogue_policies.__file__).with_name("catalogue.py")
    command = [venv / "bin/python", program, json.dumps(jobs)]
    return json.loads(run(command, timeout=1800, env=env).stdout.splitlines()[-1])


def scripted(name):
    def script(messages):
        task, first = re.fullmatch(r"Task (\d+)\.\n\n(.*)", messages[0].content, re.S).groups()
        text = messages[-1].content if len(messages) > 1 else first
        observation = json.loads(text) if text.startswith("{") else {"question": text}
        action = getattr(catalogue_policies, name)(observation, len(messages) // 2, int(task))
        return {"name": "act", "arguments": action}

    return pg.ScriptedModel(script)


@pytest.mark.parametrize("name", JOBS)
def test_our_rewards_are_the_returns_that_their_client_gets(
    name, their_rewards, tmp_path, monkeypatch
):
    """The environment's own tasks, with a prompt that tells the policy how to play each."""
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "1")  # for reasoning-gym; the replies are scripted
    job = JOBS[name]
    env = pg.load_environment(f"openenv:{CHECKOUT}/envs/{name}", max_turns=job["max_turns"])
    own = list(env.tasks)
    counts = len(own), len(list(env.eval_tasks or ()))
    assert counts == ((100, 20) if any(job["tasks"]) else (1, 0))
    tasks = [pg.Task(f"Task {n}.", data=own[n % len(own)].data) for n in range(len(job["tasks"]))]
    pg.evaluate(env, scripted(name), tasks=tasks, out=tmp_path, limits=pg.Limits(max_failures=1))
    ours = [r.reward for r in sorted(pg.read_rollouts(tmp_path), key=lambda r: r.task.id)]
    assert ours == [math.fsum(steps) for steps in their_rewards[name]]
    assert len(set(ours)) > 1


def test_a_screen_reaches_the_model_as_an_image(tmp_path):
    env = pg.load_environment(f"openenv:{CHECKOUT}/envs/atari_env", max_turns=2, seeds=1)
    model = pg.ScriptedModel([{"name": "act", "arguments": {"action_id": 0}}] * 2)
    pg.evaluate(env, model, out=tmp_path, split="train")
    (rollout,) = pg.read_rollouts(tmp_path)
    shown = [turn.inputs[-1] for turn in rollout.turns]
    assert [(i.width, i.height) for message in shown for i in message.images] == [(160, 210)] * 2
    assert all(len(message.content) < 200 for message in shown) and rollout.reward == 0


def test_an_answer_in_a_text_reply_is_paid(tmp_path, monkeypatch):
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "1")
    env = pg.load_environment(f"openenv:{CHECKOUT}/envs/reasoning_gym_env", seeds=1)

    def script(messages):
        return catalogue_policies.reasoning_gym_env({"question": messages[0].content}, 0, 0)[
            "answer"
        ]

    pg.evaluate(env, pg.ScriptedModel(script), out=tmp_path, split="train")
    assert [rollout.reward for rollout in pg.read_rollouts(tmp_path)] == [1]
