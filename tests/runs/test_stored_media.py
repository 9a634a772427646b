"""Media in a run folder, and in what reads one: logs, exports and the report."""

import csv
import json
import pickle
import re
import shutil
from random import Random

import pytest
from made_media import PDF, REMOTE, SOUND, media_of, picture, random_conversation
from viewed_runs import said, write

import pentagym as pg
from pentagym.core import jsonio
from pentagym.core.dialects.chat import read_message
from pentagym.core.rollout import Turn
from pentagym.runs import media, records
from pentagym.runs.curation import conversation_digest
from pentagym.runs.folder import RunFolder
from pentagym.runs.logs.call_types import call_type
from pentagym.runs.logs.conversations import logged_task
from pentagym.runs.logs.repeats import Repeats

DONE = pg.Message("assistant", "Done.")


def rollout_of(messages, task=None, id="t", **more):
    task = task or pg.Task(messages[:1], id=id)
    return pg.Rollout(task, turns=[Turn(None, tuple(messages), DONE)], score=pg.Score(1.0), **more)


def asking(*parts, id="t"):
    return rollout_of([pg.Message.of("user", *parts)], id=id)


def version(folder):
    return json.loads((folder / "run.json").read_text())["format_version"]


def files(folder):
    return sorted(folder.glob("media/*/*"))


def contents(rollout):
    return rollout.task, rollout.turns, rollout.tail


def test_rollouts_come_back_the_same_with_each_file_stored_once(tmp_path):
    held = [picture(0), picture(1, "JPEG"), picture(2, "BMP"), PDF, SOUND]
    rollouts = []
    for seed in range(60):
        random = Random(seed)
        messages = random_conversation(random, [*held, REMOTE])
        data = {"n": seed, "deep": [{"shot": random.choice(held)}]} if seed % 2 else {}
        task = pg.Task(messages[:1], random.choice(["a", held[0]]), str(seed), data)
        rollouts.append(rollout_of(messages, task, tail=tuple(messages[-1:])))
    read = list(pg.read_rollouts(write(tmp_path, rollouts)))
    assert list(map(contents, read)) == list(map(contents, rollouts))
    assert {path.read_bytes() for path in files(tmp_path)} == {item.data for item in held}
    assert len(files(tmp_path)) == len(held)
    assert held[0].base64() not in (tmp_path / "rollouts.jsonl").read_text()
    for rollout in read:  # as a Ray worker sends it
        sent = records.parse_rollout(jsonio.dumps(records.write_rollout(rollout)))
        assert contents(sent) == contents(rollout)
        assert all(item.url or item.data for item in media_of(sent.messages))


def test_only_a_folder_with_media_has_the_new_format(tmp_path):
    assert version(write(tmp_path, [said("a")])) == 1
    assert version(write(tmp_path, [asking(picture())])) == 2
    assert version(write(tmp_path, [said("b")])) == 2


def test_a_line_never_names_a_file_that_is_not_there(tmp_path, monkeypatch):
    with RunFolder(tmp_path, "eval", {}, {}) as folder:
        with monkeypatch.context() as patch, pytest.raises(pg.RunError, match="No space"):
            patch.setattr(pg.Image, "data", property(full_disk))
            folder.append(asking(picture()))
        assert not (tmp_path / "rollouts.jsonl").read_bytes()
        assert not files(tmp_path)
        folder.append(asking(picture()))
        assert version(tmp_path) == 2  # before the folder is closed
        files(tmp_path)[0].write_bytes(b"torn")
        folder.append(asking(picture()))
    assert files(tmp_path)[0].read_bytes() == picture().data


def full_disk(_):
    raise OSError(28, "No space left on device")


def test_bytes_are_read_on_use_and_checked(tmp_path):
    [rollout] = pg.read_rollouts(folder := write(tmp_path / "run", [asking(picture())]))
    [image], [path] = rollout.messages[0].images, files(folder)
    pickled = pickle.dumps(image)
    path.write_bytes(picture(1).data)
    with pytest.raises(pg.InputError, match="damaged"):
        image.pil()
    path.unlink()
    (tmp_path / "elsewhere").write_bytes(picture().data)
    path.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(pg.InputError, match="outside"):
        image.pil()
    shutil.rmtree(folder / media.MEDIA_FOLDER)
    assert next(pg.read_rollouts(folder)).messages[0].images[0].width == 8
    with pytest.raises(pg.InputError, match="missing"):
        image.pil()
    assert pickle.loads(pickled).data == picture().data


