from math import comb
from random import Random

import pytest

from pentagym.runs.statistics import Mean, best_bound, groups_needed, mean_of


def mean(values, limits):
    return mean_of(((group, 1.0, value) for group, value in values), limits)


def interval(values, limits=(0, 1)):
    return mean(enumerate(values), limits).interval()


def test_all_alike_gives_the_exact_binomial_interval_not_a_point():
    assert interval([1] * 10) == pytest.approx((0.6915, 1), abs=1e-4)
    assert interval([0] * 10) == pytest.approx((0, 0.3085), abs=1e-4)
    assert interval([0] * 10, (-1, 1)) == pytest.approx((-0.3085, 0.3085), abs=1e-4)
    assert interval([1]) is None


def test_with_many_tasks_it_is_the_usual_interval():
    assert interval([1] * 3000 + [0] * 7000) == pytest.approx((0.2911, 0.3091), abs=2e-4)


def test_copies_within_a_group_add_no_certainty():
    values = [1, 0, 1, 1, 0, 1]
    assert mean([*enumerate(values)] * 50, (0, 1)).interval() == pytest.approx(interval(values))


def paired(loss, gain):
    return lambda random: random.choices([-1, 1, 0], [loss, gain, 1 - loss - gain]), gain - loss


def conversations(random):
    """Of very unequal length, and with a chance of agreeing of their own."""
    chance = random.betavariate(1.5, 0.5)
    return [random.random() < chance for _ in range(random.choice([1, 2, 5, 30]))]


CASES = {
    "a fair coin": (lambda random: [random.random() < 0.5], 0.5, (0, 1)),
    "nearly always right": (lambda random: [random.random() < 0.95], 0.95, (0, 1)),
    "nearly never right": (lambda random: [random.random() < 0.02], 0.02, (0, 1)),
    "rare disasters": (lambda r: [r.uniform(0.8, 1) * (r.random() < 0.9)], 0.81, (0, 1)),
    "a loss at the margin": (*paired(0.05, 0), (-1, 1)),
    "losses and gains": (*paired(0.25, 0.15), (-1, 1)),
    "conversations": (conversations, 0.75, (0, 1)),
}


@pytest.mark.parametrize("groups", [3, 10, 60])
@pytest.mark.parametrize("case", CASES)
def test_intervals_hold_the_truth(case, groups):
    (draw, truth, limits), random, trials = CASES[case], Random(0), 600
    held = 0
    for _ in range(trials):
        values = [(group, value) for group in range(groups) for value in draw(random)]
        low, high = mean(values, limits).interval()
        assert limits[0] <= low < high <= limits[1]
        held += low <= truth <= high
    assert held / trials >= 0.93  # 95%, less two standard errors of this simulation


@pytest.mark.parametrize("pattern", [[0] * 10, [1, -1, 0, 0, 0], [-1, 0, 0, 0, 0]])
def test_the_forecast_is_about_the_number_that_decides(pattern):
    def decided(count):
        low, high = interval(pattern * round(count / len(pattern)), (-1, 1))
        return low >= -0.05 or high < -0.05

    needed = mean(enumerate(pattern * (10 // len(pattern))), (-1, 1)).groups_to_clear(-0.05)
    assert decided(needed * 1.15)
    assert not decided(needed * 0.5)


@pytest.mark.parametrize("by_definition", [True, False])
def test_what_a_flawless_candidate_can_show(by_definition):
    assert groups_needed(0.05, by_definition=by_definition) == 73
    bounds = [best_bound([1] * count, by_definition=by_definition) for count in (0, 1, 10, 72, 73)]
    assert bounds[:3] == pytest.approx([1, 1, 0.3085], abs=1e-4)
    assert bounds[3] > 0.05 >= bounds[4]


def test_a_loss_that_falls_only_on_the_heaviest_groups_is_not_missed():
    """25 tasks carry half the weight. A loss of 5.1% in all goes unseen in them 7% of the time."""
    random, light = Random(0), [(f"light {n}", 1 / 200, 1.0) for n in range(200)]
    passed = 0
    for _ in range(200):
        heavy = [(n, 1 / 25, float(random.random() > 0.102)) for n in range(25)]
        passed += mean_of(heavy + light, (0, 1)).interval()[0] >= 0.95
    assert passed <= 5


@pytest.mark.parametrize("margin", [0.02, 0.05, 0.1, 0.2])
@pytest.mark.parametrize(("gain", "sizes"), [(0, range(2, 400)), (0.1, range(10, 200, 37))])
def test_the_exact_chance_of_clearing_the_margin_from_just_below_it(margin, gain, sizes):
    """Summed over every count of tasks gained and lost."""
    loss = gain + margin

    def chances(size, gained):
        for lost in range(size - gained + 1):
            value, ties = (gained - lost) / size, size - gained - lost
            variance = max(0, gained + lost - size * value * value) / (size - 1)
            if Mean(value, size, size, variance, size, (-1, 1)).interval()[0] < -margin:
                return
            ways = comb(size, gained) * comb(size - gained, lost)
            yield ways * gain**gained * loss**lost * (1 - gain - loss) ** ties

    rates = [sum(c for g in range(n // 3 + 1 if gain else 1) for c in chances(n, g)) for n in sizes]
    assert 0.005 < max(rates) <= 0.025
