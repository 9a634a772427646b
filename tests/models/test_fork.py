"""A forked child has none of its parent's threads, and must not wait for them."""

import asyncio
import multiprocessing

import pytest

import pentagym as pg
from pentagym.bridges.trainers.rollouts import Background
from pentagym.models.local.policy import TORCH_THREAD

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def status_in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    return status


def test_tensor_work_runs_in_a_child_after_it_ran_in_the_parent():
    def work():
        assert TORCH_THREAD.submit(abs, -1).result(30) == 1

    work()
    assert status_in_child(work) == 0
    work()


def test_a_trainer_bridges_running_loop_is_refused_in_a_child():
    def work():
        with pytest.raises(pg.RunError, match="before the process forked"):
            background.run(asyncio.sleep(0))

    background = Background(lambda: asyncio.sleep(0))
    assert background.run(asyncio.sleep(0, 1)) == 1
    assert status_in_child(work) == 0
    assert background.run(asyncio.sleep(0, 2)) == 2
    background.close()
