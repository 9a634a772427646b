"""`distill` hands the settings of `train` and `sft` to its stages."""

import json

import pytest
from inference_server import InferenceServer
from tiny_models import folder_of
from typer.testing import CliRunner

import pentagym as pg
from pentagym.cli import app
from pentagym.core.settings import Limits
from pentagym.distill import stages
from pentagym.distill.settings import DistillSettings
from pentagym.models.servers.server import Server

SMALL = {"sft_steps": 1, "steps": 2, "tasks_per_step": 2, "samples": 3, "eval_limit": 2}
SMALL |= {"max_tokens": 3, "lora_rank": 2}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
KEY = "sk-kept-out-of-every-file"
ENV = """
import pentagym as pg

def low_ids(rollout):
    tokens = rollout.turns and rollout.turns[-1].tokens
    return 1 / (2 + sum(tokens.sampled_ids)) if tokens else 0.0

env = pg.Environment([f"task {n}" for n in range(40)], reward=low_ids)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stages, "check", lambda *_, **__: type("Report", (), {"findings": []}))
    chats = (zip(("user", "assistant"), (f"task {n}", "ok"), strict=True) for n in range(40))
    rows = ({"messages": [{"role": r, "content": text} for r, text in chat]} for chat in chats)
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "env.py").write_text(ENV)


def distill(**options):
    return pg.distill("logs.jsonl", folder_of("llama"), out="run", **SMALL | options)


def command(*flags):
    words = ["distill", "logs.jsonl", f"--model={folder_of('llama')}", "--out=run"]
    return CliRunner().invoke(app, [*words, *FLAGS, *flags])


def stored(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_flags_reach_rl_and_must_be_repeated_to_resume(tmp_path):
    flags = ["--env=env.py", "--algorithm=rloo", "--entropy=0.01", "--temperature=0.8", "--full"]
    flags += ["--overlap", "--max-staleness=2", "--eval-every=1", "--retire-after=0"]
    flags += ["--concurrency=5"]
    done = command(*flags, "--kl=0.1", "--log=tensorboard")
    assert done.exit_code == 0, done.output
    assert "with --temperature, --algorithm, --kl" in done.stderr
    sft, rl = (tmp_path / "run" / name for name in ("sft", "rl"))
    expected = {"algorithm": "rloo", "kl": 0.1, "entropy": 0.01, "temperature": 0.8}
    expected |= {"max_staleness": 2, "eval_every": 1}
    for folder in (rl, tmp_path / "run"):
        assert {name: stored(folder)[name] for name in expected} == expected
    assert (stored(rl)["retire_after"], stored(rl)["concurrency"]) == (None, 5)
    assert stored(tmp_path / "run/test/rl")["concurrency"] == 5
    assert [(stored(f)["lora_rank"], stored(f)["lr"]) for f in (sft, rl)] == [
        (None, 2e-5),
        (None, 5e-6),
    ]
    assert (rl / "model/model.safetensors").exists() and any((rl / "tensorboard").iterdir())
    assert all({"kl", "staleness"} <= row.keys() for row in metrics(rl))
    evaluations = json.loads((rl / "run.json").read_text())["results"]["evaluations"]
    assert [each["step"] for each in evaluations] == [0, 1, 2]
    assert "kl was 0.1 and is now None" in command(*flags).stderr
    assert command(*flags, "--kl=0.1").exit_code == 0


def test_rl_samples_on_a_server_whose_key_is_in_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", KEY)
    monkeypatch.setattr("pentagym.trainer.servers.logprob_check._TOKENS", 6)
    flags, keys, find = ["--env=env.py", "--api-key-env=SERVER_KEY"], [], Server.find
    monkeypatch.setattr(Server, "find", lambda *given: keys.append(given[1]) or find(*given))
    with InferenceServer(folder_of("llama"), "a proxy").running() as server:
        assert "is not vLLM" in command(*flags, f"--base-url={server.url}").stderr
    assert not (tmp_path / "run/sft").exists()
    with InferenceServer(folder_of("llama")).running() as server:
        done = command(*flags, f"--base-url={server.url}")
    assert done.exit_code == 0, done.output
    assert len(server.calls) >= 12 and len(metrics(tmp_path / "run/rl")) == 2
    assert keys == [KEY] * 3
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    assert command("--env=env.py").exit_code == 0  # where it sampled is no part of its identity


def test_a_teacher_teaches_on_every_logged_turn(tmp_path):
    with pytest.raises(pg.InputError, match="Cannot load the model 'absent/'"):
        distill(teacher="absent/")
    assert not (tmp_path / "run/sft").exists()
    result = distill(teacher=folder_of("llama"), samples=1)
    assert result.plan.sizes.pivot_trials == 0 and not (tmp_path / "run/pivots").exists()
    assert [row["teacher_kl"] is not None for row in metrics(tmp_path / "run/rl")] == [True] * 2


def test_your_own_functions_and_tasks_are_used(tmp_path):
    def advantage(group):
        return list(range(len(group)))

    def loss(logprobs, old, advantages):
        return 0 * logprobs + 7

    tasks = [f"other {n}" for n in range(20)]
    distill(env="env.py", tasks=tasks, advantage=advantage, loss=loss)
    assert metrics(tmp_path / "run/rl")[0]["loss"] == pytest.approx(7, rel=0.01)
    assert {rollout.task.prompt for rollout in pg.read_rollouts("run/rl")} <= set(tasks)


def test_ray_is_tried_before_sft_and_is_given_to_rl(tmp_path, monkeypatch):
    def train(env, model, **keywords):
        raise pg.RunError(f"ray={keywords['ray']}")

    monkeypatch.setattr(stages, "find_servers", lambda *_, **__: [])
    monkeypatch.setattr(stages, "train", train)
    monkeypatch.setattr(stages, "require", lambda *_: None)
    flags = ["--env=env.py", "--base-url=http://unused"]
    with monkeypatch.context() as patch:
        patch.setattr("pentagym.rollout.ray.cluster.connected", lambda to: train(0, 0, ray=to))
        assert "ray=head:1" in command(*flags, "--ray=head:1").stderr
    assert not (tmp_path / "run/sft").exists()
    assert "ray=True" in command(*flags, "--ray=local").stderr and (tmp_path / "run/sft").exists()


def test_the_plan_says_when_rls_flags_would_do_nothing():
    plan = distill(plan=True, steps=0, kl=0.1, overlap=True).plan
    assert plan.rows["RL"].startswith("none, so nothing uses --kl, --overlap.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "grop"}, "Did you mean grpo"),
        ({"algorithm": "distillation"}, "needs a --teacher"),
        ({"loss": "absent.py:loss"}, "absent.py"),
        ({"kl": -1}, "kl must be 0 or more"),
        ({"temperature": 0}, "temperature must be more than 0"),
        ({"teacher": "t", "retire_after": 2}, "does not go with --teacher"),
        ({"max_staleness": 2}, "goes with --overlap"),
        ({"log": "tensorbord"}, "Did you mean tensorboard"),
        ({"ray": True}, "use --base-url"),
        ({"api_key": KEY}, "needs --base-url"),
        ({"full": True, "base_url": "http://unused"}, "leave out --full"),
        ({"tasks": ["a"]}, "goes with --env"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(tmp_path, options, message):
    with pytest.raises(pg.InputError, match=message):
        distill(**options)
    assert not (tmp_path / "run").exists()


def test_only_what_changes_the_result_is_added_to_the_identity():
    def added(**keywords):
        usual, given = (DistillSettings.pick(k, Limits()).describe() for k in ({}, keywords))
        return dict(given.items() - usual.items())

    assert not added(algorithm="grpo", retire_after=3, temperature=1, concurrency=2, log="wandb")
    assert not added(base_url="http://unused", api_key=KEY, ray=True)
    assert added(retire_after=0, overlap=True) == {"retire_after": 0, "max_staleness": 4}
