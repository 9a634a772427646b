import json
from dataclasses import replace

import pytest
from logged_conversations import calling, conversation, write_logs
from runs import call

import pentagym as pg
from pentagym.rollout import targets
from pentagym.rollout.curation import OTHER_TYPE, REPEATS_TEST, Curated, Curation

SIDES = ("train", "validation", "test")
FAILURE = "a known failure (score below 0.5)"


def invert(n: int) -> float:
    """One over a number."""
    return 1 / n


def script(messages):
    n = int(messages[0].content)
    if n == 7:
        raise RuntimeError("outage")
    return call("invert", n=n) if n < 3 and len(messages) == 1 else "done"


def make_run(out, tasks=50):
    env = pg.Environment(
        [str(n) for n in range(tasks)],
        harness=pg.ToolLoop([invert]),
        reward=lambda rollout: float(rollout.sample > 0),
    )
    return pg.evaluate(env, pg.ScriptedModel(script), samples=3, out=out).out


def ids(curated, side):
    return {rollout.task.id for rollout in curated.conversations(side)}


def test_repeats_of_a_task_stay_on_one_side_whatever_the_filter(tmp_path):
    everything = Curated(make_run(tmp_path), Curation())
    train, validation, test = (ids(everything, side) for side in SIDES)
    assert len(train | validation | test) == len(train) + len(validation) + len(test) == 49
    assert len(test) in (9, 10) and len(validation) in (4, 5)
    short = Curated(tmp_path, Curation(min_reward=1, max_logged_turns=1))
    assert all(ids(short, side) <= ids(everything, side) for side in SIDES)
    assert len({r.task.id for r in everything.sample("train", 10)}) == 10


@pytest.mark.parametrize(
    ("curation", "left_out"),
    [
        (Curation(), {FAILURE: 49}),
        (Curation(min_reward=0), {}),
        (Curation(min_reward=1), {"reward below 1": 49}),
        (Curation(max_logged_turns=1), {"more than 1 turns": 9, FAILURE: 46}),
        (Curation(drop_errors=True), {"has an error": 3, FAILURE: 48}),
    ],
)
def test_every_conversation_is_kept_or_counted(curation, left_out, tmp_path):
    curated = Curated(make_run(tmp_path), curation)
    assert curated.left_out == {"failed": 3} | left_out
    kept = sum(len(list(curated.conversations(side))) for side in SIDES)
    assert kept == curated.counts.total() == 150 - curated.left_out.total()


@pytest.mark.parametrize(("tasks", "sizes"), [(1, [1, 0, 0]), (2, [1, 0, 1]), (3, [1, 1, 1])])
def test_a_few_tasks_leave_one_to_train_on(tasks, sizes, tmp_path):
    curated = Curated(make_run(tmp_path, tasks), Curation())
    assert [len(ids(curated, side)) for side in SIDES] == sizes


def test_a_training_runs_held_out_tasks_are_not_learned_from(tmp_path):
    played = [replace(conversation(n), step=1, phase=("train", "eval")[n % 2]) for n in range(20)]
    curated = Curated(write_logs(tmp_path, played), Curation())
    assert curated.left_out == {"a training run's held-out task": 10}
    assert {rollout.phase for rollout in curated.conversations("train")} == {"train"}


@pytest.mark.parametrize(("others", "warnings"), [(0, 1), (30, 1), (60, 0)])
def test_one_task_with_much_of_the_logs_is_warned_of(others, warnings, tmp_path):
    logs = [conversation(0, n) for n in range(12)] + [conversation(n + 1) for n in range(others)]
    assert len(Curated(write_logs(tmp_path, logs), Curation()).warnings) == warnings


def chat(*texts, system=None, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages} | fields


def imported(folder, rows, **options):
    file = folder.with_suffix(".jsonl")
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return pg.import_traces(file, out=folder, **options)


def word(n):
    return "".join("bcdfghjklm"[int(digit)] + "a" for digit in str(n))


def everything(curated):
    return [rollout for side in SIDES for rollout in curated.conversations(side)]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ([1, None], [0]),
        ([1, 0], [-1]),
        ([0], [-1]),
        ([1], [0, -0.1]),
        ([0.5, 0.9], [0.1, 0.4]),
        ([3, 4, 5], [1, 2]),
        ([4, 5], []),
        ([2], [1]),
        ([6, 10], [0, 4]),
        ([50, 90], [20]),
        ([0.3], []),
        ([None], [0]),
    ],
)
def test_known_failures_are_the_lower_half_of_the_scale(good, bad, tmp_path):
    logs = [conversation(n, at, r) for n in range(4) for at, r in enumerate(good + bad)]
    curated = Curated(write_logs(tmp_path, logs), Curation())
    assert {rollout.reward for rollout in everything(curated)} == set(good)
    assert {r.reward for side in SIDES for r in curated.failures(side)} == set(bad)
    assert curated.left_out.total() == 4 * len(bad)


