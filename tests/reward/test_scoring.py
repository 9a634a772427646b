"""Rubrics, groups and the calling of rewards, through real runs."""

import asyncio
import threading
import time

import pytest
from reward.attempts import attempt, in_turn, run

import pentagym as pg
from pentagym.core.errors import ModelFailure, RewardFailure
from pentagym.core.status import Status
from pentagym.reward import exact_match, json_schema, judge_group, length_penalty
from pentagym.reward.code import workers
from pentagym.reward.group import score_together


async def polite(rollout):
    return pg.Score(0.5, {"greets": 1}, {"tone": "curt"})


def short(rollout):
    return len(rollout.reply) < 5


def test_a_rubric_weighs_gates_and_records(tmp_path):
    rubric = pg.Rubric({exact_match: 2, polite: 1, length_penalty(limit=4): 1}, gates=[short])
    passed, gated = run(tmp_path, rubric, in_turn("18", "18      "), answer=18, samples=2)
    assert (passed.reward, gated.reward) == (2.25, 0)
    assert gated.score.parts == {
        "exact_match": 1,
        "polite": 0.5,
        "polite.greets": 1,
        "length_penalty": -0.5,
        "length_penalty.estimated_tokens": 2,
        "short": 0,
    }
    assert gated.score.reasons == {"polite.tone": "curt"}


def test_parts_with_one_name_are_kept_apart(tmp_path):
    [rollout] = run(tmp_path, pg.Rubric([lambda r: 1, lambda r: 2]), ["x"])
    assert rollout.score == pg.Score(3, {"lambda": 1, "lambda_2": 2})


@pytest.mark.parametrize("result", [None, "1", float("nan"), pg.Score(1, {"a": float("inf")})])
def test_one_bad_part_fails_the_reward(tmp_path, result):
    [rollout] = run(tmp_path, pg.Rubric([short, lambda r: result]), ["x"])
    assert (rollout.status, rollout.reward) == (Status.REWARD_FAILED, None)
    assert "not a finite number" in rollout.error


@pytest.mark.parametrize(
    "parts", [[], {short: float("nan")}, {"short": 1}, short, [pg.reward.length_penalty]]
)
def test_a_bad_rubric_is_refused(parts):
    with pytest.raises(pg.InputError):
        pg.Rubric(parts)


def test_a_rubric_passes_on_what_its_parts_need():
    plain, nested = pg.Rubric([short]), pg.Rubric([short], gates=[pg.Rubric([judge_group("m")])])
    assert (plain.uses_model, plain.needs_group) == (False, False)
    assert (nested.uses_model, nested.needs_group) == (True, True)


def test_a_rubric_closes_every_part_though_one_raises():
    closed = []

    class Part:
        def __call__(self, rollout):
            return 1

        async def close(self):
            closed.append(self)
            raise OSError

    with pytest.raises(OSError):
        asyncio.run(pg.Rubric([Part(), short, pg.Rubric([Part()])]).close())
    assert len(closed) == 2


class Rank:
    needs_group = True

    def __init__(self):
        self.groups = []

    async def __call__(self, rollout):
        return await score_together(self.rank, rollout)

    async def rank(self, rollouts):
        replies = sorted(rollout.reply for rollout in rollouts)
        self.groups.append(replies)
        if "poison" in replies:
            raise RewardFailure("cannot rank")
        return [pg.Score(replies.index(rollout.reply)) for rollout in rollouts]


def test_a_group_leaves_out_a_failed_sample_and_takes_it_in_on_resume(tmp_path):
    rank = Rank()
    rubric = pg.Rubric({rank: 1, short: 10})
    script = in_turn("b", ModelFailure("down"), "a", "c")
    first = run(tmp_path, rubric, script, samples=3, concurrency=1)
    assert [r.reward for r in first] == [11, None, 10]
    assert [r.reward for r in run(tmp_path, rubric, script, samples=3)] == [11, 12, 10]
    assert rank.groups == [["a", "b"], ["a", "b", "c"]]


def test_a_failed_ranking_fails_the_whole_group(tmp_path):
    rank = Rank()
    rollouts = run(tmp_path, rank, in_turn("a", "poison"), samples=2)
    assert [r.status for r in rollouts] == [Status.REWARD_FAILED] * 2
    assert len(rank.groups) == 1


def test_waiting_for_a_worker_is_not_on_the_clock_but_working_is(tmp_path, monkeypatch):
    slots = threading.Semaphore(0)
    monkeypatch.setattr(workers._pool, "slots", slots)
    fits, finished = json_schema({}), threading.Event()

    def reward(rollout):
        if rollout.sample == 0:
            return fits(rollout)
        time.sleep(2.5)  # past the limit of the sample in the queue
        slots.release()
        fits(rollout)
        return finished.wait()

    queued, stuck = run(tmp_path, reward, ["{}"], samples=2, timeout=2)
    finished.set()
    assert queued.reward == 1
    assert "--reward-timeout" in stuck.error


def test_a_worker_that_dies_is_a_failure_and_is_replaced():
    with pytest.raises(RewardFailure, match="status 3"):
        workers.call("os", "_exit", 3)
    with pytest.raises(RewardFailure, match="no_such_module"):
        workers.call("no_such_module", "f")
    assert workers.call("os", "fspath", "x") == "x"
    assert json_schema({})(attempt("{}")).value == 1
