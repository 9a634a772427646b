"""What counts against the model, what does not, and what resuming does with each."""

import asyncio
import json
import math
import socket
import sys
import urllib.error
import urllib.request
from contextlib import suppress

import httpx
import pytest
from stored_runs import call, run_one

import pentagym as pg
from pentagym.core.errors import ModelFailure, SandboxFailure
from pentagym.models.controls import Unsupported
from pentagym.models.endpoint.transport import Refusal
from pentagym.models.protocols import Completion
from pentagym.reward.group import score_together
from pentagym.system.clock import queued

ANY_SHARE = pg.Limits(max_failures=1)


async def forever(_=None):
    await asyncio.Event().wait()


def raising(error):
    async def function(_=None):
        raise error

    return function


class Then(pg.ScriptedModel):
    """Gives its replies, and then calls `after`."""

    def __init__(self, after, *replies):
        self.after, self.replies = after, list(replies)

    async def complete(self, request):
        return Completion(self.replies.pop(0)) if self.replies else await self.after()


HELLO = pg.Message("assistant", "Hello")


def after_a_reply(work):
    async def harness(episode):
        await episode.chat("Hi")
        await work(episode)

    return harness


def ended(rollout):
    assert rollout.reward is None and rollout.error
    return rollout.status, rollout.crashed


def caused_by(cause):
    error = ValueError("my own words")
    error.__cause__ = cause
    return error


def http_error(status):
    request = httpx.Request("POST", "http://127.0.0.1/judge")
    return httpx.HTTPStatusError("no", request=request, response=httpx.Response(status))


@pytest.mark.parametrize(
    ("error", "crashed"),
    [
        (ValueError("bad reply"), True),
        (TimeoutError(), True),
        (BrokenPipeError(), True),
        (http_error(400), True),
        (caused_by(KeyError()), True),
        (pg.Failure("down"), False),
        (caused_by(pg.Failure("down")), False),
        (ExceptionGroup("both", [ValueError(), pg.Failure("down")]), False),
        (ConnectionRefusedError(), False),
        (httpx.ConnectError("refused"), False),
        (httpx.ReadTimeout("late"), False),
        (http_error(503), False),
        (urllib.error.HTTPError("http://127.0.0.1", 429, "busy", {}, None), False),
    ],
    ids=repr,
)
def test_an_error_after_a_reply_is_a_crash_unless_an_outage_led_to_it(error, crashed):
    assert ended(run_one(["a"], reward=raising(error))) == ("reward_failed", crashed)
    assert ended(run_one(["a"], after_a_reply(raising(error)))) == ("harness_failed", crashed)


def test_nothing_before_the_first_reply_is_a_crash():
    assert ended(run_one(["a"], raising(ValueError()))) == ("harness_failed", False)
    assert ended(run_one(["a"], forever, rollout_timeout=0.05)) == ("timed_out", False)


@pytest.mark.parametrize("value", [math.nan, None, "1"])
def test_a_reward_that_is_no_number_is_a_crash(value):
    assert ended(run_one(["a"], reward=lambda _: value)) == ("reward_failed", True)


def test_a_task_without_an_answer_is_not_the_models_fault():
    assert ended(run_one(["a"], reward=pg.reward.exact_match)) == ("reward_failed", False)


@pytest.mark.parametrize("listening", [False, True])
def test_a_rewards_own_judge_that_does_not_answer_is_an_outage(listening):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.socket() as judge:
        judge.bind(("127.0.0.1", 0))
        if listening:
            judge.listen()
        url = f"http://127.0.0.1:{judge.getsockname()[1]}"
        rollout = run_one(["a"], reward=lambda _: opener.open(url, timeout=0.05))
    assert ended(rollout) == ("reward_failed", False)


def test_a_late_reward_is_a_crash_unless_it_waited_for_a_judge(tmp_path):
    assert ended(run_one(["a"], reward=forever, reward_timeout=0.05)) == ("reward_failed", True)
    env = pg.Environment(["Hi"], reward=pg.reward.judge_group(Then(forever)))
    limits = pg.Limits(max_failures=1, reward_timeout=0.2)
    pg.evaluate(env, pg.ScriptedModel(["a"]), samples=3, out=tmp_path, limits=limits)
    assert list(map(ended, pg.read_rollouts(tmp_path))) == [("reward_failed", False)] * 3


