"""How often `compare_arms` says "switch", on runs that are drawn with a known true difference.

Run this file as a script, with a number of trials, for the larger simulation.
"""

import sys
from functools import cache
from random import Random

import pytest

import pentagym as pg
from pentagym.analysis.compare import Arm, compare_arms
from pentagym.analysis.compare.arms import logged_agent
from pentagym.core.status import Status
from pentagym.core.task import Share, tagged
from pentagym.runs.logs.turns import UNVERIFIED, LoggedTurn

JUST_WORSE = 0.051
CRASH = {"status": Status.HARNESS_FAILED, "crashed": True}
OUTAGE = {"status": Status.MODEL_FAILED}


def scored(reward, **fields):
    return {"score": pg.Score(float(reward)), **fields}


def live(draw, samples=1, share=lambda number: None):
    """`draw` gives the two sides' attempts from a task's own number in 0 to 1, and the loss."""

    def arms(random, size, loss):
        old, new = [], []
        for number in range(size):
            task, own = pg.Task("Go.", id=str(number)), random.random()
            task = tagged(task, part) if (part := share(number)) else task
            own = 1 if part and part.name == "common" else own
            for sample in range(samples):
                for side, fields in zip((old, new), draw(random, own, loss), strict=True):
                    side.append(pg.Rollout(task, sample, **fields))
        return {"old": Arm(old), "new": Arm(new)}

    return arms


def noisy(random, own, loss):
    return scored(random.random() < 0.8), scored(random.random() < 0.8 - loss)


def hidden_by_outages(random, own, loss):
    """The candidate's losses look like outages, and so do some of the baseline's wins."""
    if own < loss / 2:
        return OUTAGE, scored(0)
    return scored(1), OUTAGE if own < loss else scored(1)


def hidden_by_cut_offs(random, own, loss):
    cut = scored(0, status=Status.OUT_OF_TOKENS)
    return (cut, scored(0)) if own < loss else (scored(1), scored(1))


def graded(random, own, loss):
    return scored(random.uniform(0.9, 1)), scored(random.uniform(0.9, 1) * (own >= loss / 0.95))


def crashing(random, own, loss):
    return scored(1), CRASH if own < loss else scored(1)


def in_the_rare_part(random, own, loss):
    return crashing(random, own, 2 * loss)


def everything(random, own, loss):
    chance = 0.8 + 0.2 * own
    new = CRASH if random.random() < loss / 0.9 else scored(random.random() < chance)
    lost = new.get("score") != pg.Score(1.0) and random.random() < 0.02
    return scored(random.random() < chance), OUTAGE if lost else new


@cache
def turn(group, repeat, index):
    logged = LoggedTurn(str(group), [], None, None, f"{group}/{repeat}", f"type-{index % 2}")
    return pg.Task("Go.", "Done.", f"{group}/{repeat}/{index}", logged.as_data())


def logged(fault):
    """Tasks are repeated unevenly, and a hard one spoils one turn in all its conversations."""

    def arms(random, size, loss):
        new = []
        for group in range(size):
            hard = random.random() < loss
            for repeat in range(random.choice([1, 1, 1, 4])):
                for index in range(random.choice([1, 2, 5])):
                    fields = fault(random) if hard and not index else scored(1)
                    new.append(pg.Rollout(turn(group, repeat, index), **fields))
        return {"old": logged_agent([rollout.task for rollout in new]), "new": Arm(new)}

    return arms


UNCHECKED = {"score": pg.Score(1, {UNVERIFIED: 1})}
SHAPES = {
    "crashes": live(crashing),
    "noise on both sides": live(noisy),
    "repeats that go alike": live(crashing, samples=3),
    "repeats, crashes and outages": live(everything, samples=3),
    "outages that hide losses": live(hidden_by_outages),
    "cut-offs that hide losses": live(hidden_by_cut_offs),
    "graded, with rare zeros": live(graded),
    "a mixture": live(in_the_rare_part, share=lambda n: Share("common" if n % 4 else "rare", 1)),
    "clustered turns": logged(lambda random: random.choice([scored(0), CRASH, OUTAGE, UNCHECKED])),
}


def switches(shape, size, loss, trials):
    random = Random(f"{shape} {size}")
    found = (compare_arms(SHAPES[shape](random, size, loss)) for _ in range(trials))
    return sum(each.verdict.decision == "switch" for each in found)


def test_a_candidate_just_worse_than_the_margin_seldom_gets_switch():
    counts = [switches(shape, size, JUST_WORSE, 10) for shape in SHAPES for size in (75, 130)]
    assert sum(counts) <= 0.025 * 10 * len(counts)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_good_candidate_with_enough_data_gets_switch(shape):
    size = 2500 if shape == "noise on both sides" else 700
    assert switches(shape, size, 0.005, 1) == 1


if __name__ == "__main__":
    trials = int(sys.argv[1])
    for shape in SHAPES:
        rates = {n: switches(shape, n, JUST_WORSE, trials) / trials for n in (40, 75, 120, 220)}
        good = switches(shape, 1000, 0.005, trials // 20) / (trials // 20)
        print(shape, *(f"{n}: {r:.1%}" for n, r in rates.items()), f"good: {good:.0%}", sep=" | ")
