"""The host's work in one decode step of 256 rollouts of 3,000 tokens. Exits 1 if it is too much.

The layers are left out: on a GPU they are one graph launch, which includes their masks. What is
timed is the rest of the engine's step, with a head and a draw over a tiny vocabulary.
"""

import time
from collections.abc import Iterator
from random import Random
from statistics import median

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from bench.common import launch
from bench.table import Row, report
from pentagym.models.local.engines import Job, TreeEngine
from pentagym.models.local.policy import Policy
from pentagym.models.local.tree.layer_state import NewNodes
from pentagym.models.local.tree.support import enable_tree

TASKS, SAMPLES, STEPS, VOCABULARY, WIDTH = 32, 8, 30, 64, 8
SYSTEM, TASK, OWN = 1000, 500, 1500
TARGET_MS = 5.0


def milliseconds(*, graphs: bool, masks: bool = False) -> float:
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1}
    network = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))
    enable_tree(network.eval())
    engine, random = TreeEngine(Policy(network, network, None, True), graphs=graphs), Random(0)

    def ids(count: int) -> list[int]:
        return random.choices(range(VOCABULARY), k=count)

    def no_layers(ids: torch.Tensor, _: torch.Tensor, nodes: NewNodes) -> torch.Tensor:
        for block in nodes.step.blocks(None) if masks and nodes.step else ():
            _ = block.mask, block.nodes
        return torch.zeros(ids.shape[1], WIDTH)

    system = ids(SYSTEM)
    tasks = [system + ids(TASK) for _ in range(TASKS)]
    prompts = [task + ids(OWN) for task in tasks for _ in range(SAMPLES)]
    engine.step([Job([0], 1, 1.0, frozenset(), random)])
    engine.skip_prefill(prompts)
    engine._decoder.stack = no_layers
    jobs, seconds = [Job(prompt, STEPS, 1.0, frozenset(), random) for prompt in prompts], []
    for _ in range(STEPS):
        started = time.perf_counter()
        engine.step(jobs)
        seconds.append(time.perf_counter() - started)
    return 1000 * median(seconds)


def rows() -> Iterator[Row]:
    for name, graphs in (("fixed shapes, as on CUDA", True), ("fitted shapes, as on a CPU", False)):
        took = milliseconds(graphs=graphs)
        yield Row(name, f"{took:.1f} ms", f"under {TARGET_MS:g} ms", took < TARGET_MS)
        yield Row(
            "  with masks and indices made here",
            f"{milliseconds(graphs=graphs, masks=True):.1f} ms",
        )


if __name__ == "__main__":
    launch(lambda: report(f"Host work in a decode step: {TASKS * SAMPLES} rollouts", rows()))
