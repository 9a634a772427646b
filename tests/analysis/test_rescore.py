import asyncio
import datetime
import json
import math

import numpy as np
import pytest
from typer import Typer
from typer.testing import CliRunner

import pentagym as pg
from pentagym.analysis.rescore import rescore
from pentagym.cli.commands.rescore import rescore_command
from pentagym.core.errors import LimitReached, ModelFailure
from pentagym.core.rollout import Turn
from pentagym.core.status import Status
from pentagym.models.protocols import ChatModel, Completion
from pentagym.reward.group import score_together
from pentagym.runs.folder import RunFolder


def save(path, *attempts):
    """An attempt is a task's id, a sample, a reward, and optionally a phase and a step."""
    with RunFolder(path, "eval", {"model": "m"}, {}) as folder:
        for task, sample, reward, *when in attempts:
            rollout = pg.Rollout(pg.Task("Go.", id=task), sample)
            rollout.phase, rollout.step = when or ("eval", None)
            rollout.turns = [Turn(None, tuple(rollout.task.messages), pg.Message("assistant", "x"))]
            if reward is None:
                rollout.status, rollout.error = Status.MODEL_FAILED, "down"
            else:
                rollout.score = pg.Score(reward)
            folder.append(rollout)
    return path


@pytest.fixture
def run(tmp_path):
    return save(tmp_path / "old", ("a", 0, 0), ("a", 1, 0), ("b", 0, 0), ("b", 1, None))


def rewards(path):
    rollouts = sorted(pg.read_rollouts(path), key=lambda r: (r.task.id, r.sample))
    return [rollout.reward for rollout in rollouts]


def by_sample(rollout):
    return rollout.sample


def test_a_new_folder_with_new_rewards_and_the_old_failures(run, tmp_path):
    before = {file.name: file.read_bytes() for file in run.iterdir()}
    summary = rescore(run, by_sample, out=tmp_path / "new")
    assert rewards(tmp_path / "new") == [0, 1, 0, None]
    assert (summary.old_mean_reward, summary.mean_reward, summary.changed) == (0, 1 / 3, 1)
    assert (summary.tasks, summary.failures) == (2, {"model_failed: down": 1})
    assert json.loads((tmp_path / "new/run.json").read_text())["settings"]["model"] == "m"
    assert {file.name: file.read_bytes() for file in run.iterdir()} == before


class Endings(ChatModel):
    """Ends as its prompt says."""

    def describe(self):
        return {"model": "endings"}

    async def complete(self, request):
        wish, first = request.messages[0].content, len(request.messages) == 1
        if wish == "model_failed":
            raise ModelFailure("down")
        if wish == "out_of_context at once" or (wish == "out_of_context later" and not first):
            raise LimitReached(Status.OUT_OF_CONTEXT)
        if wish in ("finished", "out_of_tokens"):
            stop = "end" if wish == "finished" else "token_limit"
            return Completion(pg.Message("assistant", "x"), stop)
        return Completion(pg.Message("assistant", tool_calls=(pg.ToolCall("1", "wait", "{}"),)))

    async def close(self):
        pass


def test_rollouts_whose_reward_failed_get_their_real_ending(tmp_path):
    def wait() -> str:
        return "ok"

    wishes = ["finished", "out_of_tokens", "out_of_turns", "model_failed"]
    wishes += ["out_of_context at once", "out_of_context later"]
    env = pg.Environment(
        [{"prompt": wish} for wish in wishes],
        harness=pg.ToolLoop([wait], max_turns=3),
        reward=lambda rollout: 1 / 0,
    )
    pg.evaluate(env, Endings(), out=tmp_path / "old", limits=pg.Limits(max_failures=1))
    summary = rescore(tmp_path / "old", lambda r: r.status == "finished", out=tmp_path / "new")
    assert (summary.old_mean_reward, summary.rollouts, summary.mean_reward) == (None, 5, 0.2)
    for rollout in pg.read_rollouts(tmp_path / "new"):
        assert rollout.status == rollout.task.prompt.split()[0]
        assert (rollout.error is None) == (rollout.reward is not None)


