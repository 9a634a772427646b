import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_runs import call

import pentagym as pg
from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Tokens, Turn, Usage
from pentagym.core.status import Status
from pentagym.rollout.fingerprint import digest
from pentagym.runs.folder import RunFolder

TEXT = st.text(st.characters(exclude_categories=()), max_size=8).map(lambda t: " ".join(t))
NUMBER = st.floats(allow_nan=False, allow_infinity=False)
IDS = st.lists(st.integers(0, 200_000), max_size=4)
CALLS = st.lists(st.builds(pg.ToolCall, TEXT.filter(bool), TEXT, TEXT), max_size=2).map(tuple)
ROLE = st.sampled_from(["system", "user", "assistant", "tool"])
MESSAGE = st.builds(pg.Message, ROLE, TEXT, CALLS, st.none() | TEXT, TEXT)
MESSAGES = st.lists(MESSAGE, max_size=2).map(tuple)
TURN = st.builds(
    Turn,
    st.none() | st.integers(0, 3),
    MESSAGES,
    MESSAGE,
    st.sampled_from([(), (ToolSpec("add", "Add.", {"type": "object"}),)]),
    st.sampled_from(["end", "token_limit", "context_limit"]),
    st.none() | st.builds(Usage, st.integers(0, 9), st.integers(0, 9)),
    st.none() | st.builds(Tokens, IDS, IDS, st.lists(NUMBER, max_size=4), st.integers(0, 9)),
)


@st.composite
def rollouts(draw):
    turns = draw(st.lists(TURN, max_size=4))
    turns = [
        t if t.parent is None or t.parent < i else replace(t, parent=None)
        for i, t in enumerate(turns)
    ]
    status = draw(st.sampled_from(Status))
    score = pg.Score(draw(NUMBER), draw(st.dictionaries(TEXT, NUMBER, max_size=2)))
    task = pg.Task(
        draw(TEXT | MESSAGES),
        draw(st.none() | TEXT | st.lists(st.integers(), max_size=2)),
        draw(st.sampled_from(["a", "1", "é\ud800"])),
        draw(st.dictionaries(TEXT, TEXT, max_size=2)),
    )
    outcome = {"error": draw(TEXT)} if status.failed else {"score": score}
    return pg.Rollout(task, draw(st.integers(0, 1)), turns, draw(MESSAGES), status, **outcome)


def store(out, items):
    with RunFolder(out, "eval", {}, {}) as folder:
        for rollout in items:
            folder.append(rollout)


def by_attempt(items):
    return {(rollout.task.id, rollout.sample): rollout for rollout in items}


@given(st.lists(rollouts(), max_size=5))
def test_what_is_stored_reads_back_and_a_later_line_replaces_an_earlier(items):
    with tempfile.TemporaryDirectory() as out:
        store(out, items)
        read = list(pg.read_rollouts(out))
    assert by_attempt(read) == by_attempt(items) and len(read) == len(by_attempt(items))


@given(st.lists(rollouts(), min_size=1, max_size=3), st.data())
def test_a_file_torn_anywhere_keeps_its_whole_lines_and_takes_more(items, data):
    extra = pg.Rollout(pg.Task("x", id="extra"), score=pg.Score(1.0))
    with tempfile.TemporaryDirectory() as out:
        store(out, items)
        file = Path(out) / "rollouts.jsonl"
        whole = file.read_bytes()
        cut = data.draw(st.integers(0, len(whole)) | st.just(len(whole) - 1))
        file.write_bytes(whole[:cut])
        kept = items[: whole[: cut + 1].count(b"\n")]
        assert by_attempt(pg.read_rollouts(out)) == by_attempt(kept)
        store(out, [extra])
        assert by_attempt(pg.read_rollouts(out)) == by_attempt([*kept, extra])


def echo(text: str) -> str:
    return text


def evaluate(out, tasks="abc", reward=len, harness=None, model=("ok",), **options):
    env = pg.Environment(list(tasks), reward=lambda r: reward(r.reply), harness=harness)
    return pg.evaluate(env, pg.ScriptedModel(model), out=out, **options)


def test_size_grows_linearly_with_turns(tmp_path):
    def size(turns):
        loop, script = pg.ToolLoop([echo], max_turns=turns), [call("echo", text="x" * 99)] * turns
        evaluate(tmp_path / str(turns), harness=loop, model=script)
        return (tmp_path / str(turns) / "rollouts.jsonl").stat().st_size

    assert size(100) < 10.5 * size(10)


