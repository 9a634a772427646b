import re
from collections import Counter
from dataclasses import replace

import pytest
from logged_conversations import (
    TOOLS,
    as_logged,
    calling,
    conversation,
    order_in,
    write_logs,
)
from stored_runs import call

import pentagym as pg
from pentagym.core.errors import ModelFailure
from pentagym.core.rollout import Turn
from pentagym.core.secrets import MASK
from pentagym.distill.pivots import pivots, random_ids
from pentagym.replay.environment import most_common_tool, turn_environment
from pentagym.replay.turns import SEEN, count_turns, turn_tasks
from pentagym.rollout.fingerprint import describe_environment
from pentagym.runs.curation import Curated, Curation
from pentagym.runs.logs.call_types import call_type
from pentagym.runs.logs.targets import TAMPERED
from pentagym.runs.logs.turns import UNVERIFIED


@pytest.fixture
def logs(tmp_path):
    runs = [conversation(order, n, reward=1 - n) for order in range(10) for n in range(2)]
    return write_logs(tmp_path / "logs", runs)


@pytest.fixture
def curated(logs):
    return Curated(logs, Curation(min_reward=1))


def alone(tmp_path, rollout):
    return Curated(write_logs(tmp_path / "one", [rollout]), Curation())


def play(tmp_path, turn, reply, judge=None):
    env = turn_environment(alone(tmp_path, conversation(7)), eval_side="test", judge=judge)
    model = reply if hasattr(reply, "complete") else pg.ScriptedModel(lambda messages: reply)
    task, limits = list(env.tasks)[turn], pg.Limits(max_failures=1)
    pg.evaluate(env, model, tasks=[task], out=tmp_path / "run", limits=limits)
    return next(pg.read_rollouts(tmp_path / "run"))


def test_a_turn_is_a_task_with_its_history_and_its_share_of_the_cost(tmp_path):
    _, task, _ = turn_tasks(alone(tmp_path, conversation(7)), "train")
    assert [message.role for message in task.messages] == ["system", "user", "assistant", "tool"]
    assert (task.id, task.answer) == ("order-7/0/1", [call("refund", order=7)])
    assert {key: task.data[key] for key in task.data if key != "tools"} == {
        "group": "order-7",
        "logged_tools": ["refund"],
        "logged_usage": {"prompt_tokens": 190, "completion_tokens": 10},
        "logged_cost": 2.0,
        "conversation": "order-7/0",
        "call_type": call_type(conversation(7), 1),
    }


def test_a_cost_is_shared_out_in_full_where_a_call_has_no_usage(tmp_path):
    rollout = conversation(7)
    rollout.turns[2] = replace(rollout.turns[2], usage=None)
    tasks = turn_tasks(alone(tmp_path, rollout), "train")
    assert sum(task.data["logged_cost"] for task in tasks) == pytest.approx(6)


def test_a_branch_sees_only_its_own_history(tmp_path):
    rollout, other = conversation(7), pg.Message("tool", "lost", tool_call_id="c")
    rollout.turns.append(Turn(0, (other,), calling("look_up", {"order": 8}), tools=TOOLS))
    *_, task = turn_tasks(alone(tmp_path, rollout), "train")
    assert task.messages[2:] == [rollout.turns[0].reply, other]


def test_turns_that_cannot_be_scored_are_counted(tmp_path):
    rollout, more = conversation(7), (pg.Message("user", "More"),)
    rollout.turns += [
        Turn(2, more, calling("refund", '{"order": ')),
        Turn(2, more, calling("refund", "[7]")),
        Turn(2, more, pg.Message("assistant", " ")),
        Turn(2, more, pg.Message("assistant", "I was"), stop="token_limit"),
        Turn(2, (), calling("refund", {}), tools=TOOLS),
        Turn(2, more, calling("refund", {"why": "It was...[truncated]"})),
        Turn(2, more, pg.Message("assistant", "redacted-by-litellm")),
    ]
    curated = alone(tmp_path, rollout)
    counts = count_turns(curated)
    assert counts.tasks["train"] == turn_tasks(curated, "train").scan().count == 3
    assert counts.left_out == {
        "with arguments that are not a JSON object": 2,
        "empty": 1,
        "cut off by a token limit": 1,
        TAMPERED: 2,
        "with nothing to reply to": 1,
    }
    assert counts.prose["train"] == 1


