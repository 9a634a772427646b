from random import Random

import pytest

import pentagym as pg
from pentagym.core.rollout import Turn, Usage
from pentagym.rollout.estimates import TaskStatistics, t_quantile
from pentagym.rollout.summary import Prices, Tally


def statistics_of(groups):
    statistics = TaskStatistics()
    for rewards in groups:
        statistics.add(rewards)
    return statistics


def test_repeating_each_task_does_not_narrow_the_interval():
    for rewards in ([0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 3.0]):
        once = statistics_of([reward] for reward in rewards).interval()
        assert statistics_of([reward] * 50 for reward in rewards).interval() == pytest.approx(
            once, abs=0.03
        )


def test_the_interval_is_students_for_graded_rewards():
    assert statistics_of([[1], [2], [3], [4], [5]]).interval() == pytest.approx(
        (1.037, 4.963), abs=1e-3
    )
    assert [t_quantile(n) for n in (5, 10, 100)] == pytest.approx([2.571, 2.228, 1.984], abs=3e-3)


def test_a_perfect_score_on_few_tasks_is_not_certain():
    low, high = statistics_of([[1] * 8] * 10).interval()
    assert high == 1 and 0.6 < low < 0.75


def test_the_interval_covers_the_truth_95_times_in_100():
    random, covered = Random(0), 0
    for _ in range(1000):
        chances = [random.betavariate(0.6, 0.2) for _ in range(40)]
        low, high = statistics_of(
            [float(random.random() < p) for _ in range(6)] for p in chances
        ).interval()
        covered += low <= 0.75 <= high
    assert 930 <= covered <= 975


def test_pass_at_k_and_pass_hat_k():
    statistics = statistics_of([[1, 1, 0, 0], [0, 0, 0, 0.5], [1]])
    assert statistics.pass_at_k() == pytest.approx({1: 0.5, 2: 5 / 12, 4: 0.5})
    assert statistics.pass_hat_k() == pytest.approx({1: 0.5, 2: 1 / 12, 4: 0})


def test_parts_tokens_and_cost():
    def rollout(part, usage):
        turn = Turn(None, (), pg.Message("assistant"), usage=usage)
        return pg.Rollout(pg.Task("t", id="t"), turns=[turn], score=pg.Score(1, {"short": part}))

    tally = Tally(3)
    tally.add(rollout(0.0, Usage(1000, 10)))
    tally.add(rollout(0.5, Usage(3000, 90)))
    summary = tally.summary(0, "", Prices(2, 10))
    assert (summary.parts, summary.prompt_tokens, summary.completion_tokens) == (
        {"short": 0.25},
        4000,
        100,
    )
    assert summary.cost == pytest.approx(0.009)
    tally.add(rollout(0.5, None))
    assert tally.summary(0, "", Prices(2, 10)).cost is None