def test_a_late_tool_is_a_crash():
    async def stall():
        await forever()

    rollout = run_one([call("stall")], pg.ToolLoop([stall]), tool_timeout=0.05)
    assert ended(rollout) == ("harness_failed", True)


def test_a_late_rollout_is_a_crash_unless_a_model_held_it_up():
    def late(model, harness, task="Hi"):
        status, crashed = ended(run_one(model, harness, task=task, rollout_timeout=0.4))
        assert status == "timed_out"
        return crashed

    async def in_a_queue():
        with queued():
            await asyncio.sleep(0.3)
        return Completion(HELLO)

    async def endless(episode):
        while True:
            await episode.chat("More")
            await asyncio.sleep(0.01)

    async def catching(episode):
        with suppress(Exception):
            await episode.chat("More")
        await forever()

    assert late(["a"], after_a_reply(forever))
    assert late(Then(in_a_queue), after_a_reply(forever))
    assert late(lambda _: "a", endless)
    assert not late(Then(forever, HELLO), endless)
    assert not late(Then(raising(ModelFailure("down")), HELLO), after_a_reply(catching))
    user = pg.ToolLoop(user=pg.SimulatedUser(Then(forever)))
    assert not late(["a"], user, {"prompt": "Hi", "scenario": "Chat."})


def test_a_harness_cannot_turn_a_models_outage_into_a_crash():
    async def rewording(episode):
        with suppress(Exception):
            await episode.chat("More")
        raise ValueError("no plan")

    model = Then(raising(ModelFailure("down")), HELLO)
    assert ended(run_one(model, after_a_reply(rewording))) == ("model_failed", False)


@pytest.mark.parametrize(("arguments", "crashed"), [('{"a": ', True), ('{"a": 1}', False)])
def test_a_refusal_of_the_models_own_broken_call_is_a_crash(arguments, crashed):
    def note(a: int):
        return a

    reply = pg.Message("assistant", tool_calls=(pg.ToolCall("c", "note", arguments),))
    model = Then(raising(Refusal("HTTP 400")), reply)
    assert ended(run_one(model, pg.ToolLoop([note]))) == ("model_failed", crashed)


@pytest.mark.parametrize(("error", "crashed"), [(ValueError(), True), (SandboxFailure("x"), False)])
def test_an_error_in_cleaning_up_is_judged_as_any_other(error, crashed):
    async def hold(episode):
        episode.resources.push_async_callback(raising(error))

    assert ended(run_one(["a"], after_a_reply(hold)))[1] is crashed


AGENT = """
import json, os, sys, urllib.request as u
def ask(text, seconds):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
    u.urlopen(u.Request(url + "/chat/completions", body, {"x-api-key": key}), timeout=seconds)
ask("Hi", 60)
ask("More", 1) if sys.argv[1] == "again" else sys.exit(3)
"""


@pytest.mark.parametrize(
    ("word", "after", "expected"),
    [
        ("exit", forever, ("harness_failed", True)),
        ("again", forever, ("harness_failed", False)),
        ("again", raising(ModelFailure("down")), ("model_failed", False)),
    ],
)
def test_a_program_that_fails_has_crashed_unless_its_call_was_not_answered(word, after, expected):
    command = pg.Command([sys.executable, "-c", AGENT, word])
    assert ended(run_one(Then(after, HELLO), command)) == expected


def parse(rollout):
    if rollout.reply == "down":
        raise pg.Failure("The grader is down.")
    return int(rollout.reply)


class Together:
    needs_group = True

    async def __call__(self, rollout):
        parse(rollout)
        return await score_together(self.sizes, rollout)

    async def sizes(self, rollouts):
        return [pg.Score(len(rollouts))] * len(rollouts)


def saying(replies):
    return pg.ScriptedModel(lambda _: replies.pop(0))