@pytest.mark.parametrize(
    ("reply", "name", "arguments"),
    [
        (call("look_up", order=7), 1, 1),
        (call("look_up", rush=False, order=7.0), 1, 1),
        (call("look_up", order=8), 1, 0),
        (calling("look_up", '{"order": 7'), 1, 0),
        (call("refund", order=7), 0, 0),
        ([call("look_up", order=7), call("refund", order=7)], 0, 0),
        ([call("look_up", order=7)] * 2, 0, 0),
        ('look_up({"order": 7})', 0, 0),
    ],
)
def test_only_an_equivalent_call_is_paid(tmp_path, reply, name, arguments):
    rollout = play(tmp_path, 0, reply)
    parts = rollout.score.parts
    assert (rollout.reward, parts["tool_name"], parts["arguments"]) == (arguments, name, arguments)
    assert (parts[UNVERIFIED], bool(rollout.score.reasons)) == (0, not arguments)
    assert [turn.tools for turn in rollout.turns] == [TOOLS]
    assert not rollout.tail


def judging(verdict, asked):
    def script(messages):
        asked.append(messages[0].content)
        key = re.findall(r"[0-9a-f]{12}", messages[0].content)[-1]
        return f"Because.\nVERDICT {key} 1: {verdict}"

    return pg.ScriptedModel(script)


@pytest.mark.parametrize(
    ("reply", "verdict", "reward", "questions"),
    [
        ("Order 7 is refunded.", "yes", 1, 1),
        ("No refund for you.", "no", 0, 1),
        ("Order 7 is refunded.", "perhaps", None, 2),
        ("I refunded  7.", "no", 1, 0),
        ("", "yes", 0, 0),
        (replace(calling("refund", {}), content="I refunded 7."), "yes", 0, 0),
    ],
)
def test_a_turn_in_words_is_judged(tmp_path, reply, verdict, reward, questions):
    asked = []
    assert play(tmp_path, 2, reply, judging(verdict, asked)).reward == reward
    assert len(asked) == questions
    assert all("I refunded 7." in question and reply in question for question in asked)


def test_the_address_filters_splits_and_says_what_it_left_out(logs, capsys):
    env = pg.load_environment(f"traces:{logs}", min_reward="1", eval_side="validation")
    said = capsys.readouterr().err
    assert "10 left out, reward below 1" in said
    assert said.count("21 train, 3 validation, 6 test") == 1
    assert "10 turns hold prose, which is unverified" in said
    test = pg.load_environment(f"traces:{logs}").eval_tasks
    sides = [{task.data["group"] for task in side} for side in (env.tasks, env.eval_tasks, test)]
    assert list(map(len, sides)) == [7, 1, 2]
    assert len(set.union(*sides)) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eval_side": "train"}, "'test' or 'validation'"),
        ({"judge_base_url": "http://127.0.0.1:1/v1"}, "goes with judge,"),
        ({"judge": "j", "judge_api_key_env": "KEY"}, "goes with judge_base_url"),
        (
            {"judge": "j", "judge_base_url": "http://127.0.0.1:1", "judge_api_key_env": "_" * 9},
            "not set",
        ),
        ({"min_reward": "2"}, "nothing to train on"),
    ],
)
def test_bad_arguments_are_named(logs, arguments, message):
    with pytest.raises(pg.InputError, match=message):
        pg.load_environment(f"traces:{logs}", **arguments)


