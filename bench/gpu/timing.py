"""Whole GRPO steps with LoRA: `train`, and transformers' `generate` with a padded pass."""

import gc
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from string import ascii_lowercase

import peft
import torch
import transformers

import pentagym as pg
from bench.gpu.models import DEVICE, Models
from bench.table import Row

SAMPLES, RANK, LR = 8, 16, 1e-5
TOOL_RESULT = "result " * 8
# The last step is the one timed. Pentagym has one more before it, as it compiles kernels.
STEPS = {"pentagym": 3, "plain": 2}
_ACTIVATION_BYTES = 64  # that the padded pass holds for each layer and unit of width, at most


@dataclass(frozen=True)
class Shape:
    system_tokens: int
    new_tokens: int
    """In each turn."""
    turns: int = 1
    tasks: int = 8


SHAPES = {"tools": Shape(512, 16, turns=7), "agent": Shape(2000, 32), "reasoning": Shape(64, 128)}


def write_weights(models: Models) -> Iterator[Row]:
    """Beside the checks, so that the timings need not wait for it."""
    size = sum(file.stat().st_size for file in Path(models.folder("4b")).iterdir())
    yield Row("the larger model's files", f"{size / 1e9:.3f} GB")


def rows(models: Models, side: str, size: str, name: str) -> Iterator[Row]:
    shape, random = SHAPES[name], Random(0)
    if models.tiny:
        shape = Shape(shape.system_tokens // 64, shape.new_tokens // 16, min(2, shape.turns), 1)

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": "".join(random.choices(ascii_lowercase, k=tokens))}

    system = message("system", shape.system_tokens)
    prompts = [[system, message("user", 32)] for _ in range(STEPS[side] * shape.tasks)]
    gc.collect()
    torch.cuda.empty_cache()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    ours = models.scratch / f"timed-{size}-{name}"
    if side == "pentagym":
        steps = _with_pentagym(models.folder(size), shape, prompts, ours)
    else:
        steps = list(_with_transformers(models.folder(size), shape, prompts))
    last, label = steps[-1], f"{'tiny ' * models.tiny}{size} {name}"
    print(label, json.dumps(steps))
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.0f} GB" if DEVICE == "cuda" else ""
    shown = f"{last['seconds']:.2f} s ({last['sampling_seconds']:.2f} sampling){memory}"
    yield Row(f"{label}: {side}", shown)
    if side == "plain" and len(other := _metrics(ours)) == STEPS["pentagym"]:
        ratio = last["seconds"] / other[-1]["seconds"]
        tokens = other[-1]["tokens_sampled"], last["tokens_sampled"]
        fair = tokens[0] >= 0.95 * tokens[1]  # a random model now and then ends a reply
        shown = f"{ratio:.1f}x, {tokens[0]:,}/{tokens[1]:,} tokens"
        yield Row(f"{label}: speed", shown, "the same work", fair)


def _metrics(run: Path) -> list[dict]:
    file = run / "metrics.jsonl"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def _with_pentagym(model: str, shape: Shape, prompts: list, out: Path) -> list[dict]:
    async def harness(episode: pg.Episode) -> None:
        messages = list(episode.task.messages)
        for _ in range(shape.turns):
            messages += [await episode.chat(messages), pg.Message("user", TOOL_RESULT)]

    random, tasks = Random(0), [pg.Task(prompt) for prompt in prompts]
    pg.train(
        pg.Environment(tasks, harness=harness, reward=lambda rollout: random.random()),
        model,
        out=out,
        steps=len(prompts) // shape.tasks,
        tasks_per_step=shape.tasks,
        samples=SAMPLES,
        max_tokens=shape.new_tokens,
        lr=LR,
        lora_rank=RANK,
    )
    return _metrics(out)


def _with_transformers(name: str, shape: Shape, prompts: list) -> Iterator[dict]:
    """It has the advantages of an adapter in bf16, and of rows that need no padding tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    network = load(name, dtype=torch.bfloat16, device_map={"": DEVICE})
    model = peft.get_peft_model(network, config, autocast_adapter_dtype=False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, fused=True)

    def encode(messages: list, before: str = "") -> list[int]:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(before + text)

    result = encode([{"role": "user", "content": TOOL_RESULT}], f"{tokenizer.eos_token}\n")
    for at in range(0, len(prompts), shape.tasks):
        started = _now()
        ids = torch.tensor(list(map(encode, prompts[at : at + shape.tasks])), device=DEVICE)
        ids, trained = ids.repeat_interleave(SAMPLES, 0), []
        for turn in range(shape.turns):
            if turn:
                ids = torch.cat([ids, ids.new_tensor(result).expand(len(ids), -1)], 1)
            trained += range(ids.shape[1], ids.shape[1] + shape.new_tokens)
            ids = network.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                top_k=0,
                max_new_tokens=shape.new_tokens,
                eos_token_id=None,
                pad_token_id=0,
            )
        sampled = _now()
        _padded_pass(network, ids, ids.new_tensor(trained))
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times = {"seconds": _now() - started, "sampling_seconds": sampled - started}
        yield times | {"tokens_sampled": len(ids) * len(trained)}


def _padded_pass(network, ids: torch.Tensor, trained: torch.Tensor) -> None:
    """Micro-batches take half of the device's memory. Only trained tokens get logits."""
    rewards, config = torch.rand(len(ids) // SAMPLES, SAMPLES, device=DEVICE), network.config
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    row = ids.shape[1] * _ACTIVATION_BYTES * config.num_hidden_layers * config.hidden_size
    row += len(trained) * config.vocab_size * 14
    size = max(1, (torch.cuda.mem_get_info()[1] // 2 if DEVICE == "cuda" else 1 << 30) // row)
    for part, weight in zip(ids.split(size), advantages.view(-1, 1).split(size), strict=True):
        logits = network(part, use_cache=False, logits_to_keep=trained - 1).logits.float()
        logprobs = logits.log_softmax(-1).gather(2, part[:, trained, None])[..., 0]
        (-(logprobs * weight).sum() / (len(ids) * len(trained))).backward()


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
