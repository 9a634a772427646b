import csv
import gzip
import io
import json
import subprocess
import sys
import zipfile

import pytest
from logged_agent import ANSWER, CHAT, assert_is_the_chat, exchanges, imported, lines, said

import pentagym as pg
from pentagym.system import json_cursor
from pentagym.traces import files, import_traces
from pentagym.traces.records import Skip

ROWS = exchanges(CHAT)
MANY = [{"messages": [said("user", f"Größe {n}?"), ANSWER]} for n in range(300)]


def table(separator=",", write=json.dumps):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([list(ROWS[0]), *(map(write, row.values()) for row in ROWS)])
    return text.getvalue()


SAVED = {
    "bom.jsonl": ("\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n")).encode(),
    "powershell.jsonl": lines(ROWS).encode("utf-16"),
    "lines.json": lines(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "one_line.json": json.dumps(ROWS),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"page": 1, "calls": ROWS}),
    "keyed.json": json.dumps({"first": ROWS[0], "second": ROWS[1]}),
    "messages.json": json.dumps(CHAT, indent=2),
    "zipped.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "table.csv": table(),
    "excel.csv": "sep=;\nAgent calls;\n" + table(";"),
    "pandas.csv": table(write=repr),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert_is_the_chat(*imported(tmp_path, SAVED[name], name), tools=False)


def test_a_spreadsheets_headings_and_numbers(tmp_path):
    writer = csv.writer(text := io.StringIO(), delimiter=";")
    rows = [["a", "0,5", json.dumps(CHAT)], ["b", "#N/A", json.dumps(CHAT[1:])]]
    writer.writerows([["Task ID", "Reward", "Messages"], *rows])
    found, rollouts = imported(tmp_path, text.getvalue(), "a.csv")
    assert [(rollout.task.id, rollout.reward) for rollout in rollouts] == [("a", 0.5), ("b", None)]
    assert any("not a number" in warning and "line 3" in warning for warning in found.warnings)


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist([{"messages": CHAT}]), data := io.BytesIO())
    assert_is_the_chat(*imported(tmp_path, data.getvalue(), "a.parquet"), tools=False)


def test_a_long_list_in_an_object_is_read_in_parts(tmp_path):
    found, _ = imported(tmp_path, json.dumps({"data": MANY, "meta": {}}, indent=1), "a.json")
    assert (found.conversations, found.skipped) == (300, 0)


def test_bad_rows_are_skipped_and_listed_with_their_lines(tmp_path):
    good = lines(MANY[:3]).encode().splitlines()
    torn = good[0][: good[0].index("ö".encode()) + 1]
    bad = [
        b"{oops",
        b'{"a": 1}',
        b'{"messages": [{"role": "user", "content": "Hi"}, 5]}',
        b"[" * 9000,
    ]
    found, rollouts = imported(tmp_path, b"\n".join([bad[0], good[0], *bad[1:], good[1], torn]))
    assert [rollout.messages[0].content for rollout in rollouts] == ["Größe 0?", "Größe 1?"]
    listed = map(json.loads, (tmp_path / "0/run/skipped.jsonl").read_text().splitlines())
    assert [entry["where"].split("line ")[1] for entry in listed] == ["1", "3", "4", "5", "7"]
    assert found.skipped == 5 and "line 1" in found.warnings[0]


@pytest.mark.parametrize(
    "data",
    [json.dumps(MANY).encode(), gzip.compress(lines(MANY).encode(), compresslevel=0)],
    ids=["array", "gzip"],
)
def test_a_file_that_is_cut_off_gives_what_it_has(tmp_path, data):
    found, rollouts = imported(tmp_path, data[:-3000], "a.json")
    assert 200 < found.conversations < 300 and found.skipped == 1
    assert rollouts[0].messages[0].content == "Größe 0?"


def test_a_torn_character_costs_only_its_own_row(tmp_path):
    good = lines(MANY[:2]).encode().splitlines()
    torn = good[0].replace("ö".encode(), "ö".encode()[:1])
    found, rollouts = imported(tmp_path, b"\n".join([good[0], torn, b"\0" * 50 + good[1]]))
    assert [rollout.messages[0].content for rollout in rollouts] == ["Größe 0?", "Größe 1?"]
    assert found.skipped == 1 and "not valid UTF-8" in found.warnings[0]


def read(data, name):
    """The rows' values, with None for each that is skipped."""
    rows = files.read_rows(io.BytesIO(data.encode() if isinstance(data, str) else data), name)
    return [None if isinstance(row, Skip) else row[1] for row in rows]


@pytest.mark.parametrize(
    "cell",
    ["3.70", "12,50", "True", "null", "007", " a", '{"a": 1.50}', "{'a': True}", "[{'a': 1}]"],
)
def test_a_reply_in_a_table_stays_as_logged(tmp_path, cell):
    csv.writer(text := io.StringIO()).writerows([["Prompt", "Completion"], ["Say it.", cell]])
    _, (rollout,) = imported(tmp_path, text.getvalue(), "a.csv")
    assert rollout.reply == cell


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('1,a\n2,"b\n3,c\n4,d\n', ["a", None, "c", "d"]),
        ('1,a\n2,"b\n3,c\n4,d', ["a", None, "c", "d"]),
        ('1,"a\n2,b\n3,"c\nd"\n4,e\n', [None, "b", "c\nd", "e"]),
        ('1,"Dear Ann\nthanks, and bye\n2,"b"\n', [None, None, "b"]),
        ('1,a\n2,"Call\nf(x,y)\nand th', ["a", None]),
        ('1,"a" b\n2\n3,c,d\nq,r\n4,e\n', [None, None, None, "e"]),
        ("1," + "a" * 200 + "\n2,b\n", [None, "b"]),
    ],
)
def test_a_broken_row_of_a_table_costs_only_itself(monkeypatch, text, kept):
    monkeypatch.setattr(files, "MAX_CHARACTERS", 100)
    assert [row and row["r"] for row in read("q,r\n" + text, "a.csv")] == kept