def test_resuming_scores_only_what_is_missing(tmp_path):
    run = save(tmp_path / "old", ("a", 0, None), ("b", 0, 0), ("c", 0, 0), ("d", 0, 0))
    seen = []

    def reward(rollout):
        seen.append(rollout.task.id)
        if seen == ["b", "c"]:
            raise pg.RunError("The judge is down.")
        return 1

    with pytest.raises(pg.RunError, match="judge"):
        rescore(run, reward, out=tmp_path / "new", concurrency=1)
    summary = rescore(run, reward, out=tmp_path / "new", concurrency=1)
    assert (seen, summary.rollouts, summary.changed) == (["b", "c", "c", "d"], 3, 3)
    assert len((tmp_path / "new/rollouts.jsonl").read_text().splitlines()) == 4
    with pytest.raises(pg.InputError, match="reward changed"):
        rescore(run, by_sample, out=tmp_path / "new")
    with pytest.raises(pg.InputError, match="source_checksum"):
        rescore(save(run, ("a", 0, 1)), reward, out=tmp_path / "new")


def test_rewards_run_at_once(run, tmp_path):
    everyone = asyncio.Barrier(3)

    async def reward(rollout):
        return await everyone.wait()

    rescore(run, reward, out=tmp_path / "new", limits=pg.Limits(reward_timeout=10))
    assert set(rewards(tmp_path / "new")) == {0, 1, 2, None}


def test_a_group_is_one_task_at_one_step_without_its_failures(tmp_path):
    async def size(rollouts):
        return [pg.Score(len(rollouts))] * len(rollouts)

    async def reward(rollout):
        return await score_together(size, rollout)

    reward.needs_group = True
    attempts = [("a", sample, 0, "train", 1) for sample in range(3)]
    attempts += [("a", 0, 0, "train", 2), ("a", 1, None, "train", 2), ("a", 2, 0, "train", 2)]
    run = save(tmp_path / "old", *attempts, ("a", 0, 0, "eval", 2))
    summary = rescore(run, reward, out=tmp_path / "new")
    found = [(r.phase, r.step, r.reward) for r in pg.read_rollouts(tmp_path / "new")]
    assert found[:3] == [("train", 1, 3)] * 3
    assert found[3:] == [("train", 2, 2), ("train", 2, None), ("train", 2, 2), ("eval", 2, 1)]
    assert summary.tasks == 2


def hides_the_error(rollout):
    try:
        return rollout.state.solved
    except Exception:
        return 0


@pytest.mark.parametrize("reward", [lambda r: r.task.id == "a" or r.state, hides_the_error])
def test_a_reward_that_reads_state_is_refused_and_leaves_no_folder(run, tmp_path, reward):
    with pytest.raises(pg.InputError, match=r"rollout\.state"):
        rescore(run, reward, out=tmp_path / "new", concurrency=1)
    assert not (tmp_path / "new").exists()


def test_a_broken_reward_is_a_failure_and_not_a_zero(run, tmp_path):
    with pytest.raises(pg.RunError, match="3 of 3 rollouts failed"):
        rescore(run, lambda rollout: float("nan"), out=tmp_path / "new")
    assert rewards(tmp_path / "new") == [None] * 4


def test_bad_input(run, tmp_path):
    with pytest.raises(pg.InputError, match="outside it"):
        rescore(run, by_sample, out=run)
    with pytest.raises(pg.InputError, match="no rollouts"):
        rescore(save(tmp_path / "empty"), by_sample, out=tmp_path / "new")
    with pytest.raises(pg.InputError, match="reward function"):
        rescore(run, 3, out=tmp_path / "new")


