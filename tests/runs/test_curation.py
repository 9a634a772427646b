import json
from dataclasses import replace

import pytest
from logged_conversations import TOOLS, calling, conversation, write_logs
from stored_runs import call

import pentagym as pg
from pentagym.runs.curation import OTHER_TYPE, REPEATS_TEST, Curated, Curation
from pentagym.runs.logs import targets
from pentagym.runs.logs.call_types import turn_types
from pentagym.traces.importer import import_test_logs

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
        ([0.7], []),
        ([None], [0.1]),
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
        (pg.Message("assistant", "It is [REDACTED]."), targets.TAMPERED),
        (pg.Message("assistant", "It is <REDACTED_EMAIL>."), targets.TAMPERED),
        (pg.Message("assistant", "The file was redacted."), None),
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


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_sample_has_its_size_and_is_even_in_sorted_and_in_periodic_logs(
    in_memory, tmp_path, monkeypatch
):
    if not in_memory:
        monkeypatch.setattr("pentagym.runs.curation._MAX_BYTES_IN_MEMORY", 0)
    curated = Curated(write_logs(tmp_path, map(conversation, range(200))), Curation(), all_train)

    def orders(limit):
        return [int(r.task.id.removeprefix("order-")) for r in curated.sample("train", limit)]

    assert len(set(orders(102))) == 102 and len({n // 4 for n in orders(102)}) == 50
    assert orders(40) == orders(40) and len({n % 5 for n in orders(40)}) == 5
    assert sorted(orders(500)) == orders(None) == list(range(200))
    assert len({n // 100 for n in orders(100)[:20]}) == 1 + in_memory
    assert not list(curated.sample("test", 5))


def all_train(rollout):
    return "train"


def test_rescored_logs_keep_their_split_and_tools_in_any_order(tmp_path):
    rows = [TWENTY_TASKS[kind](n % 20, n) for kind in ("name", "stock opening") for n in range(40)]
    (tools := tmp_path / "tools.json").write_text('[{"name": "new", "parameters": {}}]')
    first = Curated(imported(tmp_path / "logs", rows, tools=tools).out, Curation())
    out = pg.rescore(first.run, lambda rollout: 1, out=tmp_path / "again").out
    file = tmp_path / "again/rollouts.jsonl"
    file.write_text("".join(reversed(file.read_text().splitlines(keepends=True))))
    again = Curated(out, Curation())
    for side in SIDES:
        ours, theirs = ({r.source for r in c.conversations(side)} for c in (first, again))
        assert ours == theirs
    assert pg.export(out, "chat", out=tmp_path / "chat").rows == first.counts["train"] == 56
    assert again.objections(conversation(1))[0] == targets.UNKNOWN_TOOL


def test_an_unfinished_rescoring_is_refused(tmp_path):
    logs = write_logs(tmp_path / "logs", [conversation(0)])
    cut = pg.rescore(logs, lambda rollout: 1, out=tmp_path / "cut").out
    file = tmp_path / "cut/run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"results": {}}))
    with pytest.raises(pg.InputError, match="unfinished rescoring"):
        Curated(cut, Curation())
    with pytest.raises(pg.InputError, match="unfinished rescoring"):
        pg.rescore(cut, lambda rollout: 1, out=tmp_path / "third")


@pytest.mark.parametrize("prefixes", [(None, "ex"), ("ex", None), ("ticket", "ex")])
def test_a_test_question_is_not_trained_on_whichever_file_has_ids(prefixes, tmp_path):
    def run(name, prefix, count):
        rows = [chat(f"Undo {n}", name, system=f"You help {name}.") for n in range(count)]
        rows = [row | {"task_id": prefix and f"{prefix}{n}"} for n, row in enumerate(rows)]
        return imported(tmp_path / name, rows).out

    curated = Curated(run("Ann", prefixes[0], 30), Curation(), test=run("Bob", prefixes[1], 20))
    assert curated.left_out == {REPEATS_TEST: 20}


def test_ids_keep_apart_the_tasks_of_two_files_that_all_open_alike(tmp_path):
    rows = [chat("Guess my word", word(n), task_id=f"task-{n}") for n in range(30)]
    main, test = imported(tmp_path / "main", rows[:20]), imported(tmp_path / "test", rows[20:])
    assert not Curated(main.out, Curation(), test=test.out).left_out


def retried_request(n, reply, score):
    response = {"id": f"{n}{reply}", "choices": [{"message": chat("", reply)["messages"][1]}]}
    request = chat(f"Undo {n}")
    return [{"conversation_id": f"c{n}", "request": request, "response": response, "score": score}]


def retried_generation(n, reply, score):
    ids = {"traceId": f"c{n}", "id": f"{n}{reply}"}
    asked, answer = chat(f"Undo {n}", reply)["messages"]
    return [
        ids | {"type": "GENERATION", "input": [asked], "output": answer},
        ids | {"observationId": ids["id"], "name": "Score", "value": score, "dataType": "NUMERIC"},
    ]


@pytest.mark.parametrize("rows_of", [retried_request, retried_generation])
@pytest.mark.parametrize("scores", [(0, 1), (1, 5)])
def test_a_failed_try_is_no_target_though_its_retry_lifts_the_mean(rows_of, scores, tmp_path):
    tries = list(zip(("wrong", "right"), scores, strict=True))
    rows = [row for n in range(5) for one in tries for row in rows_of(n, *one)]
    curated = Curated(imported(tmp_path / "logs", rows).out, Curation())
    assert [curated.objections(r) for r in everything(curated)] == [[targets.FAILED, None]] * 5
    assert pg.export(curated.run, "chat", out=tmp_path / "chat").rows == 3
    assert "wrong" not in (tmp_path / "chat").read_text()


@pytest.mark.parametrize("fields", [{"Score": 0}, {"REWARD": 0}, {"scores": {"reward": 0}}])
def test_a_reward_is_known_in_any_case_and_place(fields, tmp_path):
    assert imported(tmp_path / "logs", [chat("Undo", "ok", **fields)]).mean_reward == 0


@pytest.mark.parametrize("name", ["is_correct", "isSuccess", "Passed"])
def test_a_score_that_is_not_used_is_named(name, tmp_path):
    found = imported(tmp_path / "logs", [chat("Undo", "ok", **{name: False})])
    assert not found.scored and f"one score: {name}." in found.warnings[-1]


def test_test_logs_need_not_have_the_chosen_score(tmp_path):
    (file := tmp_path / "test.jsonl").write_text(json.dumps(chat("Undo", "ok", score=0)))
    found = import_test_logs(file, out=tmp_path / "logs", score="quality")
    assert not found.scored and "These have: score." in found.warnings[-1]


@pytest.mark.parametrize("names", [{}, {"name": "answerer"}])
def test_test_logs_take_the_call_types_of_the_main_logs(names, tmp_path):
    def rows(numbers, **fields):
        system = "Answer from this page: {} is all".format
        return [chat(f"Undo {n}", "ok", system=system(word(n)), **fields) for n in numbers]

    main = imported(tmp_path / "main", rows(range(30), **names))
    other = chat("Where to?", "ok", system="Route it.")
    test = imported(tmp_path / "test", [*rows([1, 2] if names else [40, 41]), other])
    (kind,) = main.call_types
    curated = Curated(main.out, Curation(call_type=kind.name), test=test.out)
    assert [turn_types(r) for r in curated.conversations("test")] == [[kind.name]] * 2


@pytest.mark.parametrize("offered", [(), TOOLS[:1]])
def test_a_call_to_a_current_tool_that_its_prompt_lacks_is_no_target(offered):
    rollout = conversation(1)
    rollout.turns[1] = replace(rollout.turns[1], tools=offered)
    assert targets.objections(rollout, TOOLS) == [None, targets.UNKNOWN_TOOL, None]