def test_secrets_are_masked_around_an_image_and_in_its_url(tmp_path):
    key = "sk-proj-Ab3dEf6hIj9kLm2nOp5qRs8t"
    signed = pg.Image("http://127.0.0.1:9/a.png?X-Amz-Signature=4f9a8b7c6d5e4f3a2b1c0d9e8f7a6b5c")
    [read] = pg.read_rollouts(write(tmp_path, [asking(f"Use {key}", picture(), "now", signed)]))
    assert read.messages[0].parts[:3] == ("Use [redacted]", picture(), "now")
    assert not re.search(f"{key}|4f9a8b7c6d", (tmp_path / "rollouts.jsonl").read_text())


def test_logs_that_differ_only_in_their_image_are_different_tasks():
    openings = [[pg.Message.of("user", "Describe it.", picture(n))] for n in (0, 1, 0)]
    rollouts, repeats = [rollout_of(o, logged_task(o)) for o in openings], Repeats()
    for rollout in rollouts:
        repeats.add(rollout)
    for first, other, again in (repeats.task_ids(), map(conversation_digest, rollouts)):
        assert first == again != other
    assert call_type(rollouts[0], 0) == call_type(rollouts[1], 0) != call_type(said("a"), 0)


@pytest.fixture
def run(tmp_path):
    call = pg.Message("assistant", "", (pg.ToolCall("c", "look", "{}"),))
    shot = pg.Message.of("tool", picture(1), tool_call_id="c")
    first = rollout_of([pg.Message.of("user", "a", picture(0), "b"), call, shot], id="seen")
    return write(tmp_path / "run", [first, asking("c", PDF, id="pdf")], rollouts=2)


def exported(run, format):
    return pg.export(run, format, out=run.parent / "out", include_held_out=True), run.parent / "out"


def test_chat_exports_images_as_the_users(run):
    result, out = exported(run, "chat")
    messages = list(map(read_message, json.loads(out.read_text())["messages"]))
    assert media_of(m for m in messages if m.role == "user") == [picture(0), picture(1)]
    assert result.left_out == {"holds a PDF as user, which this format cannot carry": 1}
    with pytest.raises(pg.InputError, match="an image, which this format cannot carry"):
        exported(run, "preferences")


def test_atif_puts_images_beside_the_trajectories(run):
    result, out = exported(run, "atif")
    steps = json.loads((out / "seen.0.json").read_text())["steps"]
    before, first, after = steps[0]["message"]
    [second] = steps[1]["observation"]["results"][0]["content"]
    assert (before["text"], after["text"]) == ("a", "b")
    assert [pg.Image(out / p["source"]["path"]) for p in (first, second)] == [*map(picture, (0, 1))]
    assert result.left_out == {"holds a PDF, which this format cannot carry": 1}


def test_parquet_carries_media_and_csv_names_it(run, capsys):
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(exported(run, "parquet")[1]).to_pylist()
    messages = (read_message(raw) for row in rows for raw in json.loads(row["messages"]))
    assert media_of(messages) == [picture(0), picture(1), PDF]
    with exported(run, "csv")[1].open(encoding="utf-8-sig") as stream:
        assert f"a [image {picture().sha256}] b" in next(csv.DictReader(stream))["prompt"]
    assert "cannot hold the prompts' media" in capsys.readouterr().err


def test_an_evaluation_resumes_is_rescored_and_is_shown_in_the_report(tmp_path):
    def reward(rollout):
        return float(rollout.reply == str(rollout.task.data["shot"].pil().width))

    def environment(sizes):
        tasks = [pg.Task(["How wide?", picture(n)], data={"shot": picture(n)}) for n in sizes]
        return pg.Environment(tasks, reward=reward)

    seeing = pg.ScriptedModel(lambda messages: str(messages[0].images[0].width))
    good, blind = tmp_path / "good", tmp_path / "blind"
    for _ in range(2):
        pg.evaluate(environment([1, 2, 3]), model=seeing, out=good)
    assert len((good / "rollouts.jsonl").read_text().splitlines()) == 3
    with pytest.raises(pg.InputError, match="tasks changed"):
        pg.evaluate(environment([1, 2, 4]), model=seeing, out=good)
    pg.rescore(good, reward, out=tmp_path / "again")
    assert [r.reward for r in pg.read_rollouts(tmp_path / "again")] == [1.0] * 3
    assert len(files(tmp_path / "again")) == 3
    pg.evaluate(environment([1, 2, 3]), model=pg.ScriptedModel("9"), out=blind)
    pg.compare([good, blind], html=tmp_path / "report.html")
    shown = re.findall(r'<img src="(.*?)"', (tmp_path / "report.html").read_text())
    assert sorted(pg.Image.from_url(url).width for url in shown) == [10, 11]
