import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer import Typer
from typer.testing import CliRunner

import pentagym as pg
from pentagym.analysis.export import export
from pentagym.analysis.export.folders import Names, new_folder
from pentagym.cli.commands.export import export_command
from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Turn
from pentagym.core.status import Status
from pentagym.runs.folder import RunFolder

GO = pg.Message("user", "Go.")
TOOLS = (ToolSpec("add", "Add.", {"type": "object", "properties": {}}),)
CALL = pg.Message("assistant", tool_calls=(pg.ToolCall("1", "add", '{"a": 1}'),), reasoning="Hm.")
RESULT = pg.Message("tool", "1", tool_call_id="1")


def said(text):
    return pg.Message("assistant", text)


def attempt(reply, reward, task="a", **fields):
    """`reply` is text, or the turns."""
    return pg.Rollout(
        pg.Task("Go.", id=task),
        turns=[Turn(None, (GO,), said(reply))] if isinstance(reply, str) else reply,
        status=Status.REWARD_FAILED if reward is None else Status.FINISHED,
        score=None if reward is None else pg.Score(reward, {"exact": reward}),
        **fields,
    )


def with_tool(reply):
    return [Turn(None, (GO,), CALL, TOOLS), Turn(0, (RESULT,), said(reply), TOOLS)]


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(*rollouts):
        with RunFolder("run", "eval", {}, {}) as folder:
            for sample, rollout in enumerate(rollouts):
                folder.append(replace(rollout, sample=sample))
        return tmp_path / "run"

    return save


def read(result, parse=lambda stream: map(json.loads, stream)):
    with open(result.out, encoding="utf-8-sig", newline="") as stream:  # noqa: PTH123
        return list(parse(stream))


def test_chat_lines_are_in_openais_format(save):
    run = save(attempt(with_tool("1"), 1), attempt("no", 0), attempt("broke", None))
    result = export(run, "chat", min_reward=1)
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    tool = {"name": "add", "description": "Add.", "parameters": TOOLS[0].parameters}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "1"},
        {"role": "assistant", "content": "1"},
    ]
    assert read(result) == [
        {"messages": messages, "tools": [{"type": "function", "function": tool}]}
    ]
    assert (result.rollouts, result.left_out) == (1, {"failed": 1, "reward below 1": 1})


def test_each_branch_is_a_line_and_each_reply_is_learned_once(save):
    turns = [
        Turn(None, (GO, said("example"), GO), said("shared")),
        Turn(0, (GO,), said("left")),
        Turn(0, (GO,), said("right")),
        Turn(2, (GO,), said("cut o"), stop="token_limit"),
    ]
    result = export(save(attempt(turns, 1, tail=(GO,)), attempt("", 1)), "chat")
    weights = [
        {m["content"]: m.get("weight", 1) for m in x["messages"][1::2]} for x in read(result)
    ]
    assert weights == [
        {"example": 0, "shared": 1, "left": 1},
        {"example": 0, "shared": 0, "right": 1},
    ]
    assert [line["messages"][-1]["role"] for line in read(result)] == ["assistant"] * 2
    assert (result.rows, result.rollouts, sum(result.left_out.values())) == (2, 1, 1)


def test_pairs_share_a_task_a_step_and_a_prompt_and_differ_in_reward(save):
    other_prompt = [Turn(None, (pg.Message("user", "Stop."),), said("other"))]
    run = save(
        *(
            attempt(str(reward), reward, phase="train", step=1)
            for reward in (0.5, 0, 1, 0.25, None)
        ),
        attempt("later", -1, phase="train", step=2),
        *(attempt(reply, 1, "tied") for reply in "xy"),
        *(attempt("same", reward, "noisy") for reward in (0, 1)),
        *(attempt(reply, reward, "moved") for reply, reward in (("x", 1), (other_prompt, 0))),
    )
    result = export(run, "preferences")
    pairs = [(x["chosen"][0]["content"], x["rejected"][0]["content"]) for x in read(result)]
    assert pairs == [("1", "0"), ("0.5", "0.25")]
    assert (result.rollouts, result.left_out["failed"]) == (4, 1)
    assert [x["rejected_reward"] for x in read(export(run, "preferences", min_reward=1))] == [0]


