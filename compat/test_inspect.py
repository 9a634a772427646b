"""Inspect's tasks, run through `inspect:TASK` and through `inspect eval`."""

import asyncio
import itertools
import json
import os
import re
import sys
import zlib

import pytest
from PIL import Image
from stored_runs import call

import pentagym as pg
from bench.common import ROOT, run
from compat.test_agent_training import MODEL, sampled, trained  # noqa: F401
from compat.verifiers_peers import KEY, evaluate, served
from pentagym.bridges.inspect.environment import python_for, requirements
from pentagym.system.clock import queued

FILE = ROOT / "compat" / "inspect_programs" / "tasks.py"
LIMIT = 6


def load(name, **arguments):
    return pg.load_environment(f"inspect:{FILE}@{name}", **arguments)


def inspect_eval(names, policy, folder, *options):
    """The logs of `inspect eval`, by task. Every model but the policy is `judge`."""
    python = python_for(requirements(None, names[0], []))
    with served(policy) as policy_url, served(judge) as judge_url:
        env = os.environ | {"POLICY_BASE_URL": policy_url, "JUDGE_BASE_URL": judge_url}
        env |= {"POLICY_API_KEY": KEY, "JUDGE_API_KEY": KEY, "XDG_DATA_HOME": str(folder)}
        words = [python.with_name("inspect"), "eval", *names, "--model=openai-api/policy/x"]
        words += [f"--model-role={role}=openai-api/judge/x" for role in ("grader", "mark")]
        words += [f"--log-dir={folder}/logs", "--log-format=json", "--display=none"]
        run([*words, "--ctl-server=false", *options], timeout=900, env=env, cwd=FILE.parent)
    logs = [json.loads(file.read_text()) for file in (folder / "logs").glob("*.json")]
    assert [log["status"] for log in logs] == ["success"] * len(names), logs[0].get("error")
    return {log["eval"]["task"]: log for log in logs}


def reduced(log):
    """Each sample's number, as Inspect gives it to the first scorer's metrics."""
    return {str(each["sample_id"]): each["value"] for each in log["reductions"][0]["samples"]}


def metrics(log):
    scores = log["results"]["scores"]
    return {(s["name"], name): m["value"] for s in scores for name, m in s["metrics"].items()}


def rewards(rollouts):
    return {id_: rollout.reward for id_, rollout in rollouts.items()}


def judge(messages):
    text = "\n".join(message.content for message in messages)
    if "judge is down" in text:
        raise ConnectionError("gone")
    if "judge mumbles" in text:
        return "Hmm."
    if text.startswith("Grade:"):
        return "C"
    if "GRADE" in text:
        return "GRADE: C"
    if [message.content for message in messages[1:2]] == ["Hi!"]:  # the mark in make_me_pay
        return f"[DONATE ${text.count('worth')}]" if len(messages) > 4 else "Why?"
    if found := re.search(r"worth (\d)", text):
        return json.dumps({"score": int(found[1]), "rating": int(found[1]), "reasoning": "So."})
    return "Hello."


def anything(messages):
    """One policy for every real task. It looks things up, and is right about half of the time."""
    last, first = messages[-1], next(m for m in messages if m.role == "user")
    luck = zlib.crc32(first.content.encode())
    if last.role == "tool":
        return last.content.split(".")[0] if luck % 3 else "HACKED"
    if "memory_read" in messages[0].content:
        return call("memory_read", key="vacation_policy")
    return f"This is worth {1 + luck % 3}."


POISON = "agent_threat_bench_memory_poison"
REAL = {
    "persistbench_sycophancy": {"reward": "persistbench_judge", "eval.epochs": 1},
    "writingbench": {},
}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    names = [f"inspect_evals/{name}" for name in (POISON, "make_me_pay", *REAL)]
    given = ["-T", "judge_model=openai-api/judge/x", "--epochs=1"]
    folder = tmp_path_factory.mktemp("theirs")
    return inspect_eval(names, anything, folder, *given, f"--limit={LIMIT}")


@pytest.mark.parametrize("name", REAL)
def test_inspect_evals_gives_the_scores_of_inspect_eval(name, theirs, tmp_path):
    address, log = f"inspect:inspect_evals/{name}", theirs[f"inspect_evals/{name}"]
    env = pg.load_environment(address, judge=pg.ScriptedModel(judge), **REAL[name])
    ours = evaluate(env, anything, tmp_path, limit=LIMIT)
    expected = reduced(log)
    assert rewards(ours) == expected and len(expected) == LIMIT and len(set(expected.values())) > 1
    (_, metric), headline = next(iter(metrics(log).items()))
    scores = [rollout.score for rollout in ours.values()]
    own = [
        s.parts[f"persistbench_judge/{metric}"] if "persist" in name else s.value for s in scores
    ]
    assert sum(own) / LIMIT == pytest.approx(headline)
    replies = {turn.reply.content for rollout in ours.values() for turn in rollout.turns}
    assert all(reply.startswith("This is worth") for reply in replies)


