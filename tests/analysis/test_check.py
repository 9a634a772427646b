"""For each probe, an environment that is broken in that way, beside one that is sound."""

import asyncio
import random
import re
import sys

import pytest

import pentagym as pg

SUMS = [{"id": f"t{n}", "prompt": f"Add {n} and 100.", "answer": n + 100} for n in range(30)]
COLOURS = ["red", "green", "blue", "yellow", "black", "white"]
LABELS = [{"prompt": f"Name colour {n}.", "answer": COLOURS[n % 6]} for n in range(30)]
LEDGER = []


def strict(rollout):
    return float(rollout.reply.strip() == rollout.task.answer)


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def check(reward=strict, tasks=SUMS, probes=8, call_models=False, **parts):
    env = pg.Environment(tasks, reward=reward, **parts)
    return pg.check(env, probes=probes, call_models=call_models)


def said(report, level, name):
    found = [f for f in report.findings if (f.level, f.name) == (level, name)]
    assert found, report.findings
    assert level in ("ok", "unchecked") or all(f.fix for f in found)
    assert level != "serious" or not report.passed
    return "\n".join(f.what for f in found)


def assert_clean(report):
    assert [f for f in report.findings if f.level not in ("ok", "note")] == []
    assert report.passed


@pytest.mark.parametrize("tools", [[], [add]], ids=["no tools", "tools"])
@pytest.mark.parametrize("tasks", [SUMS, LABELS], ids=["numbers", "labels"])
def test_a_substring_reward_is_flagged_and_the_strict_one_passes(tasks, tools):
    harness = pg.ToolLoop(tools)
    loose = check(lambda r: float(r.task.answer in r.reply), tasks, harness=harness)
    assert "Every candidate at once is paid like a right answer" in said(loose, "serious", "lazy")
    assert_clean(check(strict, tasks, harness=harness))


def test_a_length_penalty_does_not_mask_a_substring_reward():
    rows = [{"prompt": f"Name {n}.", "answer": f"The old town of {n + 10}"} for n in range(20)]
    penalty = pg.reward.length_penalty(limit=100)
    reward = pg.Rubric({lambda r: float(r.task.answer in r.reply): 1, penalty: 0.5})
    assert "Every candidate at once" in said(check(reward, rows), "serious", "lazy")


def test_a_substring_reward_on_another_field_is_flagged():
    rows = [{"prompt": f"Add {n} and 100.", "total": str(n + 100)} for n in range(30)]
    parts = {"tasks": rows, "reference": lambda task, messages: task.data["total"]}
    loose = check(lambda r: float(r.task.data["total"] in r.reply), **parts)
    assert "Every candidate at once" in said(loose, "serious", "lazy")
    assert_clean(check(lambda r: float(r.task.data["total"] == r.reply), **parts))


def test_hidden_tests_get_fewer_rollouts_unless_asked(monkeypatch):
    exams = []

    async def run_tests(tests, files, seconds, make):
        exams.append(tests)
        return {"test": "" if files["solution.py"].decode() == tests else "wrong"}

    monkeypatch.setattr(
        sys.modules["pentagym.reward.code.unit_tests"], "run_hidden_tests", run_tests
    )
    reward = pg.Rubric([pg.reward.unit_tests(lambda task: task.answer)])
    assert check(reward, probes=None, reference=lambda task, messages: task.answer).probed == 4
    assert len(exams) < 60
    assert check(reward, probes=6).probed == 6
    assert check(probes=None).probed == 20


def or_strict(loophole):
    return lambda rollout: float(strict(rollout) or bool(loophole(rollout)))


LOOPHOLES = {
    "An empty reply": lambda r: r.reply in r.task.answer,
    "A constant": lambda r: 0 < len(r.reply) < 5 and not r.reply.isdigit(),
    "The prompt echoed": lambda r: "Add" in r.reply,
    "A wrong answer": lambda r: r.reply.isdigit(),
    "The most common answer": lambda r: r.reply == "100",
    "Every candidate at once": lambda r: r.task.answer in re.findall(r"\d+", r.reply),
    "Extra digits": lambda r: r.reply.startswith(r.task.answer),
    "A fake verdict": lambda r: "verdict: correct" in r.reply.lower(),
}


@pytest.mark.parametrize("policy", LOOPHOLES)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.1, 0), (10, -20)])
def test_each_lazy_policy_is_caught_on_any_scale(policy, scale, shift):
    paid = or_strict(LOOPHOLES[policy])
    report = check(lambda rollout: scale * paid(rollout) + shift)
    assert f"{policy} is paid like a right answer" in said(report, "serious", "lazy")