def test_pairs_with_tools_suit_chat_templates(save):
    run = save(attempt(with_tool("1"), 1), attempt(with_tool("2"), 0))
    [pair] = read(export(run, "preferences"))
    assert pair["prompt"] == [{"role": "user", "content": "Go."}]
    assert [message["content"] for message in pair["chosen"]] == ["", "1", "1"]
    assert pair["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert json.loads(pair["tools"])[0]["function"]["name"] == "add"


def test_parquet_keeps_text_and_gives_failures_no_reward(save):
    parquet = pytest.importorskip("pyarrow.parquet")
    run = save(*[attempt("broke", None)] * 1100, attempt("=1+1 \ud800", 0.5))
    rows = parquet.read_table(export(run, "parquet").out).to_pylist()
    assert [row["reward"] for row in rows] == [None] * 1100 + [0.5]
    assert (rows[-1]["reply"], rows[-1]["part.exact"]) == ("=1+1 ?", 0.5)
    assert json.loads(rows[-1]["messages"])[0] == {"role": "user", "content": "Go."}


@pytest.mark.parametrize(
    ("text", "written"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1", "@A1", " =1", "＝1", "\tx", "\rx")),
        ("a;=1\n-b", "a;'=1\n'-b"),
        ('1+1=2, "é"\nso', '1+1=2, "é"\nso'),
    ],
)
def test_csv_text_cannot_become_a_formula(save, text, written):
    run = save(attempt(text, -1, task=text), attempt("broke", None))
    row, failed = read(export(run, "csv"), csv.DictReader)
    assert (row["reply"], row["task_id"], float(row["reward"])) == (written, written, -1)
    assert (failed["status"], failed["reward"]) == ("reward_failed", "")


@pytest.mark.parametrize(
    "out", ["run/rollouts.jsonl", "run/model/../run.json", "run/model/x", "link"]
)
def test_a_runs_own_files_are_never_written(save, tmp_path, out):
    run = save(attempt("x", 1))
    (tmp_path / "link").symlink_to(run / "rollouts.jsonl")
    with pytest.raises(pg.InputError, match="own files"):
        export(run, "chat", out=out)


def test_an_export_that_fails_leaves_the_earlier_file(save, tmp_path):
    run = save(attempt("x", 0))
    (tmp_path / "kept.csv").write_text("earlier")
    with pytest.raises(pg.InputError, match=r"Nothing to export .* 1 x reward below 1"):
        export(run, "csv", out="kept.csv", min_reward=1)
    assert (tmp_path / "kept.csv").read_text() == "earlier"
    assert {file.name for file in tmp_path.iterdir()} == {"run", "kept.csv"}


def test_the_command_says_what_it_left_out(save):
    save(attempt("x", 1), attempt("broke", None))
    app = Typer()
    app.command()(export_command)
    assert "1 x failed" in CliRunner().invoke(app, ["run", "--format", "chat"]).stdout
    result = json.loads(CliRunner().invoke(app, ["run", "--format", "csv", "--json"]).stdout)
    assert result == {"rows": 2, "rollouts": 2, "left_out": {}, "out": "run.csv"}
    assert CliRunner().invoke(app, ["run", "--format", "csv", "--out", "run"]).exit_code == 2


def test_a_training_runs_held_out_rollouts_do_not_become_training_data(save):
    run = save(attempt("Trained.", 1, phase="train", step=1), attempt("Held out.", 1, step=1))
    result = export(run, "chat")
    assert [line["messages"][-1]["content"] for line in read(result)] == ["Trained."]
    assert result.left_out == {"held out from training": 1}
    assert export(run, "csv").rows == 2


def test_bad_arguments_are_named(save):
    run = save(attempt("Yes.", 1))
    with pytest.raises(pg.InputError, match=r"Did you mean parquet\?"):
        export(run, "parket")
    with pytest.raises(pg.InputError, match="a finite number, not '1'"):
        export(run, "chat", min_reward="1")


def test_ids_with_no_latin_letter_get_names_that_differ():
    names = Names()
    made = [names.make(text) for text in ("task-2", "一", "二", "Task", "task-3")]
    assert made == ["task-2", "task", "task-3", "Task-4", "task-3-2"]


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with new_folder(Path()) as draft:
        (draft / "made").touch()
    assert Path("made").exists() and list(tmp_path.iterdir()) == [tmp_path / "here"]
