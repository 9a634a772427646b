"""The training pass on a GPU, beside a padded plain pass. It needs no network: weights are random.

`--tiny` runs the same code on any device, in seconds.
"""

import argparse
import dataclasses
import sys
import tempfile
import time
from collections.abc import Iterator
from random import Random

import tokenizers
import torch
import transformers

from bench.table import HEADER, Row
from pentagym.models.local.policy import Policy, load_policy
from pentagym.models.local.tree import flex
from pentagym.trainer.local.passes import accumulate_gradients
from pentagym.trainer.sequences import TokenSequence

# Layers, width, inner width, heads, key heads and vocabulary.
SIZES = {"1.7b": (28, 2048, 6144, 16, 8, 151_936), "tiny": (2, 64, 96, 4, 2, 500)}
# Tokens in the system prompt, a task and the longest reply; tasks; samples.
SHAPES = {
    "agent": (2000, 200, 200, 8, 8),
    "reasoning": (50, 100, 2000, 4, 8),
    "long context": (30_000, 200, 200, 1, 4),
}
TOLERANCE = 0.1  # of the gradient's norm: the two passes round differently in bf16


def random_policy(size: str) -> Policy:
    layers, width, inner, heads, key_heads, vocabulary = SIZES[size]
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=32_768,
        tie_word_embeddings=True,
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return load_policy(folder, lora_rank=16)


def batch(shape: tuple[int, ...], vocabulary: int, shrink: int) -> Iterator[TokenSequence]:
    random, (tasks, samples) = Random(0), shape[3:]
    system, task, reply = (tokens // shrink for tokens in shape[:3])
    shared = random.choices(range(vocabulary), k=system)
    for _ in range(tasks):
        prompt = shared + random.choices(range(vocabulary), k=task)
        for _ in range(samples):
            ids = prompt + random.choices(range(vocabulary), k=random.randint(reply // 2, reply))
            yield TokenSequence(ids, list(range(len(prompt), len(ids))), [], random.gauss())


def timed(policy: Policy, sequences: list[TokenSequence]) -> tuple[float, str, torch.Tensor]:
    """The second of two passes, since the first compiles."""

    def loss(batch, scored):
        advantages = [s.advantage for s in batch for _ in s.trained]
        return -(scored.logprobs * scored.logprobs.new_tensor(advantages)).sum()

    on_gpu = policy.network.device.type == "cuda"
    for _ in range(2):
        policy.model.zero_grad()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        accumulate_gradients(policy, sequences, loss, 1.0)
        gradient = torch.cat([w.grad.flatten() for w in policy.trainable().values()]).cpu()
        seconds = time.perf_counter() - started
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
    return seconds, f"{seconds:.2f} s{memory}", gradient


def compare(policy: Policy, name: str, sequences: list[TokenSequence]) -> Iterator[Row]:
    tree_seconds, shown, tree_gradient = timed(policy, sequences)
    yield Row(f"{name}: tree", shown)
    on_tree = policy.network.config._attn_implementation
    policy.network.set_attn_implementation("sdpa")
    seconds, shown, gradient = timed(dataclasses.replace(policy, on_tree=False), sequences)
    policy.network.set_attn_implementation(on_tree)
    yield Row(f"{name}: padded", shown)
    yield Row(f"{name}: speed", f"{seconds / tree_seconds:.1f}x")
    gap = float((tree_gradient - gradient).norm() / gradient.norm())
    yield Row(f"{name}: gradients differ by", f"{gap:.2%}", f"{TOLERANCE:.0%}", gap <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if not (tiny or torch.cuda.is_available()):
        sys.exit("There is no CUDA device. --tiny tries the same code on a CPU.")
    policy, met = random_policy("tiny" if tiny else "1.7b"), True
    network = policy.network
    device = torch.cuda.get_device_name() if network.device.type == "cuda" else network.device.type
    print(f"Training pass: {device}, {network.dtype}, torch {torch.__version__}\n{HEADER}")
    for name, shape in SHAPES.items():
        sequences = list(batch(shape, network.config.vocab_size, 25 if tiny else 1))
        for row in compare(policy, name, sequences):
            print(row, flush=True)
            met &= row.met
    if network.device.type == "cuda":
        config = network.config
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        used = flex.works(network.device, network.dtype, *heads)
        print(Row("FlexAttention", "used" if used else "not used", "used", used))
        met &= used
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
