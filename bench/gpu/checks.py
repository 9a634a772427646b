"""Whether the GPU path is right: gradients, logprobs and learning."""

import json
import platform
from collections.abc import Iterator
from importlib.metadata import version
from random import Random
from statistics import mean
from unittest import mock

import peft
import torch
import transformers

import pentagym as pg
from bench.gpu.models import DEVICE, Models
from bench.table import Row
from pentagym.models.local.engines import Job, TreeEngine
from pentagym.models.local.policy import Policy, load_policy
from pentagym.models.local.quantized import NF4
from pentagym.models.local.tree import flex
from pentagym.trainer.local.passes import accumulate_gradients, score
from pentagym.trainer.sequences import TokenSequence

_LORA = {"lora_rank": 16}
KINDS = {
    "lora": ("0.6b", _LORA),
    "full": ("0.6b", {"full": True}),
    "4bit": ("0.6b", _LORA | {"load_in_4bit": True}),
    "hybrid": ("hybrid", _LORA),
    "experts": ("experts", _LORA),
}
GAP = 0.05  # nats a token. With another context, a logprob is off by about 1.
ON_GPU = DEVICE == "cuda"


def machine(_: Models) -> Iterator[Row]:
    yield Row("device", torch.cuda.get_device_name() if ON_GPU else "CPU: a rehearsal")
    yield Row("Python, torch", f"{platform.python_version()}, {torch.__version__}")
    yield Row("transformers, peft", f"{version('transformers')}, {version('peft')}")


def flex_trial(models: Models) -> Iterator[Row]:
    """For the 4B model's heads, so that its timing finds the kernels compiled."""
    if not ON_GPU:
        yield Row("FlexAttention", "not run: it needs a GPU")
        return
    works = _flex_works(models.config("4b"))
    yield Row("FlexAttention against dense attention", "same" if works else "off", "same", works)


