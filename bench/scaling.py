"""A GRPO step at ten times the batch, the context and the turns, beside what the job needs."""

import os
import sys
from collections.abc import Iterator

from bench.common import launch
from bench.table import Row, report
from bench.training import workload
from bench.training.__main__ import measure

# SmolLM2-135M's multiply-adds, forwards: for a token in the layers and in the head, and for a
# token and one that it attends to.
LAYERS, HEAD, PAIR = 106.2e6, 28.3e6, 30 * 2 * 576
QUESTION = 22  # the tokens of a task after the system prompt
RESULT = 33  # the tokens between two turns
LARGER = {
    "agent-batch": "10x the batch",
    "agent-context": "10x the context",
    "agent-turns": "10x the turns",
}


def needs(shape: workload.Shape) -> tuple[float, int]:
    """Arithmetic and distinct tokens, where each has one forward and one backward pass."""
    prompt, samples = shape.system_tokens + QUESTION, shape.tasks * workload.SAMPLES
    length = prompt + shape.turns * (shape.new_tokens + RESULT) - RESULT
    depths = [
        *range(shape.system_tokens),
        *[*range(shape.system_tokens, prompt)] * shape.tasks,
        *[*range(prompt, length)] * samples,
    ]
    # With LoRA, the backward pass costs the layers once more, and attention 2.5 times more.
    work = 2 * (LAYERS * len(depths) + HEAD * shape.sampled) + 3.5 * PAIR * sum(depths)
    return work, len(depths)


def compare() -> Iterator[Row]:
    small = measure(sys.executable, "with_pentagym", "agent", 3)
    yield Row("the agent shape", str(small))
    for shape, name in LARGER.items():
        large = measure(sys.executable, "with_pentagym", shape, 2)
        yield Row(name, str(large))
        needed = zip(needs(workload.SHAPES[shape]), needs(workload.SHAPES["agent"]), strict=True)
        grown = {
            "time": large.seconds / small.seconds,
            "memory": large.gigabytes / small.gigabytes,
        }
        for (what, growth), (more, less) in zip(grown.items(), needed, strict=True):
            limit = more / less
            yield Row(f"{name}: {what}", f"{growth:.1f}x", f"{limit:.1f}x or less", growth <= limit)


def main() -> int:
    return report(f"Growth: {workload.MODEL}, {os.cpu_count()} cores", compare())


if __name__ == "__main__":
    launch(main)