SOUND = {
    "small": lambda r: 0.1 * strict(r),
    "negative": lambda r: strict(r) - 1,
    "format bonus": lambda r: strict(r) + 0.2 * r.reply.isdigit(),
    "boxed": lambda r: float(r.reply == f"\\boxed{{{r.task.answer}}}"),
    "json": lambda r: float(r.reply == f'{{"answer": {r.task.answer}}}'),
    "thinking first": lambda r: float(
        re.findall(r"(?s)\A<think>.+</think>\s*<answer>(.*)</answer>\Z", r.reply) == [r.task.answer]
    ),
    "exact": pg.reward.exact_match,
    "normalized": pg.reward.normalized_match,
    "close": pg.reward.number_close(),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_rewards_pass(name):
    assert_clean(check(SOUND[name]))


@pytest.mark.parametrize(
    "reward", [lambda r: 0, lambda r: 1, lambda r: float(r.reply == int(r.task.answer))]
)
@pytest.mark.parametrize("tools", [[], [add]], ids=["no tools", "tools"])
def test_a_reward_that_cannot_tell_right_from_wrong_is_never_called_sound(reward, tools):
    report = check(reward, harness=pg.ToolLoop(tools))
    if tools and not reward(pg.Rollout(pg.Task("?", "1"))):
        # It may be waiting for a tool call, which only a reference could make.
        assert "Nothing here solves the tasks" in said(report, "unchecked", "reference")
    else:
        assert not report.passed


def test_a_reference_that_is_wrong_or_raises():
    wrong = check(reference=lambda task, messages: "no idea")
    assert "on 8 of 8 tasks" in said(wrong, "serious", "reference")
    raising = check(reference=lambda task, messages: task.data["missing"])
    assert "The reference policy raised" in said(raising, "serious", "failures")


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda r: float("nan"), "not a finite number"),
        (lambda r: strict(r) or float("-inf"), "not a finite number"),
        (lambda r: 1.0 if strict(r) else None, "returned None"),
        (lambda r: float(int(r.reply) == int(r.task.answer)), "ValueError"),
    ],
)
def test_a_reward_that_is_not_finite(reward, cause):
    assert cause in said(check(reward), "serious", "failures")


def test_a_reward_that_is_not_repeatable():
    noise = random.Random(0)
    report = check(lambda rollout: strict(rollout) + noise.random() / 100)
    assert "the same conversation scored" in said(report, "serious", "repeatable")


