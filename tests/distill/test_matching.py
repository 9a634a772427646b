import pytest
from logged_conversations import write_logs

import pentagym as pg
from pentagym.core.rollout import Turn
from pentagym.distill.splits import TaskMatcher

THINGS = ("red lamp", "old chair", "blue rug", "tall vase", "flat pan", "soft bed")


def matched(tmp_path, tasks, said):
    """`said` has each logged conversation's task id and opening."""
    asked = [(id, (pg.Message("user", text),)) for id, text in said]
    reply = pg.Message("assistant", "ok")
    logs = [pg.Rollout(pg.Task(m, id=id), turns=[Turn(None, m, reply)]) for id, m in asked]
    matcher = TaskMatcher({"test": tasks}, contacts_masked=False, logs=write_logs(tmp_path, logs))
    return [[match.id for match in matcher.matches(rollout)] for rollout in logs]


@pytest.mark.parametrize("prefix", ["", "task-"])
def test_a_logged_id_names_the_task_whatever_the_wording(prefix, tmp_path):
    tasks = [pg.Task(f"Return the {t}.", id=f"{prefix}{n}") for n, t in enumerate(THINGS)]
    said = [(f"{prefix}{n}", f"My {thing} must go back") for n, thing in enumerate(THINGS)]
    assert matched(tmp_path, tasks, said) == [[task.id] for task in tasks]


def test_positions_that_contradict_the_text_are_not_believed(tmp_path):
    tasks = [pg.Task(f"Return the {thing}.", id=str(n)) for n, thing in enumerate(THINGS)]
    said = [(str(n), f"return the {thing}") for n, thing in enumerate(THINGS[1:])]
    expected = [[str(n)] for n in range(1, 6)]
    assert matched(tmp_path, tasks, [*said, ("5", "Something else")]) == [*expected, []]