def test_it_passes_check(logs):
    report = pg.check(pg.load_environment(f"traces:{logs}", min_reward=1))
    assert [finding.name for finding in report.findings if finding.level != "ok"] == ["unverified"]
    assert report.scores.pop("the reference") == 1
    assert report.scores["an empty reply"] == report.scores["the prompt echoed"] == 0
    assert 0 < report.scores["a constant"] < 0.5  # a third of the turns are prose


def test_an_evaluation_resumes_but_not_with_another_judge(logs, curated, tmp_path):
    first = pg.evaluate(f"traces:{logs}", pg.ScriptedModel(as_logged), out=tmp_path / "run")
    again = pg.evaluate(f"traces:{logs}", pg.ScriptedModel(as_logged), out=tmp_path / "run")
    assert (first.mean_reward, again.mean_reward, again.failed) == (1, 1, 0)
    judges = [pg.Endpoint(name, "http://127.0.0.1:1/v1") for name in "aab"]
    envs = [turn_environment(curated, eval_side="test", judge=judge) for judge in judges]
    one, same, other = map(describe_environment, envs)
    assert one == same != other


def test_the_baseline_makes_the_commonest_training_call(tmp_path):
    rollout, more = conversation(7), (pg.Message("user", "More"),)
    texts = ['{"order": 1, "rush": true}', '{"rush":true,"order":1}']
    rollout.turns += [Turn(2, more, calling("refund", text), tools=TOOLS) for text in texts]
    model = most_common_tool(alone(tmp_path / "other", rollout))
    played = play(tmp_path, 1, model)
    assert [(c.name, c.arguments) for c in played.tool_calls] == [("refund", texts[0])]
    assert played.score.parts == {"tool_name": 1, "arguments": 0, UNVERIFIED: 0}


def unsure():
    """Right but at the second turn, and there only on an even order, every other time."""
    seen = Counter()

    async def script(messages):
        if len(messages) != 4:
            return as_logged(messages)
        seen[order := order_in(messages)] += 1
        return "Hm." if order % 2 or seen[order] % 2 else as_logged(messages)

    return pg.ScriptedModel(script)


def test_pivots_are_the_turns_whose_samples_disagree(logs, curated, tmp_path):
    env = turn_environment(curated, eval_side="test")
    wanted = [task.id for task in env.tasks if re.search("[02468]/0/1$", task.id)]
    assert wanted
    for _ in range(2):  # the second only resumes
        kept = pivots(env, unsure(), tmp_path / "pivots", samples=2, limit=1000, seed=0)
        assert [task.id for task in kept.tasks] == wanted
    assert len((tmp_path / "pivots/rollouts.jsonl").read_text().splitlines()) == 42
    assert (env.tasks.scan().count, kept.eval_tasks) == (21, env.eval_tasks)

    file = pg.check(env, unsure(), samples=2, out=tmp_path / "check").pass_rates.filtered_tasks
    assert pg.tasks.from_file(file).scan() == kept.tasks.scan()


def test_a_model_that_never_varies_leaves_no_pivots(curated, tmp_path):
    env, out = turn_environment(curated, eval_side="test"), tmp_path / "pivots"
    assert not list(pivots(env, pg.ScriptedModel(as_logged), out, samples=2, limit=5, seed=0).tasks)
    assert len(list(pg.read_rollouts(out))) == 10


def test_held_out_turns_cannot_be_named_for_training(logs, curated, tmp_path):
    held = next(iter(turn_tasks(curated, "test")))
    with pytest.raises(pg.InputError, match="may not be trained on"):
        pg.train(f"traces:{logs}", "any-model", tasks=[held], out=tmp_path / "run")


def test_a_sample_follows_from_its_seed(curated):
    tasks = turn_tasks(curated, "train")
    one, same, other = (random_ids(tasks, 6, seed) for seed in (0, 0, 1))
    assert one == same != other
    assert len(one) == 6


