import asyncio
import contextlib
import math
import threading

import pytest
from stored_runs import call, run_one

import pentagym as pg
from pentagym.core.errors import LimitReached, SandboxFailure
from pentagym.core.status import Status
from pentagym.models.protocols import Completion
from pentagym.system.clock import queued


class Model(pg.ScriptedModel):
    def __init__(self, complete):
        self.complete = complete


def raising(error):
    async def function(_):
        raise error

    return function


async def forever(_=None):
    await asyncio.Event().wait()


def blocked(_=None):
    threading.Event().wait(60)


async def swallowing(episode):
    with contextlib.suppress(Exception):
        await episode.chat("Hi")


async def impatient(episode):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(episode.chat("Hi"), 0.01)


async def side_by_side(episode, *more):
    async with asyncio.TaskGroup() as group:
        for work in (episode.chat("Hi"), episode.chat("Hi"), *more):
            group.create_task(work)


def test_a_custom_harness_is_recorded_as_a_tree():
    async def harness(episode):
        opening = [{"role": "user", "content": "plan"}]
        plan = await episode.chat(opening)
        await episode.chat("a side question")
        echoed = {"role": "assistant", "content": plan.content}
        episode.state = await episode.chat([*opening, echoed, pg.Message("user", "do it")])

    rollout = run_one(["one", "two"], harness, lambda r: r.state.content == "two")
    assert [(t.parent, len(t.inputs)) for t in rollout.turns] == [(None, 1), (None, 1), (0, 1)]
    assert [message.content for message in rollout.messages] == ["plan", "one", "do it", "two"]
    assert rollout.reward == 1


@pytest.mark.parametrize(
    ("stop", "status"), [("token_limit", "out_of_tokens"), ("context_limit", "out_of_context")]
)
def test_a_cut_reply_is_scored_and_its_calls_are_not_run(stop, status):
    async def complete(request):
        half = pg.ToolCall("1", "blocked", "{}")
        return Completion(pg.Message("assistant", "so", (half,)), stop)

    rollout = run_one(Model(complete), pg.ToolLoop([blocked]))
    assert (rollout.status, rollout.reward, len(rollout.messages)) == (status, 1, 2)


@pytest.mark.parametrize("harness", [None, swallowing, side_by_side])
def test_a_prompt_that_does_not_fit_is_scored_and_kept(harness):
    rollout = run_one(Model(raising(LimitReached(Status.OUT_OF_CONTEXT))), harness)
    assert (rollout.status, rollout.reward, rollout.reply) == ("out_of_context", 1, "")
    assert rollout.messages == [pg.Message("user", "Hi")]


@pytest.mark.parametrize(
    ("setup", "status", "cause"),
    [
        ({"model": Model(raising(OSError("reset")))}, "model_failed", "OSError: reset"),
        ({"model": [], "harness": swallowing}, "model_failed", "no reply for turn 1"),
        ({"harness": raising(KeyError("k"))}, "harness_failed", "KeyError: 'k'"),
        ({"harness": raising(SystemExit(1))}, "harness_failed", "SystemExit"),
        ({"harness": raising(BaseException("odd"))}, "harness_failed", "BaseException: odd"),
        ({"reward": raising(BaseException("odd"))}, "reward_failed", "BaseException: odd"),
        ({"model": Model(forever), "harness": impatient}, "harness_failed", "before the model"),
        (
            {
                "model": Model(raising(LimitReached(Status.OUT_OF_CONTEXT))),
                "harness": lambda episode: side_by_side(episode, raising(KeyError("k"))(None)),
            },
            "harness_failed",
            "KeyError: 'k'",
        ),
        ({"harness": raising(asyncio.CancelledError())}, "harness_failed", "CancelledError"),
        ({"harness": lambda episode: asyncio.sleep(0)}, "harness_failed", "without calling"),
        ({"harness": raising(SandboxFailure("gone"))}, "sandbox_failed", "gone"),
        ({"reward": raising(SandboxFailure("gone"))}, "sandbox_failed", "gone"),
        ({"reward": lambda r: 1 / 0}, "reward_failed", "ZeroDivisionError"),
        ({"reward": lambda r: next(iter(()))}, "reward_failed", "StopIteration"),
        ({"reward": lambda r: math.nan}, "reward_failed", "returned nan"),
        ({"reward": lambda r: math.inf}, "reward_failed", "returned inf"),
        ({"reward": lambda r: None}, "reward_failed", "returned None"),
        ({"reward": lambda r: "1"}, "reward_failed", "returned '1'"),
        ({"reward": blocked, "reward_timeout": 0.05}, "reward_failed", "--reward-timeout"),
        ({"model": Model(forever), "rollout_timeout": 0.05}, "timed_out", "--rollout-timeout"),
        (
            {"model": [call("blocked")], "harness": pg.ToolLoop([blocked]), "tool_timeout": 0.05},
            "harness_failed",
            "--tool-timeout",
        ),
    ],
)
def test_a_failure_has_a_name_a_cause_and_no_reward(setup, status, cause):
    rollout = run_one(**{"model": ["ok"]} | setup)
    assert (rollout.status, rollout.reward) == (status, None)
    assert cause in rollout.error.splitlines()[0]