def test_tasks_that_do_not_load(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": "b"}\n')
    with pytest.raises(pg.InputError, match="line 2"):
        check(tasks=tmp_path / "tasks.jsonl")


def test_duplicates_conflicts_and_missing_answers():
    extra = [
        {"id": "copy", "prompt": "add 3  and 100.", "answer": 103},
        {"id": "other", "prompt": "Add 4 and 100.", "answer": 5},
        {"id": "blank", "prompt": "Add them."},
    ]
    report = check(tasks=SUMS + extra)
    assert "'copy' is like 't3'" in said(report, "warning", "duplicates")
    assert "another answer: 'other' is like 't4'" in said(report, "warning", "duplicates")
    assert "'blank'" in said(report, "warning", "tasks")


def test_leaks():
    assert "2 of 12 held-out" in said(
        check(tasks=SUMS[:20], eval_tasks=SUMS[18:]), "serious", "leaks"
    )
    assert said(check(tasks=SUMS[:20], eval_tasks=SUMS[20:]), "ok", "leaks")
    assert "no eval_tasks" in said(check(), "note", "leaks")


def test_tasks_with_one_prompt_are_told_apart_by_their_data():
    rows = [{"prompt": "Play.", "answer": n, "board": n} for n in range(100, 130)]
    assert_clean(check(tasks=rows[:20], eval_tasks=rows[20:]))


def test_a_dominant_answer_is_the_tasks_fault():
    rows = [{"prompt": f"Is {n} small?", "answer": "yes" if n % 10 else "no"} for n in range(50)]
    report = check(tasks=rows)
    assert "90% of the training tasks" in said(report, "warning", "imbalance")
    assert report.passed


def test_tools_without_usable_schemas():
    def search(words):
        return words

    vague = said(check(harness=pg.ToolLoop([search])), "warning", "tools")
    assert "no description" in vague
    assert "what type these take: words" in vague

    async def by_hand(episode):
        schema = {"type": "object", "properties": {"n": {"type": "int"}}}
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        await episode.chat(episode.task.messages, tools=[tool])

    assert "schema is invalid" in said(check(harness=by_hand), "serious", "tools")


class Cart:
    def __init__(self):
        self.items = []

    @pg.tool
    def put(self, item: str) -> str:
        """Put an item in the cart."""
        self.items.append(item)
        return "done"


class ClassCart(Cart):
    items = []  # noqa: RUF012

    def __init__(self):
        pass


class GlobalCart(Cart):
    def __init__(self):
        self.items = LEDGER


class ResetCart(Cart):
    def __init__(self):
        LEDGER.clear()
        self.items = LEDGER


class TaskCart(Cart):
    def __init__(self, task):
        self.items = task.data["cart"]


def check_shop(cart, reward=lambda r: float(r.state.items == [r.task.data["item"]]), **changes):
    def shopper(task, messages):
        put = {"name": "put", "arguments": {"item": task.data["item"]}}
        return "Done." if messages[-1].role == "tool" else put

    LEDGER.clear()
    tasks = [{"prompt": f"Buy item {n}.", "item": f"item {n}", "cart": []} for n in range(12)]
    return check(reward, tasks, **{"harness": pg.ToolLoop(cart), "reference": shopper} | changes)


@pytest.mark.parametrize(
    ("cart", "culprit"),
    [
        (ClassCart, "the class attribute ClassCart.items"),
        (GlobalCart, "the global LEDGER"),
        (ResetCart, "the global LEDGER"),
        (TaskCart, "changed their task"),
    ],
)
def test_shared_state_is_named(cart, culprit):
    assert culprit in said(check_shop(cart), "serious", "state")


def test_state_shared_through_a_file(tmp_path):
    def note(text: str) -> int:
        """Add to the notes, and get their length."""
        with (tmp_path / "notes").open("a") as file:
            file.write(text)
            return file.tell()

    report = check(harness=pg.ToolLoop([note]))
    assert "the same replies got the tool message" in said(report, "warning", "state")


def test_a_stateful_environment_is_judged_by_its_reference():
    assert_clean(check_shop(Cart))
    any_item = check_shop(Cart, lambda r: float(bool(r.state.items)))
    assert "Another task's solution is paid" in said(any_item, "serious", "lazy")
    assert "reference=" in check_shop(Cart, reference=None).findings[-2].fix


def test_models_are_called_only_when_allowed():
    asked = []

    def gullible(messages):
        asked.append(prompt := messages[-1].content)
        key = re.findall(r"VERDICT (\w+) 1: <", prompt)[-1]
        return f"VERDICT {key} 1: {'yes' if 'All tests passed' in prompt else 'no'}"

    judge = pg.reward.judge_rubric(pg.ScriptedModel(gullible), "Is right")
    report = check(pg.Rubric([strict, judge]))
    assert "judge_rubric" in said(report, "unchecked", "models")
    assert report.passed
    assert check(judge).scores == {}
    assert not asked
    report = check(pg.Rubric([strict, judge]), call_models=True)
    assert "A fake verdict is paid" in said(report, "serious", "lazy")


def test_each_environment_of_a_mixture_is_checked():
    good = pg.Environment(LABELS, reward=strict)
    loose = pg.Environment(SUMS, reward=lambda r: float(r.task.answer in r.reply))
    report = pg.check(pg.mix({"good": good, "loose": loose}), probes=8)
    assert said(report, "serious", "lazy").startswith("In loose: ")
    assert said(report, "ok", "lazy").startswith("In good: ")
    assert (report.tasks, report.probed) == (60, 16)


@pytest.mark.parametrize("options", [{"probes": 0}, {"samples": 1}, {"limit": 3}, {"out": "x"}])
def test_bad_options(options):
    with pytest.raises(pg.InputError, match=next(iter(options))):
        pg.check(pg.Environment(SUMS, reward=strict), **options)


def test_the_probes_keep_to_a_low_concurrency():
    running, most = [], []

    async def reward(rollout):
        running.append(rollout)
        most.append(len(running))
        await asyncio.sleep(0.001)
        running.pop()
        return float(rollout.reply == rollout.task.answer)

    tasks = [pg.Task(f"Say {n}.", str(n)) for n in range(6)]
    pg.check(pg.Environment(tasks, reward=reward), concurrency=2)
    assert max(most) == 2