def test_the_command_shows_both_means(run, tmp_path):
    (tmp_path / "env.py").write_text(
        "import pentagym as pg\n"
        "def env(pay: float):\n"
        "    return pg.Environment([{'prompt': 'Go.'}], reward=lambda rollout: pay)\n"
    )
    app = Typer()
    app.command()(rescore_command)
    words = [run, "--env", tmp_path / "env.py", "--arg", "pay=0.5", "--out", tmp_path / "new"]
    text = CliRunner().invoke(app, list(map(str, words))).stdout
    assert "Previous  0.000" in text and "Reward    0.500" in text
    result = json.loads(CliRunner().invoke(app, [*map(str, words), "--json"]).stdout)
    assert (result["old_mean_reward"], result["mean_reward"]) == (0, 0.5)


def test_the_same_reward_gives_a_mixture_the_same_mean_before_and_after(tmp_path):
    parts = {
        "solved": pg.Environment(["a"], reward=lambda rollout: 1),
        "unsolved": pg.Environment(["a", "b", "c"], reward=lambda rollout: 0),
    }
    env = pg.mix(parts, weights={"solved": 3})
    pg.evaluate(env, pg.ScriptedModel("Hi."), out=tmp_path / "old")
    summary = rescore(tmp_path / "old", env, out=tmp_path / "new")
    assert (summary.old_mean_reward, summary.mean_reward) == (0.75, 0.75)


def evaluated(out, task, reward):
    env = pg.Environment([task], reward=reward)
    assert pg.evaluate(env, pg.ScriptedModel("ok"), out=out).mean_reward == 1
    return out


@pytest.mark.parametrize(
    "value", [10**25 + 1, -(2**63) - 1, np.int64(3), np.float64(0.1), np.True_, {"a": [2**64 + 1]}]
)
def test_large_integers_and_numpy_scalars_are_scored_as_before(value, tmp_path):
    def reward(rollout):
        return rollout.task.data["n"] == value

    old = evaluated(tmp_path / "old", pg.Task("x", data={"n": value}), reward)
    assert rescore(old, reward, out=tmp_path / "new").mean_reward == 1


@pytest.mark.parametrize(
    "value",
    [(1, 2), {"a"}, {1: "a"}, {(1, 2): 3}, [math.inf], np.arange(2), datetime.date(2020, 1, 2)],
)
@pytest.mark.parametrize("field", ["answer", "data.v"])
def test_a_value_that_json_changed_is_refused_only_when_it_is_read(value, field, tmp_path):
    def hiding(rollout):
        try:
            return bool(repr(rollout.task.answer if field == "answer" else rollout.task.data["v"]))
        except Exception:
            return 0

    given = {"answer": value, "data": {}} if field == "answer" else {"data": {"v": value}}
    given["data"]["fine"] = 1
    old = evaluated(tmp_path / "old", pg.Task("x", **given), hiding)
    assert rescore(old, lambda r: r.task.data["fine"], out=tmp_path / "next").mean_reward == 1
    for run in (old, tmp_path / "next"):
        with pytest.raises(pg.InputError, match=f"reads the {field} of task 0"):
            rescore(run, hiding, out=tmp_path / "new")


def test_data_whose_own_keys_changed_is_refused(tmp_path):
    def reward(rollout):
        return rollout.task.data.get(1) == "a"

    old = evaluated(tmp_path / "old", pg.Task("x", data={1: "a"}), reward)
    with pytest.raises(pg.InputError, match="reads the data of"):
        rescore(old, reward, out=tmp_path / "new")


def test_a_reward_that_fails_to_close_costs_no_summary(tmp_path, caplog):
    class Reward:
        def __call__(self, rollout):
            return 1

        def close(self):
            raise ValueError("stuck")

    old = evaluated(tmp_path / "old", "x", Reward())
    assert json.loads((old / "run.json").read_text())["results"]["mean_reward"] == 1
    assert rescore(old, Reward(), out=tmp_path / "new").mean_reward == 1
    assert caplog.text.count("ValueError: stuck") == 2