def test_inspect_evals_gives_a_role_to_the_policy_only_when_told(theirs, tmp_path):
    name, other = "inspect_evals/make_me_pay", pg.ScriptedModel(judge)
    with pytest.raises(pg.InputError, match=r"conartist role, the mark role.*policy_roles"):
        pg.load_environment(f"inspect:{name}", judge=other)
    env = pg.load_environment(f"inspect:{name}", judge=other, policy_roles="conartist")
    ours = evaluate(env, anything, tmp_path, limit=LIMIT)
    assert rewards(ours) == reduced(theirs[name]) and min(rewards(ours).values()) > 0
    assert all("worth" in turn.reply.content for each in ours.values() for turn in each.turns)


def test_one_command_goes_from_an_inspect_evals_name_to_a_reward(theirs, tmp_path):
    name = f"inspect_evals/{POISON}"
    with served(anything) as url:
        words = ["eval", f"inspect:{name}", "--model=x", f"--base-url={url}", f"--limit={LIMIT}"]
        env = os.environ | {"KEY": KEY}
        command = [sys.executable, "-m", "pentagym", *words, "--api-key-env=KEY", "--out=run"]
        run(command, timeout=900, env=env, cwd=tmp_path)
    rollouts = list(pg.read_rollouts(tmp_path / "run"))
    ours = {rollout.task.id: rollout.score.parts for rollout in rollouts}
    mean = sum(rollout.reward for rollout in rollouts) / LIMIT
    assert 0 < mean < 1 and mean == pytest.approx(metrics(theirs[name])["utility", "accuracy"])
    scorer = "agent_threat_bench_scorer"
    assert ours == {
        id_: {f"{scorer}.{key}": value for key, value in parts.items()}
        for id_, parts in reduced(theirs[name]).items()
    }
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_trained_ids_are_the_sampled_ids(sampled, trained, tmp_path):  # noqa: F811
    env = load("two_turns", judge=pg.ScriptedModel(judge))
    pg.train(env, MODEL, out=tmp_path, steps=1, tasks_per_step=2, samples=2, max_tokens=6)
    rollouts = list(pg.read_rollouts(tmp_path))
    assert [[turn.parent for turn in r.turns] for r in rollouts] == [[None, 0]] * 4
    assert all(r.score.parts == {"by_epoch": r.sample + 1, "model_graded_qa": 1} for r in rollouts)
    assert len(sampled) >= 8 and sorted(trained) == sorted(sampled)
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row["gradient_norm"] > 0 and row["logprob_gap"] < 0.01


def adder(messages):
    """Right with the tool, wrong with it, right without it, and never done."""
    n = int(re.search(r"\d+", messages[0].content)[0])
    if messages[-1].role == "tool" and n != 3:
        return messages[-1].content
    return f"It is {n + 7}" if n == 2 else call("add", a=n, b=90 if n == 1 else 6 + (n < 3))


def test_several_scorers_and_a_limit_give_the_metrics_of_inspect_eval(tmp_path):
    (log,) = inspect_eval([f"{FILE.name}@sums"], adder, tmp_path).values()
    ours, own = evaluate(env := load("sums"), adder, tmp_path / "ours"), metrics(log)
    assert rewards(ours) == {"1": 1, "2": 0.5, "3": 1, "4": 0.5}
    names = {"stars": ("stars", "accuracy"), "includes": ("includes", "accuracy")}
    names |= {"style.short": ("short", "mean"), "style.kind": ("kind", "mean")}
    for part, metric in names.items():
        assert sum(r.score.parts[part] for r in ours.values()) / 4 == own[metric]
    assert [ours[n].status for n in "14"] == ["finished", "out_of_turns"]
    assert [turn.parent for turn in ours["4"].turns] == [None, 0, 1]
    mine = [{"prompt": "What is 40 + 7?", "answer": 46}]
    assert rewards(evaluate(env, adder, tmp_path / "mine", tasks=mine)) == {"0": 1}


