from pentagym.core.task import Task
from pentagym.trainer.curriculum import schedule


def test_an_epoch_repeats_no_task_and_the_next_has_another_order():
    steps = schedule([Task("t", id=str(n)) for n in range(12)], 4, seed=0)
    first, second = ([task.id for _ in range(3) for task in next(steps)] for _ in range(2))
    assert len(set(first)) == len(set(second)) == 12
    assert first != second


def test_a_step_holds_no_task_twice():
    steps = schedule([Task("t", id=str(n)) for n in range(5)], 4, seed=0)
    assert all(len({task.id for task in next(steps)}) == 4 for _ in range(20))
