"""What leaves a training run: the merged model, and the logs of TensorBoard and W&B."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from tiny_models import TEMPLATE, folder_of

import pentagym as pg
from pentagym.runs.index import read_run
from pentagym.trainer.export.model import export_model
from pentagym.trainer.export.model_card import model_card

SMALL = {"tasks_per_step": 2, "samples": 3, "max_tokens": 3, "lr": 1e-2, "lora_rank": 4}


def by_step(rollout):
    if rollout.phase == "eval":
        return -abs(rollout.step - 1)
    return pg.Score(value := sum(rollout.turns[0].tokens.sampled_ids) / 1000, {"ids": value})


def train(out, **more):
    env = pg.Environment(["a", "b", "c"], eval_tasks=["d"], reward=by_step)
    return pg.train(env, folder_of("llama"), out=out, **SMALL | more)


def rewards(out):
    return [json.loads(row)["reward"] for row in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("run"), steps=2, eval_every=1)
    return out


@pytest.mark.parametrize(
    ("part", "said"),
    [("model", "After training: -1.000 (1 scored"), ("best", "best of 3"), ("", "best of 3")],
)
def test_an_exported_model_needs_no_adapter_and_gives_the_same_logits(part, said, run, tmp_path):
    out = tmp_path / "new" / "merged"
    export_model(run / part, out)
    assert not list(out.glob("adapter*"))
    ids, load = torch.tensor([[1, 2, 3]]), transformers.AutoModelForCausalLM.from_pretrained
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / (part or "best"))
    torch.testing.assert_close(load(out)(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(
        load(out)(ids).logits, load(folder_of("llama"))(ids).logits, atol=0.01
    )
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == "transformers" and said in card.text
    assert folder_of("llama") not in card.content and str(run) not in card.content


def test_a_card_names_a_hub_model_and_lets_no_name_become_markup(run):
    record = read_run(run)
    card = ModelCard(model_card(record, "a`\n<b>", "Org/Model-1.5B", best=False))
    assert card.data.base_model == "Org/Model-1.5B" and "# `a___b_`" in card.text


def test_a_distilled_model_is_exported_as_the_stage_that_it_came_from(run, tmp_path):
    shutil.copytree(run, tmp_path / "rl")
    shutil.copytree(run / "model", tmp_path / "model")
    record = json.loads((run / "run.json").read_text()) | {"kind": "distill", "results": {}}
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert export_model(tmp_path, tmp_path / "merged").source == str(tmp_path / "rl/model")


def test_export_overwrites_nothing_and_names_what_is_missing(run, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(pg.InputError, match="exists already"):
        export_model(run, tmp_path)
    with pytest.raises(pg.InputError, match="not a run folder"):
        export_model(tmp_path, tmp_path / "out")
    shutil.copy(run / "run.json", tmp_path)
    with pytest.raises(pg.InputError, match="has no model/"):
        export_model(tmp_path, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"mine.txt", "run.json"}


def test_tensorboard_reads_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, steps=1, log="tensorboard")
    shutil.copytree(tmp_path / "checkpoints", tmp_path / "earlier")
    train(tmp_path, steps=2, log="tensorboard")
    shutil.rmtree(tmp_path / "checkpoints")  # as if step 2 had been logged, and not saved
    (tmp_path / "earlier").rename(tmp_path / "checkpoints")
    train(tmp_path, steps=3, log="tensorboard")
    read = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("reward", "parts/ids"):
        assert [event.step for event in read.Scalars(name)] == [1, 2, 3]
        assert [event.value for event in read.Scalars(name)] == pytest.approx(rewards(tmp_path))
    assert [(e.step, e.value) for e in read.Scalars("held_out/reward")] == [
        (0, -1),
        (1, 0),
        (3, -2),
    ]


def wandb_records(file):
    """W&B's log: after a header, blocks of 32 KiB that hold protocol buffers in fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, held = file.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        held, at = held + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(held)
            held = b""


def test_wandb_offline_holds_the_metrics_and_not_the_command_line(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr("sys.argv", ["pentagym", "--base-url=http://me:hunter2@localhost"])
    wandb = pytest.importorskip("wandb")
    try:
        train(tmp_path / "run", steps=2, log=["wandb"])
    finally:
        wandb.teardown()
    (file,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in wandb_records(file)
    ]
    logged = [(row["step"], row["reward"]) for row in rows if "reward" in row]
    assert logged == list(enumerate(rewards(tmp_path / "run"), 1))
    sent = [file, *file.with_name("files").rglob("*")]
    assert not any(b"hunter2" in path.read_bytes() for path in sent if path.is_file())
