"""The Inspect bridge's own side, with no Inspect. compat/test_inspect.py runs the real one."""

import sys

import aiohttp
import pytest

import pentagym as pg
from pentagym.bridges.inspect.environment import requirements
from pentagym.bridges.inspect.harness import TaskHarness, TaskReward
from pentagym.system.peers import version_of

SCORED = {"reward": 0.5, "parts": {"match": 0.5}, "reasons": {}, "unscored": "No number."}
UNEVENTFUL = dict.fromkeys(
    ["changed", "limit", "error", "error_is_outage", "scoring_failed", "outage"]
)
UNEVENTFUL |= {"others": [], "graders": [], "excused": False}


class StandIn:
    """Calls the policy and then any judge, and ends as the task's data says."""

    def running(self):
        return self

    def ask(self, method, key, waiting):
        """It has no clocks to stop."""

    async def call(self, method, row, epoch, url, keys):
        body = {"model": "x", "messages": [{"role": "user", "content": row["prompt"]}]}
        async with aiohttp.ClientSession() as http:
            for key in filter(None, keys.values()):
                headers = {"Authorization": f"Bearer {key}"}
                await (
                    await http.post(f"{url}/chat/completions", json=body, headers=headers)
                ).read()
        return UNEVENTFUL | SCORED | {"output": "Hi."} | row["data"]


def play(ending, out, judge=None):
    harness = TaskHarness(StandIn(), {}, 1, judge)
    env = pg.Environment([pg.Task("Hello.", data=ending)], harness=harness, reward=TaskReward("x"))
    pg.evaluate(env, pg.ScriptedModel("Hi."), out=out, limits=pg.Limits(max_failures=1))
    (rollout,) = pg.read_rollouts(out)
    return rollout


def error(**others):
    return {"reward": None, "error": "It broke."} | others


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({}, (0.5, "finished", False)),
        ({"limit": "message"}, (0.5, "out_of_turns", False)),
        ({"limit": "time"}, (0.5, "out_of_time", False)),
        ({"outage": "A model call failed."}, (None, "harness_failed", False)),
        (error(error_is_outage=True), (None, "harness_failed", False)),
        (error(), (None, "harness_failed", True)),
        (error(reward=0.0), (0.0, "finished", False)),
        (error(scoring_failed=True), (None, "reward_failed", True)),
        (error(error_is_outage=True, scoring_failed=True), (None, "reward_failed", False)),
        ({"reward": None}, (None, "reward_failed", True)),
        ({"reward": None, "graders": ["a"]}, (None, "reward_failed", False)),
    ],
)
def test_how_a_sample_ended_decides_between_a_score_an_outage_and_a_crash(
    ending, expected, tmp_path
):
    rollout = play(ending, tmp_path)
    assert (rollout.reward, rollout.status, rollout.crashed) == expected


def test_a_judge_is_no_turn_and_its_outage_is_no_score(tmp_path):
    rollout = play({}, tmp_path / "up", pg.ScriptedModel("Right."))
    assert ([turn.reply.content for turn in rollout.turns], rollout.reward) == (["Hi."], 0.5)
    rollout = play({}, tmp_path / "down", pg.ScriptedModel(lambda messages: 1 / 0))
    assert (rollout.reward, rollout.crashed) == (None, False) and "judge failed" in rollout.error


@pytest.mark.parametrize(
    ("ending", "reason"),
    [({"changed": True}, "give it a seed"), ({"others": ["gpt-4o"]}, "gpt-4o. Give --arg judge")],
)
def test_what_would_spoil_every_rollout_stops_the_run(ending, reason, tmp_path):
    with pytest.raises(pg.InputError, match=reason):
        play(ending, tmp_path)


def test_a_panel_that_the_trial_missed_stops_the_run(tmp_path):
    with pytest.raises(pg.InputError, match=r"several models: a, b.*one_judge"):
        play({"graders": ["a", "b"]}, tmp_path, pg.ScriptedModel("Right."))


def test_another_release_of_inspect_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / "inspect_ai-7.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: inspect-ai\nVersion: 7\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pg.InputError, match=r"has Inspect 7\. .*could misread"):
        pg.load_environment("inspect:a/b", python=sys.executable)


def test_only_inspect_evals_is_installed_for_a_name():
    pinned = f"inspect-evals=={version_of('inspect-evals')}"
    own = [f"inspect-ai=={version_of('inspect')}", "openai"]
    assert requirements(None, "stranger/task", []) == own
    assert pinned in requirements(None, "inspect_evals/x", ["inspect_evals[agentdojo]"])
    assert pinned not in requirements(None, "inspect_evals/x", ["inspect-evals<1"])


@pytest.mark.parametrize(
    ("address", "arguments", "reason"),
    [
        ("gsm8k", {}, "a name such as inspect_evals/gsm8k"),
        ("missing.py@task", {}, "no file missing.py"),
        ("a/b", {"python": "missing/python"}, "no Python at missing/python"),
        ("a/b", {"python": "python", "requires": "x"}, "not both"),
        ("a/b", {"requires": "inspect_ai<1"}, "runs only on Inspect"),
        ("a/b", {"requires": "--index-url=x"}, "is not a requirement"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(address, arguments, reason):
    with pytest.raises(pg.InputError, match=reason):
        pg.load_environment(f"inspect:{address}", **arguments)
