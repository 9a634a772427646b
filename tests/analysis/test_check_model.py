"""`check` with a model: pass rates, useful groups and the filtered task file."""

import json
import re
from collections import Counter

import pytest

import pentagym as pg

ROWS = [{"id": f"t{n}", "prompt": f"Say {n}.", "answer": n, "level": [n]} for n in range(100, 112)]
MIXED = ["t101", "t104", "t107", "t110"]


def strict(rollout):
    return float(rollout.reply == rollout.task.answer)


def uneven():
    """Always right on a third of the tasks, never on another, and half the time on the rest."""
    calls = Counter()

    async def script(messages):
        number = int(re.findall(r"\d+", messages[-1].content)[0])
        calls[messages[-1].content] += 1
        right = [True, False, calls[messages[-1].content] % 2][number % 3]
        return str(number) if right else "no"

    return pg.ScriptedModel(script)


def check(env, folder, model=None, **options):
    return pg.check(env, model or uneven(), out=folder, samples=4, probes=4, **options)


@pytest.mark.parametrize("scale", [1, 0.5])
def test_pass_rates_and_a_filtered_file_that_loads_again(tmp_path, scale):
    env = pg.Environment(ROWS, reward=lambda rollout: scale * strict(rollout))
    rates = check(env, tmp_path).pass_rates
    assert [task.passed for task in rates.tasks] == [0, 2, 4] * 4
    assert (rates.pass_rate, rates.signal_share) == (0.5, 1 / 3)
    lines = (tmp_path / "pass_rates.jsonl").read_text().splitlines()
    assert [row["id"] for row in map(json.loads, lines) if row["signal"]] == MIXED
    again = pg.Environment(rates.filtered_tasks, reward=strict)
    assert list(again.tasks) == [task for task in env.tasks if task.id in MIXED]


def test_a_mixture_has_a_pass_mark_for_each_environment(tmp_path):
    chats = [row | {"prompt": [{"role": "user", "content": f"{row['answer']}?"}]} for row in ROWS]
    parts = {
        "whole": pg.Environment(ROWS, reward=strict),
        "tenth": pg.Environment(chats, reward=lambda rollout: strict(rollout) / 10),
    }
    rates = check(pg.mix(parts), tmp_path / "check").pass_rates
    assert (rates.pass_rate, rates.signal_share) == (0.5, 1 / 3)
    pg.evaluate(pg.mix(parts), uneven(), tasks=rates.filtered_tasks, out=tmp_path / "again")
    played = {rollout.task.id for rollout in pg.read_rollouts(tmp_path / "again")}
    assert played == {f"{name}/{id}" for name in parts for id in MIXED}


def test_no_signal_is_a_warning_and_leaves_no_file(tmp_path):
    report = check(pg.Environment(ROWS, reward=strict), tmp_path, pg.ScriptedModel(["no"]), limit=3)
    assert (report.findings[-1].level, report.findings[-1].name) == ("warning", "signal")
    assert "3 always fail" in report.findings[-1].what
    assert report.pass_rates.filtered_tasks is None
    assert not (tmp_path / "filtered_tasks.jsonl").exists()


def test_a_failed_rollout_is_not_counted_as_a_miss(tmp_path):
    def script(messages):
        return {"Say 100.": "100"}[messages[-1].content]

    env, limits = pg.Environment(ROWS, reward=strict), pg.Limits(max_failures=1)
    report = check(env, tmp_path, pg.ScriptedModel(script), limit=2, limits=limits)
    assert [(task.scored, task.passed) for task in report.pass_rates.tasks] == [(4, 4), (0, 0)]
    assert report.pass_rates.pass_rate == 1
    assert "4 of the model's rollouts failed" in report.findings[-1].what


def test_the_model_is_not_run_on_a_broken_reward(tmp_path):
    report = check(pg.Environment(ROWS, reward=lambda rollout: 1), tmp_path / "run")
    assert not report.passed
    assert report.pass_rates is None
    assert not (tmp_path / "run").exists()
