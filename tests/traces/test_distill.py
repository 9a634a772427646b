import json
from pathlib import Path

import pytest
from runs import call
from tiny_models import folder_of
from typer.testing import CliRunner

import pentagym as pg
from pentagym.cli import app
from pentagym.rollout.curation import Curation
from pentagym.traces import distilling, stages
from pentagym.traces.courses import live_course

SMALL = {"sft_lr": 2e-2, "lora_rank": 8, "steps": 2, "tasks_per_step": 2, "samples": 2}
ANSWERS = "ABCD"
TASKS = [pg.Task(f"{n} {ANSWERS[n % 4].lower()}", ANSWERS[n % 4]) for n in range(120)]


def make_env(reward=lambda rollout: float(rollout.reply == rollout.task.answer)):
    return pg.Environment(TASKS[:100], eval_tasks=TASKS[100:], reward=reward, max_tokens=3)


def write_logs(path, *, scored=True):
    """The logged agent is wrong on every tenth task."""
    rows = []
    for n, task in enumerate(TASKS):
        reply = task.answer if n % 10 else "Z"
        chat = [{"role": "user", "content": task.prompt}, {"role": "assistant", "content": reply}]
        rows.append({"messages": chat} | ({"reward": float(n % 10 > 0)} if scored else {}))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def means(result):
    return {arm.name: arm.mean for arm in result.comparison.results}


def test_logs_become_a_model_and_a_report_and_a_second_run_trains_nothing(tmp_path):
    logs, out = write_logs(tmp_path / "logs.jsonl"), tmp_path / "run"
    options = SMALL | {"env": make_env(), "out": out, "sft_steps": 120}
    result = pg.distill(logs, folder_of("llama"), **options)
    assert list(means(result)) == ["logged agent", "base", "SFT", "RL"]
    assert means(result)["logged agent"] == 0.9
    assert result.reward_before == 0 and result.reward_after == means(result)[result.best] > 0.2
    assert result.validation[result.best] == max(result.validation.values())
    assert result.comparison.verdict.text[:30] in Path(result.report).read_text()
    kept = pg.evaluate(make_env(), result.model, out=tmp_path / "kept", temperature=0)
    assert kept.mean_reward == result.reward_after

    before = {path: path.read_bytes() for path in out.glob("**/*.jsonl")}
    assert pg.distill(logs, folder_of("llama"), **options) == result
    assert {path: path.read_bytes() for path in out.glob("**/*.jsonl")} == before
    with pytest.raises(pg.InputError, match="seed was 0 and is now 1"):
        pg.distill(logs, folder_of("llama"), **options, seed=1)


def test_an_interrupted_run_goes_on_from_its_stage(tmp_path, monkeypatch):
    logs = write_logs(tmp_path / "logs.jsonl", scored=False)
    options = SMALL | {"env": make_env(), "out": tmp_path / "run", "sft_steps": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stages, "train", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        pg.distill(logs, folder_of("llama"), **options)
    steps = (tmp_path / "run/sft/metrics.jsonl").read_text()
    result = pg.distill(logs, folder_of("llama"), **options)
    assert (tmp_path / "run/sft/metrics.jsonl").read_text() == steps
    # Two steps teach nothing, and the logs have no scores: neither may be dressed up.
    assert (result.best, result.model) == ("base", folder_of("llama"))
    assert any(note.startswith("RL added nothing") for note in result.comparison.notes)
    assert result.comparison.verdict.decision == "not enough data"


def test_logs_of_held_out_tasks_are_not_trained_on(tmp_path):
    run = pg.import_traces(write_logs(tmp_path / "logs.jsonl"), out=tmp_path / "logs").out
    course = live_course(Path(run), Curation(min_reward=1), make_env(), 5)
    taught = {r.task.messages[0].content for r in course.curated.conversations("train")}
    practised, validation = ({t.prompt for t in s} for s in (course.env.tasks, course.validation))
    assert len(taught) > 70 and taught <= practised
    assert not practised & (validation | {task.prompt for task in TASKS[100:]})
    assert len(validation) == len(list(course.test)) == len(list(course.logged.rollouts)) == 5


def test_the_best_stage_is_chosen_on_validation_and_a_tie_goes_to_the_earlier():
    assert distilling._best({"base": 0.1, "SFT": 0.5, "RL": 0.5}) == "SFT"
    assert distilling._best({"base": 0.1, "SFT": None, "RL": 0.2}) == "RL"


def test_a_reward_that_fails_its_check_trains_nothing(tmp_path):
    env = make_env(lambda rollout: float(rollout.task.answer in rollout.reply))
    with pytest.raises(pg.RunError, match="The check failed"):
        pg.distill(
            write_logs(tmp_path / "l.jsonl"), folder_of("llama"), env=env, out=tmp_path / "r"
        )
    assert not (tmp_path / "r/sft").exists()


def f(n: int) -> int:
    """Do."""
    return n


def g(n: int) -> int:
    """Do."""
    return n


def test_without_an_environment_the_command_reports_agreement_and_not_success(tmp_path):
    def agent(messages):
        n = int(messages[0].content)
        return call("fg"[n % 2], n=n) if len(messages) == 1 else "Done."

    env = pg.Environment(map(str, range(30)), harness=pg.ToolLoop([f, g]), reward=lambda r: 1)
    teacher = pg.evaluate(env, pg.ScriptedModel(agent), out=tmp_path / "teacher").out
    words = ["distill", teacher, "--model", folder_of("llama"), "--out", str(tmp_path / "run")]
    words += ["--sft-steps=1", "--steps=1", "--tasks-per-step=2", "--samples=2", "--max-tokens=2"]
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 0, done.output
    text = " ".join(done.stdout.split())
    assert "most common tool" in text and "not task success" in text
    assert "30 left out, in words, unscored without a judge" in text
    assert "samples never disagreed" in text


def test_logs_of_words_alone_need_a_judge_or_an_environment(tmp_path):
    with pytest.raises(pg.InputError, match="a --judge to score turns in words"):
        pg.distill(write_logs(tmp_path / "logs.jsonl"), folder_of("llama"), out=tmp_path / "run")
