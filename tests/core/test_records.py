import pytest

import pentagym as pg
from pentagym.core import jsonio


@pytest.mark.parametrize("name", ["call_timeout", "tool_timeout", "rollout_timeout"])
def test_a_time_limit_cannot_be_none(name):
    with pytest.raises(pg.InputError, match=f"{name} must be a number of seconds"):
        pg.Limits(**{name: None})


def test_tasks_whose_id_is_none_take_their_positions():
    training, held_out = pg.tasks.split([pg.Task("a", id=None), pg.Task("b", id=None)])
    assert sorted(task.id for task in (*training, *held_out)) == ["0", "1"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "text or a list of messages, not NoneType"),
        ({"prompt": {"role": "user", "content": "a"}}, "text or a list of messages, not dict"),
        ({"prompt": "a", "data": None}, "data must be a dict"),
    ],
)
def test_a_malformed_task_names_its_fault(fields, cause):
    with pytest.raises(ValueError, match=cause):
        pg.Task(**fields)


def test_depth_counts_lists_and_objects():
    value = [1, {"a": ("b",)}]
    assert [jsonio.is_deeper(value, levels) for levels in (2, 3)] == [True, False]
