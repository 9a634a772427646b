from random import Random

import pytest

import pentagym as pg
from pentagym.core.rollout import Turn, Usage
from pentagym.core.status import Status
from pentagym.runs.cost.prices import Prices, Pricing
from pentagym.runs.statistics import TaskStatistics, t_quantile, weighted_mean
from pentagym.runs.summary import Tally


def statistics_of(groups):
    statistics = TaskStatistics()
    for rewards in groups:
        statistics.add(rewards)
    return statistics


def interval_of(groups):
    return weighted_mean([(1.0, statistics_of(groups))])[1]


def test_repeating_each_task_does_not_narrow_the_interval():
    for rewards in ([0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 3.0]):
        once = interval_of([reward] for reward in rewards)
        assert interval_of([reward] * 50 for reward in rewards) == pytest.approx(once, abs=0.03)


def test_students_quantile():
    assert [t_quantile(n) for n in (1, 2, 3, 5, 10, 100)] == pytest.approx(
        [12.706, 4.303, 3.182, 2.571, 2.228, 1.984], abs=4e-3
    )
    assert t_quantile(10, 0.005) == pytest.approx(3.169, abs=2e-3)


SKEWED = {
    "rare zeros": (lambda r: r.uniform(0.9, 1) * (r.random() < 0.97), 0.95 * 0.97),
    "rare successes": (lambda r: 1.0 if r.random() < 0.02 else r.uniform(0, 0.02), 0.0298),
    "mostly low": (lambda r: r.betavariate(0.1, 2), 0.1 / 2.1),
    "out of ten": (lambda r: r.uniform(9, 10) * (r.random() < 0.95), 9.5 * 0.95),
    "a long tail": (lambda r: r.expovariate(0.5), 2),
}


@pytest.mark.parametrize("tasks", [10, 30, 100])
@pytest.mark.parametrize("shape", SKEWED)
def test_the_interval_covers_the_truth_of_skewed_rewards(shape, tasks):
    (draw, truth), random = SKEWED[shape], Random(0)
    ends = [interval_of([draw(random)] for _ in range(tasks)) for _ in range(300)]
    assert sum(low <= truth <= high for low, high in ends) >= 0.93 * len(ends)


def test_crashes_count_at_the_floor_and_outages_in_no_mean():
    tally = Tally(2)
    failure = {"status": Status.REWARD_FAILED}
    for name, attempts in {
        "a": [{"crashed": True, **failure}, {"score": pg.Score(1)}],
        "b": [failure, {"score": pg.Score(1)}],
        "c": [{"score": pg.Score(-2)}, {"score": pg.Score(1)}],
    }.items():
        for fields in attempts:
            tally.add(pg.Rollout(pg.Task(name, id=name), **fields))
    summary = tally.summary(0, "")
    assert (summary.rollouts, summary.failed, summary.crashed) == (4, 2, 1)
    assert summary.mean_reward == pytest.approx(-0.2)
    assert summary.interval == pytest.approx(interval_of([[-2, 1], [1], [-2, 1]]))
    assert summary.pass_hat_k == pytest.approx({1: 2 / 3, 2: 0})
    assert tally.so_far() == "reward -0.200, 2 failed (1 crashed, 1 in outages)"


def test_a_perfect_score_on_few_tasks_is_not_certain():
    low, high = interval_of([[1] * 8] * 10)
    assert high == 1 and 0.6 < low < 0.75


def test_the_interval_covers_the_truth_95_times_in_100():
    random, covered = Random(0), 0
    for _ in range(1000):
        chances = [random.betavariate(0.6, 0.2) for _ in range(40)]
        low, high = interval_of([float(random.random() < p) for _ in range(6)] for p in chances)
        covered += low <= 0.75 <= high
    assert 930 <= covered <= 990


def test_pass_at_k_and_pass_hat_k():
    statistics = statistics_of([[1, 1, 0, 0], [0, 0, 0, 0.5], [1]])
    assert statistics.pass_at_k() == pytest.approx({1: 0.5, 2: 5 / 12, 4: 0.5})
    assert statistics.pass_hat_k() == pytest.approx({1: 0.5, 2: 1 / 12, 4: 0})


def test_parts_tokens_and_cost():
    def rollout(part, usage):
        turn = Turn(None, (), pg.Message("assistant"), usage=usage)
        return pg.Rollout(pg.Task("t", id="t"), turns=[turn], score=pg.Score(1, {"short": part}))

    tally = Tally(3, Pricing(Prices(2, 10)))
    tally.add(rollout(0.0, Usage(1000, 10)))
    tally.add(rollout(0.5, Usage(3000, 90)))
    summary = tally.summary(0, "")
    assert (summary.parts, summary.prompt_tokens, summary.completion_tokens) == (
        {"short": 0.25},
        4000,
        100,
    )
    assert summary.cost == pytest.approx(0.009)
    tally.add(rollout(0.5, None))
    assert tally.summary(0, "").cost is None
