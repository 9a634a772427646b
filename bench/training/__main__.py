"""Time whole GRPO steps beside TRL. Exits 1 unless every target is met."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from bench.common import ROOT, BenchError, launch, run, venv_of
from bench.table import Row, report
from bench.training import workload

# Speed-up to reach, and the largest share of TRL's memory.
TARGETS = {"agent": (10.0, 0.5), "reasoning": (2.0, 1.0), "tools": (1.0, 1.0)}
# The fastest of those tried; docs/benchmarks.md lists the others.
TRL_MICRO_BATCH = {"agent": 4, "reasoning": 4, "tools": 4}


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s a step, {self.gigabytes:.1f} GB"


def measure(python: Path | str, side: str, shape: str, steps: int, *more: str) -> Measured:
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [python, "-m", f"bench.training.{side}", shape, str(steps), *more]
    done = run(command, timeout=3600, env=quiet, cwd=ROOT)
    result = json.loads(done.stdout.splitlines()[-1])
    expected = steps * workload.SHAPES[shape].sampled
    if result["new_tokens"] != expected:
        raise BenchError(f"{side} sampled {result['new_tokens']} tokens, not {expected}")
    return Measured(fmean(result["seconds"][1:]), done.peak_mb / 1000)  # the first warms up


def compare(shape: str, steps: int, micro_batch: int) -> Iterator[Row]:
    """Ours is short, so it runs before and after TRL's: a shared machine's speed drifts."""
    first = measure(sys.executable, "with_pentagym", shape, steps)
    yield Row(f"{shape}: Pentagym", str(first))
    trl = measure(venv_of("trl") / "bin/python", "with_trl", shape, steps, str(micro_batch))
    yield Row(f"{shape}: TRL, micro-batches of {micro_batch}", str(trl))
    again = measure(sys.executable, "with_pentagym", shape, steps)
    yield Row(f"{shape}: Pentagym again", str(again))
    speed = trl.seconds / fmean([first.seconds, again.seconds])
    memory = max(first.gigabytes, again.gigabytes) / trl.gigabytes
    least, most = TARGETS[shape]
    yield Row(f"{shape}: speed against TRL", f"{speed:.1f}x", f"{least:g}x or more", speed >= least)
    yield Row(
        f"{shape}: memory against TRL", f"{memory:.2f}x", f"{most:g}x or less", memory <= most
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, help="only this one")
    parser.add_argument("--steps", type=int, default=3, help="of which the first is not timed")
    parser.add_argument("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16])
    args = parser.parse_args()
    rows = (
        row
        for shape in ([args.shape] if args.shape else TARGETS)
        for row in compare(shape, args.steps, args.trl_micro_batch or TRL_MICRO_BATCH[shape])
    )
    return report(f"GRPO steps: {workload.MODEL}, {os.cpu_count()} cores", rows)


if __name__ == "__main__":
    launch(main)