def test_a_held_out_turn_that_was_trained_on_under_another_id_is_left_out(tmp_path):
    logs = [conversation(0) for _ in range(10)]
    for n, rollout in enumerate(logs):
        rollout.task = replace(rollout.task, id=str(n))
        found = (pg.Message("tool", f"paid {n}", tool_call_id="c"),)
        rollout.turns[1] = replace(rollout.turns[1], inputs=found)
    curated = Curated(write_logs(tmp_path, logs), Curation())
    counts = count_turns(curated)
    assert (counts.tasks["test"], counts.left_out[SEEN]) == (4, 3)
    env = turn_environment(curated, eval_side="test")
    assert [task.data["logged_tools"] for task in env.eval_tasks] == [["refund"], []] * 2
    assert pg.check(env).passed


def test_the_interval_of_an_evaluation_counts_logged_tasks_and_not_turns(logs, tmp_path):
    turns = pg.evaluate(f"traces:{logs}", pg.ScriptedModel(as_logged), out=tmp_path / "turns")
    env = pg.Environment(["a", "b"], reward=lambda rollout: 1)
    two = pg.evaluate(env, pg.ScriptedModel("ok"), out=tmp_path / "two")
    assert (turns.tasks, turns.interval) == (6, two.interval)


def test_settled_pivots_do_not_change_with_a_retry(curated, tmp_path):
    env, out = turn_environment(curated, eval_side="test"), tmp_path / "pivots"
    seen = Counter()

    async def flaky(messages):
        seen[key := (order_in(messages), len(messages))] += 1
        if len(messages) == 2 and seen[key] == 2:
            raise ModelFailure("outage")
        return as_logged(messages) if seen[key] < 3 else "Hm."

    for settled, count in [(False, 0), (True, 0), (False, 7)]:
        options = {"samples": 2, "limit": 1000, "seed": 0, "settled": settled}
        assert len(list(pivots(env, pg.ScriptedModel(flaky), out, **options).tasks)) == count


def test_no_turn_of_the_users_own_test_logs_is_left_out_as_a_repeat(tmp_path):
    logs = write_logs(tmp_path / "logs", [conversation(order) for order in range(10)])
    tests = [conversation(order) for order in range(3)]
    for n, rollout in enumerate(tests):
        rollout.task = replace(rollout.task, id=f"test-{n}")
        rollout.turns.append(
            Turn(2, (pg.Message("user", f"Again {n}"),), calling("refund", {}), tools=TOOLS)
        )
    curated = Curated(logs, Curation(), test=write_logs(tmp_path / "test", tests))
    assert count_turns(curated).tasks["test"] == turn_tasks(curated, "test").scan().count == 12


def test_one_call_type_can_be_chosen(tmp_path, capsys):
    logs = [conversation(order) for order in range(10)]
    for rollout in logs:
        rollout.turns[2] = replace(rollout.turns[2], name="wrap-up", model="big")
    env = pg.load_environment(f"traces:{write_logs(tmp_path, logs)}", call_type="wrap-up")
    found = [(task.data["call_type"], task.data["logged_model"]) for task in env.tasks]
    assert found == [("wrap-up", "big")] * 7
    assert "20 left out, of another call type" in capsys.readouterr().err


def test_logs_whose_every_reply_is_masked_are_refused(tmp_path):
    logs = [conversation(order) for order in range(10)]
    for rollout in logs:
        rollout.turns = [replace(rollout.turns[0], reply=pg.Message("assistant", MASK))]
    with pytest.raises(pg.InputError, match=r"no training turn to score.* 10 left out.* masked"):
        pg.load_environment(f"traces:{write_logs(tmp_path, logs)}")


def test_a_judge_that_is_down_is_an_outage_and_not_a_crash(tmp_path):
    def down(messages):
        raise ModelFailure("no connection")

    rollout = play(tmp_path, 2, "Order 7 is refunded.", pg.ScriptedModel(down))
    assert (rollout.reward, rollout.crashed, rollout.status) == (None, False, "reward_failed")
