"""`--load-in-4bit`, with the real bitsandbytes on a CPU."""

import json
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from plain_passes import check_against_plain, random_tree
from safetensors.torch import load_file
from tiny_models import folder_of, plain_logprobs, shake

import pentagym as pg
from pentagym.core.settings import RlSettings
from pentagym.models.local.policy import load_policy
from pentagym.models.local.quantized import NF4, without_hub_kernels
from pentagym.trainer.export.model import export_model
from pentagym.trainer.local.distributed import Distributed, _serialize, _Unpickler

IDS = list(range(3, 40))


def share_of_vowels(rollout):
    return sum(map(rollout.reply.count, "aeiou")) / 12


def train(out, steps, model=None, **settings):
    env = pg.Environment([pg.Task(f"Say {n}.") for n in range(8)], reward=share_of_vowels)
    settings = {"load_in_4bit": True, "tasks_per_step": 2, "samples": 6, "lr": 3e-3} | settings
    return pg.train(
        env, model or folder_of("qwen2"), out=out, steps=steps, max_tokens=12, **settings
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("runs") / "run", 2)
    return out


@torch.no_grad()
def logprobs(model, **options):
    return plain_logprobs(load_policy(str(model), **options), IDS)


def test_the_tree_gives_the_plain_gradients_through_4_bit_weights():
    shake(policy := load_policy(folder_of("qwen2"), lora_rank=4, load_in_4bit=True))
    assert policy.on_tree
    assert policy.network.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    check_against_plain(policy, random_tree(0, 4), None)


def test_the_sampler_and_the_trainer_agree_and_a_resumed_run_is_the_same(run, tmp_path):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert all(row["logprob_gap"] < 1e-4 and row["gradient_norm"] for row in rows)
    assert json.loads((run / "model/base_quantization.json").read_text()) == NF4
    train(tmp_path, 1)
    with pytest.raises(pg.InputError, match=r"load.in.4bit"):
        train(tmp_path, 2, load_in_4bit=False)
    train(tmp_path, 2)
    weights = (load_file(out / "model/adapter_model.safetensors") for out in (run, tmp_path))
    torch.testing.assert_close(*weights)


def test_the_adapter_the_export_and_a_start_in_full_are_the_trained_model(run, tmp_path):
    config = transformers.BitsAndBytesConfig(**NF4)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder_of("qwen2"), quantization_config=config
    )
    for part in base, transformers.AutoTokenizer.from_pretrained(folder_of("qwen2")):
        part.save_pretrained(tmp_path / "published")
    theirs = peft.PeftModel.from_pretrained(base.train(), run / "model").train().get_base_model()
    with torch.no_grad():
        expected = plain_logprobs(replace(load_policy(folder_of("qwen2")), network=theirs), IDS)
    export_model(run, tmp_path / "export")
    for found in logprobs(run / "model"), logprobs(tmp_path / "export"):
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(logprobs(run / "model", full=True), expected, atol=2e-4, rtol=0)
    assert "quantization_config" not in (tmp_path / "export/config.json").read_text()
    assert (logprobs(tmp_path / "published") - expected).abs().mean() > 0.01
    assert (logprobs(tmp_path / "published") - logprobs(folder_of("qwen2"))).abs().mean() > 0.01

    train(tmp_path / "other", 2, tmp_path / "published", load_in_4bit=False)
    export_model(tmp_path / "other", tmp_path / "second")
    torch.testing.assert_close(logprobs(tmp_path / "second"), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("other", [{"full": True}, {"backend": "tinker"}])
def test_it_is_only_for_a_local_adapter(other):
    with pytest.raises(pg.InputError, match="does not go with"):
        RlSettings(load_in_4bit=True, **other)


def test_fsdp_refuses_it():
    policy = load_policy(folder_of("qwen2"), lora_rank=4, load_in_4bit=True)
    with pytest.raises(pg.InputError, match="does not shard 4-bit"):
        Distributed(SimpleNamespace(sharded=True), policy, False, None)


def test_another_process_gets_the_same_model(monkeypatch):
    shake(policy := load_policy(folder_of("qwen2"), lora_rank=4, load_in_4bit=True))
    payload, tensors = _serialize(replace(policy, tokenizer=None))
    monkeypatch.setattr("torch.distributed.broadcast", lambda to, _: to.copy_(tensors.pop(0)))
    received = _Unpickler(payload, torch.device("cpu")).load()
    torch.testing.assert_close(plain_logprobs(received, IDS), plain_logprobs(policy, IDS))


def test_a_model_that_would_be_exported_wrongly_is_refused():
    with pytest.raises(pg.InputError, match="Conv1D"):
        load_policy(folder_of("gpt2"), lora_rank=4, load_in_4bit=True)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_importing_bitsandbytes_fetches_no_kernel(monkeypatch, caplog):
    """Its own source runs, as on a CPU with bf16."""
    module, fetched = "bitsandbytes.backends.cpu.ops", []
    monkeypatch.setattr("bitsandbytes.functional.has_avx512bf16", lambda: True)
    monkeypatch.setattr("bitsandbytes._ops.register_kernel", lambda *_: lambda kernel: kernel)
    hub = SimpleNamespace(get_kernel=lambda name, **_: fetched.append(name))
    monkeypatch.setitem(sys.modules, "kernels", hub)
    with without_hub_kernels():
        runpy.run_module(module)
    assert not fetched and not caplog.records
    runpy.run_module(module)
    assert fetched and caplog.records
