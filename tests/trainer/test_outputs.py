"""What leaves a training run: the merged model, and the logs of TensorBoard and W&B."""

import json
import shutil

import gguf
import peft
import pytest
import torch
import transformers
from chat_tokenizers import ADD, make_tokenizer
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tiny_models import folder_of

import pentagym as pg
from pentagym.core.dialects.chat import write_tool
from pentagym.runs.index import read_run
from pentagym.trainer.export.gguf_file import check_convertible
from pentagym.trainer.export.model import export_model
from pentagym.trainer.export.model_card import Serving, model_card
from pentagym.trainer.export.weights import write_model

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
    for folder in (out, run / "model"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": "Hi"}]
        assert "Add up." in tokenizer.apply_chat_template(chat, [write_tool(ADD)], tokenize=False)
    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == "transformers" and said in card.text
    assert folder_of("llama") not in card.content and str(run) not in card.content


def test_a_card_names_a_hub_model_and_lets_no_name_become_markup(run):
    record = read_run(run)
    serving = Serving("bfloat16", "llama", exact=True)
    card = ModelCard(model_card(record, "a`\n<b>", "Org/Model-1.5B", serving, best=False))
    assert "--tool-call-parser llama3_json" in card.text
    assert card.data.base_model == "Org/Model-1.5B" and "# `a___b_`" in card.text


def test_a_distilled_model_is_exported_as_the_stage_that_it_came_from(run, tmp_path):
    shutil.copytree(run, tmp_path / "rl")
    shutil.copytree(run / "model", tmp_path / "model")
    record = json.loads((run / "run.json").read_text()) | {"kind": "distill", "results": {}}
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert export_model(tmp_path, tmp_path / "merged").source == str(tmp_path / "rl/model")


@pytest.mark.parametrize("full", [False, True])
def test_an_export_has_the_base_models_dtype(full, tmp_path):
    load, base = transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "base"
    shutil.copytree(folder_of("llama"), base)
    load(folder_of("llama"), dtype=torch.bfloat16).save_pretrained(base)
    env = pg.Environment(["a"], reward=by_step)
    how = {"full": True} if full else {}
    pg.train(env, base, out=tmp_path / "run", steps=1, samples=2, max_tokens=2, **how)
    export_model(tmp_path / "run", tmp_path / "out")
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_a_small_update_survives_an_export_in_bf16(tmp_path):
    load, base = transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "base"
    shutil.copytree(folder_of("llama"), base)
    load(folder_of("llama"), dtype=torch.bfloat16).save_pretrained(base)
    network = load(base, dtype=torch.float32)
    network.get_input_embeddings().weight.data *= 1 + 2**-10  # under half of a step in bf16
    (out := tmp_path / "out").mkdir()
    write_model(network, str(base), out)
    before, after = (load_file(each / "model.safetensors") for each in (base, out))
    (name,) = [name for name in before if not torch.equal(before[name], after[name])]
    growth = after[name].double().abs().sum() / before[name].double().abs().sum() - 1
    assert growth.item() == pytest.approx(2**-10, rel=0.15)


def test_a_gguf_export_holds_the_merged_weights_in_eight_bits(run, tmp_path):
    export_model(run / "model", tmp_path, gguf=True)
    file = gguf.GGUFReader(tmp_path / "model.gguf")
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(run / "model").merge_and_unload()
    tensor = next(each for each in file.tensors if each.name == "blk.1.attn_v.weight")
    assert tensor.tensor_type.name == "Q8_0"
    weights = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    wanted = merged.model.layers[1].self_attn.v_proj.weight
    torch.testing.assert_close(weights, wanted, atol=wanted.abs().max().item() / 200, rtol=0)
    saved = (run / "model/chat_template.jinja").read_text()
    assert file.get_field("tokenizer.chat_template").contents() == saved
    assert (tmp_path / "Modelfile").read_text().startswith("FROM ./model.gguf\n")
    assert "llama-server --model model.gguf --jinja" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("gpt_neox", {}, "architecture gpt_neox"),
        ("mistral", {"sliding_window": 8}, "sliding-window"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "type linear"),
        ("llama", {}, "this tokenizer"),
    ],
)
def test_gguf_names_what_it_does_not_convert(family, settings, named):
    config = transformers.AutoConfig.for_model(family, **settings)
    with pytest.raises(pg.InputError, match=named):
        check_convertible(config, make_tokenizer(None, sentencepiece=True))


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
