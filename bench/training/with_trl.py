"""TRL's side: `python -m bench.training.with_trl SHAPE STEPS MICRO_BATCH [continuous]`."""

import sys
import tempfile
import time
from itertools import pairwise
from random import Random
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import DynamicCache, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from bench.training import workload

# Off: checkpointing of activations, bf16, the reference model, saving and reporting.
SPARING = {
    "model_init_kwargs": {"dtype": "float32"},
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "beta": 0.0,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def lora() -> LoraConfig:
    return LoraConfig(
        r=workload.LORA_RANK,
        lora_alpha=workload.LORA_ALPHA,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )


def generation(shape: workload.Shape, continuous: bool) -> dict[str, Any]:
    """Either way, every reply has its full length."""
    if not continuous:
        return {"generation_kwargs": {"min_new_tokens": shape.new_tokens}}
    if shape.turns > 1:
        raise SystemExit("Tool turns keep their KV cache, which continuous batching would drop.")
    # Only pages that are whole and already computed are shared: one prompt must be prefilled first.
    prompt, page = shape.system_tokens + 32, 16
    blocks = shape.tasks * workload.SAMPLES * ((prompt + shape.new_tokens) // page + 2)
    sizes = {"page_size": page, "num_blocks": blocks, "max_batch_tokens": prompt}
    return {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": sizes,
        "generation_kwargs": {"eos_token_id": -1},  # it ignores min_new_tokens
    }


def config(
    shape: workload.Shape, steps: int, micro_batch: int, out: str, continuous: bool = False
) -> GRPOConfig:
    return GRPOConfig(
        output_dir=out,
        max_steps=steps,
        num_generations=workload.SAMPLES,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=shape.tasks * workload.SAMPLES // micro_batch,
        max_completion_length=shape.new_tokens,
        learning_rate=workload.LR,
        **generation(shape, continuous),
        **SPARING,
    )


def tool_turns(shape: workload.Shape, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
    """One batched `generate` a turn, as in TRL's own tool loop, which refuses this chat template.

    Keys and values are kept from turn to turn, which that loop does not do.
    """
    tokenizer, cache = trainer.processing_class, DynamicCache()
    opening = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    result = tokenizer.encode(
        f"<|im_end|>\n<|im_start|>user\n{workload.TOOL_RESULT}<|im_end|>\n<|im_start|>assistant\n"
    )
    padded = tokenizer.pad({"input_ids": opening}, padding_side="left", return_tensors="pt")
    ids, real, mask = padded["input_ids"], padded["attention_mask"], []
    width = ids.shape[1]
    for turn in range(shape.turns):
        if turn:
            ids = torch.cat([ids, torch.tensor([result] * len(ids))], 1)
            mask += [0] * len(result)
        ids = trainer.model.generate(
            input_ids=ids,
            attention_mask=torch.nn.functional.pad(real, (0, ids.shape[1] - width), value=1),
            past_key_values=cache,
            generation_config=trainer.generation_config,
        )
        mask += [1] * shape.new_tokens
    written = ids[:, width:].tolist()
    masks = [mask] * len(ids)
    return {"prompt_ids": opening, "completion_ids": written, "logprobs": None, "env_mask": masks}


def main(shape: workload.Shape, steps: int, micro_batch: int, continuous: bool) -> None:
    random, stopwatch, lengths = Random(0), Stopwatch(), []

    def several_turns(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        rollouts = tool_turns(shape, prompts, trainer)
        lengths.extend(-mask.count(0) for mask in rollouts["env_mask"])  # not sampled
        return rollouts

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [random.random() for _ in completion_ids]

    with tempfile.TemporaryDirectory() as out:
        GRPOTrainer(
            workload.MODEL,
            reward,
            config(shape, steps, micro_batch, out, continuous),
            Dataset.from_dict({"prompt": workload.prompts(shape, steps)}),
            callbacks=[stopwatch],
            peft_config=lora(),
            rollout_func=several_turns if shape.turns > 1 else None,
        ).train()
    workload.report([end - start for start, end in pairwise(stopwatch.times)], sum(lengths))


if __name__ == "__main__":
    main(
        workload.SHAPES[sys.argv[1]],
        int(sys.argv[2]),
        int(sys.argv[3]),
        sys.argv[4:] == ["continuous"],
    )