def gradients(models: Models, kind: str) -> Iterator[Row]:
    """The truth is transformers' in fp32. The tree may be twice as far from it as their bf16."""
    policy, sequences = _policy(models, kind), _forked(models.tiny)
    yield Row(f"{kind}: on the tree", str(policy.on_tree), "True", policy.on_tree)
    if kind == "full":
        yield Row("full: computes in bf16", str(policy.mixed), "True", policy.mixed)
    names = list(policy.trainable())
    policy.save(saved := models.scratch / f"saved-{kind}")
    truth, rounded = (
        _plain_gradient(models, kind, str(saved), dtype, sequences, names)
        for dtype in (torch.float32, torch.bfloat16)
    )

    def error(gradient: torch.Tensor) -> float:
        return float((gradient - truth).norm() / truth.norm())

    def loss(batch, scored):
        advantages = [s.advantage for s in batch for _ in s.trained]
        return (scored.logprobs * scored.logprobs.new_tensor(advantages)).sum()

    allowed, longest = 2 * error(rounded) + 0.005, max(len(s.ids) for s in sequences)
    # The second has several micro-batches that share a prefix; the third has checkpointing too.
    for name, capacity in {"whole": None, "split": longest, "checkpointed": longest // 2}.items():
        policy.model.zero_grad()
        with mock.patch.object(flex, "attend", wraps=flex.attend) as attend:
            accumulate_gradients(policy, sequences, loss, 1.0, capacity)
        found = error(_flat(policy.trainable(), names))
        yield Row(
            f"{kind}: gradient error, {name}", f"{found:.2%}", f"{allowed:.2%}", found <= allowed
        )
        if ON_GPU and capacity is None:
            # A failed trial calls it too.
            used = attend.called and _flex_works(policy.network.config)
            yield Row(f"{kind}: FlexAttention", "used" if used else "off", "used", used)


def _flex_works(config) -> bool:
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    return flex.works(torch.device(DEVICE, 0), torch.bfloat16, *heads)


def logprobs(models: Models, kind: str) -> Iterator[Row]:
    """After an update, since a sampler that kept old weights or graphs is wrong only then."""
    policy = _policy(models, kind)
    prompts = [sequence.ids for sequence in _forked(models.tiny)]
    eager, captured = (TreeEngine(policy, 16_384, graphs=each) for each in (False, True))
    old = _sample(eager, prompts)
    _sample(captured, prompts)
    _shake(policy)
    stale = _gap(policy, old)
    yield Row(
        f"{kind}: gap with the old weights", f"{stale:.4f}", f"over {2 * GAP}", stale > 2 * GAP
    )
    found = {"eager": _sample(eager, prompts), "captured": _sample(captured, prompts)}
    for name, jobs in found.items():
        gap, name = _gap(policy, jobs), name if ON_GPU or name == "eager" else "fixed-shape"
        yield Row(f"{kind}: gap to the trainer, {name}", f"{gap:.4f}", f"{GAP}", gap <= GAP)
    # Drawn from a large vocabulary, the two soon part. Greedy replies stay the same for longer.
    greedy = (_sample(engine, prompts, 0) for engine in (eager, captured))
    alike = [
        abs(a.logprobs[at] - b.logprobs[at])
        for a, b in zip(*greedy, strict=True)
        for at in range(1, len(a.ids))  # the first is from the prompt's pass
        if a.ids[: at + 1] == b.ids[: at + 1]
    ]
    gap = mean(alike) if alike else float("nan")
    shown = f"{gap:.4f} over {len(alike)} tokens"
    yield Row(f"{kind}: {name} against eager steps", shown, f"{GAP}", gap <= GAP)
    if ON_GPU:
        needed = kind not in ("hybrid", "experts")
        replays = captured.graphs.replayed
        yield Row(
            f"{kind}: graph replays", str(replays), "some" * needed, replays > 0 or not needed
        )


def learning(models: Models, kind: str) -> Iterator[Row]:
    """`train` on a small model, whose reward is the share of letters in its reply."""

    def letters(rollout: pg.Rollout) -> float:
        return sum(c.isascii() and c.isalpha() for c in rollout.reply) / 8

    out = models.scratch / f"learning-{kind}"
    env = pg.Environment([pg.Task(f"Write {n}.") for n in range(64)], reward=letters)
    settings = KINDS[kind][1] | {"tasks_per_step": 4, "samples": 8, "max_tokens": 8, "lr": 5e-3}
    pg.train(env, models.folder("small"), out=out, steps=15, **settings)
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    first, last = (mean(row["reward"] for row in part) for part in (rows[:3], rows[-3:]))
    shown = f"{first:.2f} to {last:.2f}"
    yield Row(f"{kind}: reward in {len(rows)} steps", shown, "up by 0.15", last - first >= 0.15)
    gap = max(row["logprob_gap"] or 0 for row in rows)
    yield Row(f"{kind}: largest gap in those", f"{gap:.4f}", f"{GAP}", gap <= GAP)


def _policy(models: Models, kind: str) -> Policy:
    name, settings = KINDS[kind]
    _shake(policy := load_policy(models.folder(name), **settings))
    return policy


@torch.no_grad()
def _shake(policy: Policy) -> None:
    """Change each layer by about a tenth, as a large update would."""
    torch.manual_seed(policy.version)
    width = policy.network.config.hidden_size
    for name, weight in policy.trainable().items():
        if weight.ndim == 2 and "lora_A" not in name:
            weight += torch.randn_like(weight) * (0.03 if "lora_B" in name else 0.15 / width**0.5)
    policy.version += 1


def _forked(tiny: bool) -> list[TokenSequence]:
    """A system prompt, two tasks and four replies to each."""
    random, sequences, scale = Random(0), [], 10 if tiny else 100

    def text(length: int) -> list[int]:
        return random.choices(range(256), k=length)

    system = text(3 * scale)
    for prompt in (system + text(scale) for _ in range(2)):
        for ids in (prompt + text(random.randint(scale, 2 * scale)) for _ in range(4)):
            trained = list(range(len(prompt), len(ids)))
            sequences.append(TokenSequence(ids, trained, [], random.gauss()))
    return sequences


def _plain_gradient(models, kind, saved, dtype, sequences, names) -> torch.Tensor:
    """transformers and peft alone, one sequence at a time."""
    options = {"dtype": dtype, "device_map": {"": DEVICE}}
    if kind == "4bit":
        config = transformers.BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=dtype)
        options["quantization_config"] = config
    base = saved if kind == "full" else models.folder(KINDS[kind][0])
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **options)
    if kind != "full":
        model = peft.PeftModel.from_pretrained(model, saved, is_trainable=True)
    for sequence in sequences:
        ids, first = torch.tensor(sequence.ids, device=DEVICE), sequence.trained[0]
        logits = model.train()(ids[None, :-1], use_cache=False).logits[0, first - 1 :].float()
        picked = logits.log_softmax(-1).gather(1, ids[first:, None])
        (sequence.advantage * picked.sum()).backward()
    return _flat(dict(model.named_parameters()), names)


def _flat(weights: dict[str, torch.Tensor], names: list[str]) -> torch.Tensor:
    return torch.cat([weights[name].grad.flatten().float() for name in names])


def _sample(engine: TreeEngine, prompts: list[list[int]], temperature: float = 1) -> list[Job]:
    """The replies differ in length, so the number of rows changes as they end."""
    jobs = [
        Job(ids, 8 + 3 * n, temperature, frozenset(), Random(n)) for n, ids in enumerate(prompts)
    ]
    while waiting := [job for job in jobs if not job.done]:
        engine.step(waiting)
    return jobs


def _gap(policy: Policy, jobs: list[Job]) -> float:
    sequences = []
    for job in jobs:
        ids = [*job.prompt, *job.ids]
        sequences.append(TokenSequence(ids, list(range(len(job.prompt), len(ids))), [], 0.0))
    scored = torch.cat(score(policy, sequences, jobs[0].temperature))
    sampled = scored.new_tensor([value for job in jobs for value in job.logprobs])
    return float((scored - sampled).abs().mean())
