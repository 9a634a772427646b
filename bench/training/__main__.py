"""Time whole GRPO steps beside TRL. Exits 1 unless every target is met."""

import argparse
import os
import sys
from collections.abc import Iterator
from statistics import fmean

from bench.common import launch, venv_of
from bench.table import Row, report
from bench.training import workload
from bench.training.measure import measure

# Speed-up to reach, and the largest share of TRL's memory.
TARGETS = {"tools": (3.5, 1.0), "reasoning": (3.0, 1.0), "agent": (14.0, 0.5)}
# The fastest of those tried; docs/benchmarks.md lists the others.
TRL_MICRO_BATCH = {"agent": 4, "reasoning": 4, "tools": 4}
TRL_CONTINUOUS = {"agent"}


def compare(shape: str, steps: int, micro_batch: int) -> Iterator[Row]:
    """Ours is short, so it runs before and after TRL's: a shared machine's speed drifts."""
    first = measure(sys.executable, "with_pentagym", shape, steps)
    yield Row(f"{shape}: Pentagym", str(first))
    options = [str(micro_batch), *["continuous"] * (shape in TRL_CONTINUOUS)]
    trl = measure(venv_of("trl") / "bin/python", "with_trl", shape, steps, *options)
    yield Row(f"{shape}: TRL, micro-batch {', '.join(options)}", str(trl))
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