def test_logs_that_all_failed_are_refused_with_the_way_round(tmp_path):
    write_logs(tmp_path, [conversation(n, reward=0) for n in range(5)])
    with pytest.raises(pg.InputError, match=r"5 left out, a known failure.*--min-reward"):
        Curated(tmp_path, Curation())


EXAMPLES = ("The sky", "blue", "Grass", "green")
TWENTY_TASKS = {
    "name": lambda t, n: chat(f"Price of plan {t}?", "5", system=f"You help {word(n)}, id {n}."),
    "case": lambda t, n: chat([f"Close {t}.", f"close  {t}", f"CLOSE {t}!"][n % 3], "ok", id=n),
    "greeting": lambda t, n: chat(["Hi", "Hello!"][n % 2], "Hello.", f"Undo {t}", "ok", id=n),
    "stock opening": lambda t, n: chat("I need a table", "Where?", f"In {word(t)}", "ok", id=n),
    "examples": lambda t, n: chat(*EXAMPLES, f"Thing {t}", "red", id=n),
    "input in system": lambda t, n: chat("Go", str(t % 2), system=f"Label: {word(t)}", id=n),
    "number in system": lambda t, n: chat("Go", str(t % 2), system=f"Is {t} odd?", id=n),
    "small talk": lambda t, n: chat(f"what is {word(t)}", "A. Anything else?", word(n), "ok"),
    "ids of requests": lambda t, n: chat(f"Close {t}.", "ok", task_id=f"request-{n}"),
    "ids of tasks": lambda t, n: chat("Guess my word", word(n), task_id=f"task-{t}"),
}


@pytest.mark.parametrize("kind", TWENTY_TASKS)
def test_repeats_are_one_task_and_other_conversations_are_not(kind, tmp_path):
    rows = [TWENTY_TASKS[kind](n % 20, n) | {"truth": n % 20} for n in range(60)]
    assert imported(tmp_path / "logs", rows).tasks == 20
    curated = Curated(tmp_path / "logs", Curation())
    assert curated.counts == {"train": 42, "validation": 6, "test": 12}
    kept = everything(curated)
    assert len({(r.task.data["truth"], r.task.id, curated.side_of(r)) for r in kept}) == 20
    assert len({(r.task.id, r.sample) for r in kept}) == 60


def test_the_users_own_test_logs_are_the_whole_test_side(tmp_path):
    main = imported(tmp_path / "main", [chat(f"Undo {n}.", "ok", score=1) for n in range(22)])
    test = imported(tmp_path / "test", [chat(f"undo {n}", "ok") for n in range(20, 25)])
    curated = Curated(main.out, Curation(min_reward=1), test=test.out)
    assert curated.own_test and curated.counts == {"train": 18, "validation": 2, "test": 5}
    assert curated.left_out == {REPEATS_TEST: 2}
    assert {r.messages[0].content[:4] for r in curated.conversations("test")} == {"undo"}
    assert curated.describe() != Curated(main.out, Curation(min_reward=1)).describe()


@pytest.mark.parametrize(("offset", "repeats"), [(0, 5), (100, 0)])
def test_equal_numbers_in_two_files_are_one_task_only_if_the_texts_agree(offset, repeats, tmp_path):
    rows = [chat(f"Undo {word(n)}", "ok", task_id=n) for n in range(20)]
    held = [chat(f"Please cancel {word(n + offset)}", "ok", task_id=n) for n in range(5)]
    main, test = imported(tmp_path / "main", rows), imported(tmp_path / "test", held)
    curated = Curated(main.out, Curation(), test=test.out)
    assert (curated.left_out[REPEATS_TEST], curated.counts["test"]) == (repeats, 5)


