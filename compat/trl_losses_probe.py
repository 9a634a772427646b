"""Runs in TRL's environment: its advantages, loss and gradients for each case in a folder."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.experimental.iw_opd import IWOPDTrainer


def build(case, folder):
    """A real trainer, whose sampler hands it the case's rollouts."""
    rows, rloo = case["rows"], case["trainer"] == "rloo"
    common = {
        "output_dir": str(folder / "unused"),
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "gradient_checkpointing": False,
        "per_device_train_batch_size": len(rows["rewards"]),
        "num_generations": case["samples"],
        "max_completion_length": 512,
        "temperature": case["temperature"],
        "model_init_kwargs": {"dtype": "float32"},
    }

    def reward(**_):
        return rows["rewards"]

    def sample(prompts, trainer):
        return {key: value for key, value in rows.items() if key != "rewards"}

    data = Dataset.from_list([{"prompt": "x"}] * len(rows["rewards"]))
    if rloo:
        trainer = RLOOTrainer(case["model"], reward, RLOOConfig(**common, **case["config"]), data)
        trainer._tokenize_prompts = lambda _: (rows["prompt_ids"], None, {})
        trainer._generate_single_turn = lambda *_: rows["completion_ids"]
    else:
        config = GRPOConfig(**common, **case["config"])
        trainer = GRPOTrainer(case["model"], reward, config, data, rollout_func=sample)
    trainer.model.load_state_dict(load_file(folder / "weights.safetensors"))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._generate_and_score_completions(list(data))


def policy_gradient(case, folder):
    trainer, inputs = build(case, folder)
    if case["sampler"] == "stale" and case["trainer"] == "rloo":
        inputs["old_logps"] = torch.tensor([sum(row) for row in case["rows"]["logprobs"]])
    elif case["sampler"] == "stale":
        inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
    trainer.use_vllm = case["sampler"] == "inexact"  # which is all that its correction asks
    return trainer.model, trainer._compute_loss(trainer.model, inputs), inputs["advantages"]


def distillation(case, folder):
    """Its sampled-token distillation loss, without the weighting by position."""
    trainer, inputs = build(case, folder)
    completion, mask = inputs["completion_ids"], inputs["completion_mask"] * inputs["tool_mask"]
    ids = torch.cat([inputs["prompt_ids"], completion], 1)
    seen = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    teacher = AutoModelForCausalLM.from_pretrained(case["teacher"])
    own, taught = (
        model(input_ids=ids, attention_mask=seen).logits[:, -completion.shape[1] - 1 : -1]
        for model in (trainer.model, teacher)
    )
    taught = (taught / case["temperature"]).log_softmax(-1).gather(-1, completion[..., None])
    settings = SimpleNamespace(
        temperature=case["temperature"],
        iw_opd_gamma=0.0,
        iw_opd_epsilon=1e-8,
        model=trainer.model,
        _metrics=trainer._metrics,
    )
    labels = completion.masked_fill(mask == 0, -100)
    loss = IWOPDTrainer._compute_iw_opd_loss(settings, own, completion, labels, taught[..., 0])
    return trainer.model, loss, inputs["advantages"]


for file in sorted(Path(sys.argv[1]).glob("*.json")):
    case = json.loads(file.read_text())
    model, loss, advantages = (distillation if case["teacher"] else policy_gradient)(
        case, file.parent
    )
    loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters()}
    save_file(found | {"loss": loss.detach(), "advantages": advantages}, file.with_suffix(".trl"))
