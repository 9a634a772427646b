import sys
from types import SimpleNamespace

import pytest

import pentagym as pg
from pentagym.envs.code_repair import FUNCTIONS, define, env, reference

TRAINING, HELD_OUT = list(env.tasks), list(env.eval_tasks)


def name_of(task):
    return task.data["fixed"].split()[1].partition("(")[0]


def test_held_out_functions_are_never_trained_on():
    training, held_out = ({name_of(task) for task in tasks} for tasks in (TRAINING, HELD_OUT))
    assert not training & held_out
    assert training | held_out == set(FUNCTIONS)
    assert len({task.prompt for task in TRAINING + HELD_OUT}) == len(TRAINING + HELD_OUT)


def test_every_task_passes_when_fixed_and_fails_as_given(monkeypatch):
    """This is our own code, so it can run here, which is quick enough to cover every task."""

    def failures(task, source):
        name, tests, count = name_of(task), {}, 0
        monkeypatch.setitem(
            sys.modules, "solution", SimpleNamespace(**{name: define(name, source)})
        )
        exec(task.data["tests"], tests)
        for key in (key for key in tests if key.startswith("test")):
            try:
                tests[key]()
            except AssertionError:
                count += 1
        return count

    for task in TRAINING + HELD_OUT:
        assert failures(task, task.data["fixed"]) == 0
        assert failures(task, task.data["files"]["solution.py"]) >= 6


@pytest.mark.parametrize(("policy", "expected"), [(reference, 1), (lambda *_: "Done.", 0)])
def test_in_the_sandbox_the_reference_scores_one_and_idling_zero(policy, expected, tmp_path):
    tasks = {task.prompt: task for task in {name_of(t): t for t in TRAINING + HELD_OUT}.values()}
    model = pg.ScriptedModel(lambda messages: policy(tasks[messages[1].content], messages))
    each_function = pg.Environment(
        [pg.Task(prompt, data=task.data) for prompt, task in tasks.items()],
        harness=env.harness,
        reward=env.reward,
    )
    pg.evaluate(each_function, model=model, out=tmp_path)
    assert [r.reward for r in pg.read_rollouts(tmp_path)] == [expected] * len(FUNCTIONS)
