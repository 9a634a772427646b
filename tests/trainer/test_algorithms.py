import math

import pytest
import torch

from pentagym.core.task import Task
from pentagym.trainer.algorithms import group_advantages, grpo_loss
from pentagym.trainer.schedule import schedule


def test_advantages_are_standard_scores():
    assert group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)


def test_a_failure_is_not_a_zero():
    assert group_advantages([1, None, 1]) == [0, 0, 0]
    low, failed, high = group_advantages([5, None, 7])
    assert ([low, high], failed) == (group_advantages([5, 7]), 0)


@pytest.mark.parametrize("rewards", [[0.3, 0.1 + 0.2], [None, None], [1, None], [0, 0, 0]])
def test_a_group_with_nothing_to_compare_has_no_advantage(rewards):
    assert not any(group_advantages(rewards))


def test_the_loss_gives_the_policy_gradient_until_the_ratio_is_clipped():
    logprobs = torch.tensor(
        [0.0, 0.0, math.log(1.5), math.log(1.5), math.log(0.5)], requires_grad=True
    )
    grpo_loss(logprobs, torch.zeros(5), torch.tensor([2.0, -1.0, 1.0, -1.0, -1.0])).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-2, 1, 0, 1.5, 0])


def test_an_epoch_repeats_no_task_and_the_next_has_another_order():
    steps = schedule([Task("t", id=str(n)) for n in range(12)], 4, seed=0)
    first, second = ([task.id for _ in range(3) for task in next(steps)] for _ in range(2))
    assert len(set(first)) == len(set(second)) == 12
    assert first != second


def test_a_step_holds_no_task_twice():
    steps = schedule([Task("t", id=str(n)) for n in range(5)], 4, seed=0)
    assert all(len({task.id for task in next(steps)}) == 4 for _ in range(20))