def test_held_out_tasks_are_refused_and_not_exported_also_after_rescoring(tmp_path):
    env = pg.Environment(["a"], eval_tasks=["b", "c"], reward=lambda rollout: 1)
    first = pg.evaluate(env, pg.ScriptedModel("ok"), out=tmp_path / "eval").out
    again = pg.rescore(first, lambda rollout: 0.9, out=tmp_path / "again").out
    for run in (first, again):
        with pytest.raises(pg.InputError, match=r"held-out tasks.*--split train"):
            Curated(run, Curation())
        with pytest.raises(pg.InputError, match=r"2 x held out.*--include-held-out"):
            pg.export(run, "chat", out=tmp_path / "chat.jsonl")
        assert pg.export(run, "chat", out=tmp_path / "c.jsonl", include_held_out=True).rows == 2


def test_an_export_for_training_has_what_sft_would_learn(tmp_path):
    rows = [chat(f"Undo {n // 2}", f"reply {n}", score=n % 2) for n in range(40)]
    run = imported(tmp_path / "logs", rows).out
    trained = {rollout.reply for rollout in Curated(run, Curation()).conversations("train")}
    for format, key in (("chat", "messages"), ("preferences", "chosen")):
        result = pg.export(run, format, out=tmp_path / format)
        lines = map(json.loads, (tmp_path / format).read_text().splitlines())
        assert {line[key][-1]["content"] for line in lines} == trained
        assert (result.rows, result.left_out["held out from training"]) == (14, 12)
    assert pg.export(run, "csv", out=tmp_path / "table").rows == 40


def test_an_unfinished_import_is_refused(tmp_path):
    done, cut = (imported(tmp_path / name, [chat("Undo", "ok")]).out for name in ("done", "cut"))
    file = tmp_path / "cut/run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"results": {}}))
    for use in (
        lambda: Curated(cut, Curation()),
        lambda: Curated(done, Curation(), test=cut),
        lambda: pg.export(cut, "csv", out=tmp_path / "table"),
    ):
        with pytest.raises(pg.InputError, match="unfinished import"):
            use()


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (calling("refund", {"order": 1}), None),
        (calling("refund", {"order": "one"}), targets.BAD_ARGUMENTS),
        (calling("refund", {"order_id": 1}), targets.BAD_ARGUMENTS),
        (calling("pay_back", {"order": 1}), targets.UNKNOWN_TOOL),
        (calling("refund", '{"order": '), targets.BROKEN_CALL),
        (pg.Message("assistant", "It is [redacted]."), targets.MASKED),
        (pg.Message("assistant", "It is ...[truncated]"), targets.TAMPERED),
    ],
)
def test_a_reply_that_is_no_target_says_why(reply, reason):
    rollout = conversation(1)
    rollout.turns[1] = replace(rollout.turns[1], reply=reply)
    assert targets.objections(rollout) == [None, reason, None]


def test_every_reply_after_dropped_media_is_no_target():
    rollout = conversation(1)
    rollout.turns[1] = replace(rollout.turns[1], inputs=(pg.Message("user", targets.MEDIA),))
    assert targets.objections(rollout) == [None, targets.NEEDS_MEDIA, targets.NEEDS_MEDIA]


def test_the_current_tools_reject_a_call_that_its_logged_tools_allowed(tmp_path, capsys):
    row = chat("Undo 1", "Wait.", "Go on", "", "And?", "Done.", tools=[{"name": "old"}])
    row["messages"][3]["tool_calls"] = [{"id": "c", "function": {"name": "old", "arguments": "{}"}}]
    (tools := tmp_path / "tools.json").write_text('[{"name": "new", "parameters": {}}]')
    curated = Curated(imported(tmp_path / "logs", [row], tools=tools).out, Curation())
    assert curated.objections(*everything(curated)) == [None, targets.UNKNOWN_TOOL, None]
    pg.export(curated.run, "chat", out=tmp_path / "chat")
    messages = json.loads((tmp_path / "chat").read_text())["messages"]
    assert [message.get("weight") for message in messages[1::2]] == [None, 0, None]
    assert f"{targets.UNKNOWN_TOOL}, which are not to be learned: 1" in capsys.readouterr().err


def test_one_call_type_can_be_chosen(tmp_path):
    mixed = conversation(0)
    mixed.turns[1] = replace(mixed.turns[1], name="refunder")
    write_logs(tmp_path, [mixed, replace(conversation(0, 1), cost=None)])
    curated = Curated(tmp_path, Curation(call_type="refunder"))
    assert curated.left_out == {OTHER_TYPE: 1}
    assert curated.objections(mixed) == [OTHER_TYPE, None, OTHER_TYPE]
    with pytest.raises(
        pg.InputError, match=r"no call type 'refund'.*Choose from: brief-.*refunder"
    ):
        Curated(tmp_path, Curation(call_type="refund"))