def test_a_table_of_nothing_but_open_quotes_is_given_up():
    assert len(read("q,r\n" + 'a","b\n' * 5000, "a.csv")) < 50


BROKEN = {
    "duplicate key": b'{"k": "]}\\"", "k": [2]}',
    "bad escape": b'{"k": "\\x"}',
    "torn character": b'{"k": "\xc3"}',
    "trailing comma": b'{"k": [1,],}',
    "too deep": b"[" * 200 + b"]" * 200,
    "too long": b'{"k": "' + b'\\"[' * 300 + b'"}',
}


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_a_broken_item_of_an_array_costs_only_itself(monkeypatch, fault, chunk):
    monkeypatch.setattr(files, "_MAX_JSON", 500)
    monkeypatch.setattr(json_cursor, "_CHUNK", chunk)
    array = b'[{"n": 1}, %s, {"n": 3}]' % BROKEN[fault]
    assert read(array, "a.json") == [{"n": 1}, None, {"n": 3}]
    assert read(b'{\n"data": %s\n}' % array, "a.json") == [None, {"data": [{"n": 1}, {"n": 3}]}]


@pytest.mark.parametrize("layout", ["indented", "an item a line", "an object after another"])
def test_an_unclosed_string_costs_only_its_own_row(layout):
    rows = [{"list": [{"text": f"row {n}"}]} for n in range(3)]
    text = {
        "indented": json.dumps(rows, indent=1),
        "an item a line": "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]",
        "an object after another": "\n".join(json.dumps(row, indent=1) for row in rows),
    }[layout]
    assert read(text.replace('row 1"', "row 1"), "a.json") == [rows[0], None, rows[2]]


def test_a_conversation_with_a_broken_message_is_lost_whole():
    assert read(json.dumps(CHAT).replace('"role": "tool"', '"a": 1, "a": 2'), "a.json") == [None]


@pytest.mark.parametrize("write", [lines, json.dumps])
def test_long_integers_stay_exact(write):
    assert read(write([{"n": 10**25 + 1}]), "a.json") == [{"n": 10**25 + 1}]


@pytest.mark.parametrize("header", ["header.json", "_journal/start.json"])
def test_an_eval_archive_gives_its_header_and_then_its_samples(monkeypatch, header):
    module = (
        zipfile if sys.version_info >= (3, 14) else pytest.importorskip("backports.zstd.zipfile")
    )
    monkeypatch.setattr(files, "_MAX_JSON", 100)
    with module.ZipFile(data := io.BytesIO(), "w", module.ZIP_ZSTANDARD) as archive:
        for name, text in enumerate(['{"id": 0}', "{", " " * 101 + "{}", '{"id": 3}']):
            archive.writestr(f"samples/{name}_epoch_1.json", text)
        archive.writestr("summaries.json", "[]")
        archive.writestr(header, '{"eval": {}}')
    assert read(data.getvalue(), "a.eval") == [{"eval": {}}, {"id": 0}, None, None, {"id": 3}]
    assert read(data.getvalue()[:-30], "a.eval") == [None]


def test_a_folder_is_searched_and_its_calls_joined_across_files(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/calls.jsonl.1.gz").write_bytes(gzip.compress(lines(ROWS[:1]).encode()))
    (tmp_path / "calls.jsonl").write_text(lines(ROWS[1:]), "utf-8")
    (tmp_path / "README.md").write_text("Logs")
    for _ in range(2):  # the second time, the run is in the folder too
        found = import_traces([tmp_path, tmp_path / "calls.jsonl"], out=tmp_path / "run")
        assert_is_the_chat(found, list(pg.read_rollouts(tmp_path / "run")), tools=False)


def test_an_interrupted_import_is_finished_and_other_logs_are_refused(tmp_path):
    imported(tmp_path, MANY[:9])
    logs, stored = tmp_path / "0/logs.jsonl", tmp_path / "0/run/rollouts.jsonl"
    whole = stored.read_bytes()
    stored.write_bytes(whole[: len(whole) // 2])
    assert import_traces(logs, out=stored.parent).conversations == 9
    assert stored.read_bytes() == whole
    # Another release may have made other conversations of the same logs before it was stopped.
    stored.write_bytes(whole.splitlines(keepends=True)[5])
    record = stored.with_name("run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"results": {}}))
    import_traces(logs, out=stored.parent)
    assert stored.read_bytes() == whole
    logs.write_text(lines(ROWS), "utf-8")
    with pytest.raises(pg.InputError, match="different run"):
        import_traces(logs, out=stored.parent)


def test_the_command(tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "pentagym", "import", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "a.jsonl").write_text(lines(ROWS) + "oops\n", "utf-8")
    (tmp_path / "notes.txt").write_text("Not logs")
    printed = json.loads(run("a.jsonl", "--out=run", "--json").stdout)
    keys = ("conversations", "assistant_turns", "tool_calls", "skipped")
    assert [printed[key] for key in keys] == [1, 2, 1, 1]
    assert "a.jsonl, line 3" in printed["warnings"][0]
    assert "1 unscored" in run("a.jsonl", "--out=run").stdout
    refused = run("a.jsonl", "notes.txt")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "notes.txt, line 1" in refused.stderr and not (tmp_path / "runs").exists()