def test_resuming_retries_failures_adds_samples_and_leaves_the_rest_untouched(tmp_path):
    down, asked = {"b"}, []

    def script(messages):
        asked.append(messages[0].content)
        assert messages[0].content not in down
        return "ok"

    assert evaluate(tmp_path, model=script).failed == 1
    first = (tmp_path / "rollouts.jsonl").read_bytes()
    down.clear()
    summary = evaluate(tmp_path, model=script, samples=2)
    assert (summary.rollouts, summary.failed) == (6, 0)
    assert sorted(asked[3:]) == ["a", "b", "b", "c"]
    assert (tmp_path / "rollouts.jsonl").read_bytes().startswith(first)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tasks": "abd"}, "tasks changed"),
        ({"reward": lambda reply: 5}, "reward changed"),
        ({"harness": pg.ToolLoop(system="Be brief.")}, "harness changed"),
        ({"harness": pg.ToolLoop([echo])}, "harness changed"),
        ({"model": ["no"]}, "model's script changed"),
        ({"limit": 2}, "limit was not set and is now 2"),
        ({"temperature": 0.5}, "temperature was None and is now 0.5"),
    ],
)
def test_resuming_a_different_run_is_refused_by_name(change, said, tmp_path):
    evaluate(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(pg.InputError, match=said):
        evaluate(tmp_path, **change)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_run_in_which_everything_failed_can_be_put_right_in_place(tmp_path):
    with pytest.raises(pg.RunError):
        evaluate(tmp_path, reward=lambda reply: 1 / 0)
    assert evaluate(tmp_path).rollouts == 3


def test_a_digest_follows_helpers_and_constants_but_not_comments(tmp_path):
    def of(text):
        (tmp_path / "env.py").write_text(
            f"import pentagym as pg\n{text}\ndef reward(r):\n    return helper() * SCALE\n"
            "env = pg.Environment(['a'], reward=pg.Rubric({reward: WEIGHT}))\n"
        )
        return digest(pg.load_environment(tmp_path / "env.py").reward)

    text = "SCALE = 1\nWEIGHT = 1\ndef helper():\n    return 1"
    changed = [
        text.replace(part + "1", part + "2") for part in ("SCALE = ", "WEIGHT = ", "return ")
    ]
    assert of(text) == of(text + "  # a comment")
    assert len({of(text), *map(of, changed)}) == 4


def test_a_second_writer_is_refused(tmp_path):
    with RunFolder(tmp_path, "eval", {}, {}), pytest.raises(pg.InputError, match="Another process"):
        evaluate(tmp_path)


def test_somebody_elses_files_are_not_written_over(tmp_path):
    (tmp_path / "rollouts.jsonl").write_text("mine")
    with pytest.raises(pg.InputError, match=r"but no run\.json"):
        evaluate(tmp_path)
    assert (tmp_path / "rollouts.jsonl").read_text() == "mine"


def test_damage_in_the_middle_is_named_by_line(tmp_path):
    evaluate(tmp_path)
    first, _, third = (tmp_path / "rollouts.jsonl").read_text().splitlines()
    (tmp_path / "rollouts.jsonl").write_text(f"{first}\n{{oops\n{third}\n")
    with pytest.raises(pg.InputError, match="line 2, is damaged"):
        evaluate(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 999}))
    with pytest.raises(pg.InputError, match="newer Pentagym"):
        list(pg.read_rollouts(tmp_path))


def test_resuming_with_fewer_samples_is_refused(tmp_path):
    evaluate(tmp_path, samples=2, limit=1)
    with pytest.raises(pg.InputError, match="samples was 2 and is now 1"):
        evaluate(tmp_path, limit=1)
    assert evaluate(tmp_path, samples=2).rollouts == 6


def test_a_made_up_folder_is_named_before_the_first_call(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    summary = evaluate(None, model=lambda _: caplog.text)
    said = next(pg.read_rollouts(summary.out)).reply
    assert f"Saving in {summary.out}. To resume it, add --out {summary.out}." in said
    evaluate(tmp_path / "given")
    assert caplog.text.count("Saving in") == 1


@pytest.mark.parametrize("field", ["kind", "created", "settings", "fixed", "results"])
def test_a_run_file_that_lacks_a_field_is_named(field, tmp_path):
    evaluate(tmp_path)
    run = json.loads((tmp_path / "run.json").read_text())
    del run[field]
    (tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.raises(pg.InputError, match=f"damaged: its '{field}'"):
        evaluate(tmp_path)


@pytest.mark.parametrize(
    "setting", [{"limit": 2**63}, {"samples": 2.0}, {"samples": "2"}, {"temperature": "1"}]
)
def test_a_setting_of_the_wrong_kind_is_named(setting, tmp_path):
    with pytest.raises(pg.InputError, match=f"{min(setting)} must be"):
        evaluate(tmp_path, **setting)


def test_a_run_in_the_home_folder_is_read_by_the_name_that_wrote_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    env = pg.Environment(["Hi"], reward=lambda rollout: 1)
    pg.evaluate(env, pg.ScriptedModel(["Hello"]), out="~/run")
    assert [rollout.reply for rollout in pg.read_rollouts("~/run")] == ["Hello"]