@pytest.mark.parametrize(("reward", "expected"), [(parse, [1, 1]), (Together(), [1, 2])])
def test_resuming_draws_an_outage_again_and_never_a_crash(reward, expected, tmp_path):
    env, replies = pg.Environment(["Hi"], reward=reward), ["1", "x", "down", "1", "1"]
    for _ in range(3):
        pg.evaluate(env, saying(replies), samples=3, out=tmp_path, limits=ANY_SHARE)
    rollouts = list(pg.read_rollouts(tmp_path))
    assert replies == ["1"] and [r.reply for r in rollouts if r.crashed] == ["x"]
    assert sorted(r.reward for r in rollouts if not r.crashed) == expected
    lines = list(map(json.loads, (tmp_path / "rollouts.jsonl").read_text().splitlines()))
    (crash,) = (line for line in lines if line.get("crashed"))
    assert (len(lines), crash["reward"], crash["status"]) == (4, None, "reward_failed")


def test_a_reward_that_mostly_crashes_stops_the_run_each_time(tmp_path):
    env, replies = pg.Environment(list("abc"), reward=parse), ["1", "x", "y"]
    for _ in range(2):
        with pytest.raises(pg.RunError, match=r"(?s)2 of 3 .* with a new --out"):
            pg.evaluate(env, saying(replies), out=tmp_path)
    pg.evaluate(env, saying(replies), out=tmp_path, limits=ANY_SHARE)
    assert sum(r.crashed for r in pg.read_rollouts(tmp_path)) == 2


def test_early_crashes_do_not_stop_the_resuming_of_a_run_that_was_within_the_limit(tmp_path):
    env = pg.Environment([str(n) for n in range(30)], reward=parse)
    model = pg.ScriptedModel(lambda m: "x" if int(m[0].content) < 12 else "1")
    pg.evaluate(env, model, out=tmp_path, limits=ANY_SHARE)
    assert pg.evaluate(env, model, out=tmp_path).statuses == {"finished": 18, "reward_failed": 12}


@pytest.mark.parametrize("fix", ["code", "file"])
def test_a_reward_that_always_crashed_can_be_fixed_in_place(fix, tmp_path):
    def needs_a_file(rollout):
        return int((tmp_path / "key").read_text())

    def run(reward):
        env = pg.Environment(list("abc"), reward=reward)
        return pg.evaluate(env, pg.ScriptedModel(["1"]), out=tmp_path / "run")

    with pytest.raises(pg.RunError):
        run(needs_a_file)
    (tmp_path / "key").write_text("1")
    assert run(parse if fix == "code" else needs_a_file).statuses == {"finished": 3}


def test_a_finished_run_of_nothing_but_crashes_is_not_drawn_again(tmp_path):
    env, replies = pg.Environment(["Hi"], reward=parse), ["x", "1"]
    for _ in range(2):
        pg.evaluate(env, saying(replies), out=tmp_path, limits=ANY_SHARE)
    assert replies == ["1"]


def test_rescoring_judges_a_rewards_crash_anew_and_keeps_a_harnesss(tmp_path):
    async def harness(episode):
        assert (await episode.chat("Hi")).content != "boom"

    def by_length(rollout):
        seen.append(rollout.reply)
        return 1 / (len(rollout.reply) - 2)

    old, new, seen = tmp_path / "old", tmp_path / "new", []
    env = pg.Environment(list("abc"), harness=harness, reward=parse)
    before = pg.evaluate(env, saying(["10", "abc", "boom"]), out=old, limits=ANY_SHARE)
    for _ in range(2):
        after = pg.rescore(old, by_length, out=new, limits=ANY_SHARE)
    found = {r.reply: (r.reward, r.crashed) for r in pg.read_rollouts(new)}
    assert found == {"10": (None, True), "abc": (1, False), "boom": (None, True)}
    assert sorted(seen) == ["10", "abc"]
    assert after.old_mean_reward == before.mean_reward == pytest.approx(10 / 3)


def test_an_image_that_the_model_cannot_take_is_not_held_against_it():
    async def refusing():
        raise Unsupported("it cannot take an image")

    def after_a_reply(*shown):
        async def harness(episode):
            await episode.chat("Hi")
            await episode.chat(["Look.", *shown] if shown else "Look.")

        return run_one(Then(refusing, pg.Message("assistant", "Hello.")), harness)

    refused = after_a_reply(pg.Image.from_url("https://image.invalid/a.png"))
    assert refused.status.failed and not refused.crashed and "take an image" in refused.error
    assert after_a_reply().crashed
