"""Each long loop reports its progress, and counts up to its total."""

import json

import pytest
from logged_agent import ANSWER, CHAT, exchanges, lines, said

import pentagym as pg
from pentagym.system import progress

ENV = pg.Environment(
    [{"prompt": f"Say {n}.", "answer": n} for n in range(5)],
    reward=lambda rollout: float(rollout.reply == rollout.task.answer),
)


@pytest.fixture
def shown(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    return lambda: capsys.readouterr().err


def test_many_small_files_add_up(tmp_path, shown):
    for n in range(3):
        row = {"messages": [said("user", f"Number {n}?"), ANSWER]}
        (tmp_path / f"{n}.jsonl").write_text(json.dumps(row) + " " * 700_000)
    pg.import_traces(tmp_path, out=tmp_path / "run")
    text = shown()
    assert "Reading 1/2" in text and "Reading 2/2" in text and "Writing 3/3" in text


def test_calls_are_assembled_and_joined(tmp_path, shown):
    rows = [row | {"trace_id": f"t{n}"} for n, row in enumerate(exchanges(CHAT))]
    (tmp_path / "logs.jsonl").write_text(lines(rows))
    pg.import_traces(tmp_path / "logs.jsonl", out=tmp_path / "run")
    text = shown()
    assert "Assembling 2/2" in text and "Joining 1/1" in text


def test_check(shown):
    assert pg.check(ENV, probes=4).passed
    text = shown()
    assert "Reading 5/5" in text and "Probing 40/40" in text


def test_export_and_rescore(tmp_path, shown):
    run = pg.evaluate(ENV, pg.ScriptedModel("1"), out=tmp_path / "run").out
    pg.export(run, "csv", out=tmp_path / "run.csv")
    pg.rescore(run, lambda rollout: 1, out=tmp_path / "again")
    text = shown()
    for label in ("Finding the columns", "Exporting", "Reading", "Rescoring"):
        assert f"{label} 5/5" in text
