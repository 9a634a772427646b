from dataclasses import replace

import pytest
from logged_conversations import conversation, write_logs
from runs import call

import pentagym as pg
from pentagym.rollout.curation import Curated, Curation

SIDES = ("train", "validation", "test")


def invert(n: int) -> float:
    """One over a number."""
    return 1 / n


def script(messages):
    n = int(messages[0].content)
    if n == 7:
        raise RuntimeError("outage")
    return call("invert", n=n) if n < 3 and len(messages) == 1 else "done"


def make_run(out, tasks=50):
    env = pg.Environment(
        [str(n) for n in range(tasks)],
        harness=pg.ToolLoop([invert]),
        reward=lambda rollout: float(rollout.sample > 0),
    )
    return pg.evaluate(env, pg.ScriptedModel(script), samples=3, out=out).out


def ids(curated, side):
    return {rollout.task.id for rollout in curated.conversations(side)}


def test_repeats_of_a_task_stay_on_one_side_whatever_the_filter(tmp_path):
    everything = Curated(make_run(tmp_path), Curation())
    train, validation, test = (ids(everything, side) for side in SIDES)
    assert len(train | validation | test) == len(train) + len(validation) + len(test) == 49
    assert len(test) in (9, 10) and len(validation) in (4, 5)
    short = Curated(tmp_path, Curation(min_reward=1, max_logged_turns=1))
    assert all(ids(short, side) <= ids(everything, side) for side in SIDES)
    assert len({r.task.id for r in everything.sample("train", 10)}) == 10


@pytest.mark.parametrize(
    ("curation", "left_out"),
    [
        (Curation(), {}),
        (Curation(min_reward=1), {"reward below 1": 49}),
        (Curation(max_logged_turns=1), {"more than 1 turns": 9}),
        (Curation(drop_errors=True), {"has an error": 3}),
    ],
)
def test_every_conversation_is_kept_or_counted(curation, left_out, tmp_path):
    curated = Curated(make_run(tmp_path), curation)
    assert curated.left_out == {"failed": 3} | left_out
    kept = sum(len(list(curated.conversations(side))) for side in SIDES)
    assert kept == curated.counts.total() == 150 - curated.left_out.total()


@pytest.mark.parametrize(("tasks", "sizes"), [(1, [1, 0, 0]), (2, [1, 0, 1]), (3, [1, 1, 1])])
def test_a_few_tasks_leave_one_to_train_on(tasks, sizes, tmp_path):
    curated = Curated(make_run(tmp_path, tasks), Curation())
    assert [len(ids(curated, side)) for side in SIDES] == sizes


def test_a_training_runs_held_out_tasks_are_not_learned_from(tmp_path):
    played = [replace(conversation(n), step=1, phase=("train", "eval")[n % 2]) for n in range(20)]
    curated = Curated(write_logs(tmp_path, played), Curation())
    assert curated.left_out == {"a training run's held-out task": 10}
    assert {rollout.phase for rollout in curated.conversations("train")} == {"train"}


@pytest.mark.parametrize(("others", "warnings"), [(0, 1), (30, 1), (60, 0)])
def test_one_task_with_much_of_the_logs_is_warned_of(others, warnings, tmp_path):
    logs = [conversation(0, n) for n in range(12)] + [conversation(n + 1) for n in range(others)]
    assert len(Curated(write_logs(tmp_path, logs), Curation()).warnings) == warnings