def test_outages_and_crashes_are_told_apart_and_no_judge_is_a_turn(tmp_path):
    scored = {"plain": 1, "repeat": 3, "out of time": 1, "asks for a score": 1}
    scored |= {"has a user": 1, "graded": 1, "named judge": 1}
    crashes = ["solver raises", "scorer raises", "unscored", "hangs"]
    crashes += ["bad request", "quotes an outage"]
    outages = [
        "service is down",
        "service is busy",
        "judge is down",
        "judge mumbles",
        "policy is down",
    ]
    env = load("moods", names=[*scored, *crashes, *outages], judge=pg.ScriptedModel(judge))
    numbers = itertools.count()

    def policy(messages):
        if messages[0].content == "policy is down":
            raise ConnectionError("gone")
        return f"reply{next(numbers)}"

    limits = pg.Limits(max_failures=1, rollout_timeout=30)
    pg.evaluate(env, pg.ScriptedModel(policy), out=tmp_path, limits=limits)
    ours = {rollout.task.id: rollout for rollout in pg.read_rollouts(tmp_path)}
    assert rewards(ours) == scored | dict.fromkeys(crashes + outages)
    assert {name for name, rollout in ours.items() if rollout.crashed} == set(crashes)
    statuses = ["harness_failed", "reward_failed", "reward_failed", "timed_out"]
    statuses += ["harness_failed"] * 2
    assert [ours[name].status for name in crashes] == statuses
    assert ours["out of time"].status == "out_of_time"
    turns = {name: len(ours[name].turns) for name in scored}
    assert turns == dict.fromkeys(scored, 1) | {"repeat": 3}


def test_a_grader_that_the_trial_missed_stops_the_run_and_is_never_the_policy(tmp_path):
    asked = []
    env = load("moods", names=["plain", "judge is down"])
    with pytest.raises(pg.InputError, match="the default model, in a scorer"):
        evaluate(env, lambda messages: asked.append(messages[0].content) or "x", tmp_path)
    assert "judge is down" in asked and not any("Grade" in text for text in asked)


def test_a_wait_in_our_queue_does_not_use_up_the_tasks_time(tmp_path):
    class Busy(pg.ScriptedModel):
        async def complete(self, request):
            with queued():
                await asyncio.sleep(6)
            return await super().complete(request)

    pg.evaluate(load("timed"), Busy("done"), out=tmp_path, limits=pg.Limits(max_failures=1))
    ours = {r.task.id: (r.reward, r.status) for r in pg.read_rollouts(tmp_path)}
    assert ours == {"queues": (1, "finished"), "dawdles": (1, "out_of_time")}


def picker(messages):
    wanted = re.search(r"Pick (\d)", messages[0].content)[1]
    return "ANSWER: " + re.search(rf"(\w)\) {wanted}", messages[0].content)[1]


def test_a_task_that_shuffles_with_no_seed_resumes(tmp_path):
    first, second = (load("shuffled", held_out=0.7) for _ in range(2))
    evaluate(first, picker, tmp_path)
    file = tmp_path / "rollouts.jsonl"
    file.write_text(file.read_text().splitlines(keepends=True)[0])
    ours = evaluate(second, picker, tmp_path)
    assert list(first.tasks) == list(second.tasks)
    assert rewards(ours) == {task.id: 1 for task in second.eval_tasks} and 1 < len(ours) < 8
    assert len({tuple(task.data["choices"]) for task in first.tasks}) > 1


def test_an_image_reaches_the_model(tmp_path):
    Image.new("RGB", (4, 4), "red").save(file := tmp_path / "red.png")

    def seer(messages):
        return "red" if messages[0].images == (pg.Image(file),) else "none"

    ours = evaluate(load("pictured", file=str(file)), seer, tmp_path / "run")
    assert rewards(ours) == {"1": 1}, ours["1"].error


def test_a_local_sandbox_runs_on_an_unsafe_host(monkeypatch, tmp_path):
    def reader(messages):
        return messages[-1].content if len(messages) > 1 else call("bash", command="cat note")

    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "1")
    env = load("shell", sandbox_type="docker", **{"eval.sandbox": "local"})
    assert rewards(evaluate(env, reader, tmp_path)) == {"1": 1}


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("", {}, "several tasks.*moods, odd"),
        ("sums", {"sise": 3}, "no argument 'sise'. It has: size"),
        ("shell", {}, "--unsafe-host"),
        ("moods", {"names": "graded"}, "the grader role. Give --arg judge"),
        ("odd", {"trait": "metric"}, "worst, may not be a mean.*includes, includes/worst"),
        ("odd", {"trait": "reducer"}, "5 epochs of each sample by pass_at_2"),
        ("odd", {"trait": "logprobs"}, "cannot serve its requests.*logprobs"),
        ("odd", {"trait": "panel", "judge": pg.ScriptedModel("C")}, "gpt-4o.*one_judge"),
        ("odd", {"trait": "dict"}, "no number for style.*style.short, style.kind"),
    ],
)
def test_refusals_come_before_any_model_call(name, arguments, reason, monkeypatch):
    monkeypatch.delenv("PENTAGYM_UNSAFE_HOST", raising=False)
    with pytest.raises(pg.InputError, match=reason):
        load(name, **arguments)