def test_a_cause_shows_the_users_frames_and_none_of_ours():
    error = run_one(["ok"], reward=lambda rollout: rollout.task.data["missing"]).error
    assert error.count('File "') == 1 and __file__ in error


def test_time_in_a_queue_does_not_count():
    async def complete(request):
        with queued():
            await asyncio.sleep(1.5)
        return Completion(pg.Message("assistant", "ok"))

    assert run_one(Model(complete), rollout_timeout=1).status == "finished"


def test_a_harness_cannot_swallow_what_stops_the_run():
    with pytest.raises(pg.RunError, match="wrong key"):
        run_one(Model(raising(pg.RunError("wrong key"))), swallowing)


def test_blocking_tools_and_rewards_do_not_stall_each_other(tmp_path):
    barrier = threading.Barrier(100, timeout=30)

    def wait() -> int:
        return barrier.wait()

    env = pg.Environment(["a"], harness=pg.ToolLoop([wait]), reward=lambda r: wait() >= 0)
    model = pg.ScriptedModel([call("wait"), "ok"])
    assert pg.evaluate(env, model, samples=100, concurrency=100, out=tmp_path).rollouts == 100


def test_crashes_lower_the_mean_and_are_counted(tmp_path):
    env = pg.Environment(list("abcd"), reward=lambda r: 1 / (r.task.prompt != "a"))
    summary = pg.evaluate(env, pg.ScriptedModel(["ok"]), samples=20, out=tmp_path)
    assert (summary.rollouts, summary.failed, summary.mean_reward) == (60, 20, 0.75)
    assert summary.statuses == {"finished": 60, "reward_failed": 20}


@pytest.mark.parametrize("tasks", [3, 5000])
def test_too_many_failures_stop_the_run_with_their_cause(tasks, tmp_path):
    env = pg.Environment([str(n) for n in range(tasks)], reward=lambda r: 1 / 0)
    with pytest.raises(pg.RunError, match=r"over the limit of 50%.*ZeroDivisionError"):
        pg.evaluate(env, pg.ScriptedModel(["ok"]), out=tmp_path)
    assert 0 < len(list(pg.read_rollouts(tmp_path))) < 200


def test_evaluate_works_inside_a_running_loop_as_in_a_notebook(tmp_path):
    async def cell():
        env = pg.Environment(["a"], reward=lambda rollout: 1)
        return pg.evaluate(env, pg.ScriptedModel(["ok"]), out=tmp_path)

    assert asyncio.run(cell()).mean_reward == 1


def test_a_harness_that_is_not_async_is_refused_at_once():
    def harness(episode):
        episode.chat("Hi")

    with pytest.raises(pg.InputError, match="must be async"):
        pg.Environment(["a"], harness=harness, reward=len)
