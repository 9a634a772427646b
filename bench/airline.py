"""Distil from real GPT-4o airline logs, and report agreement with held-out turns. No target."""

import argparse
import sys
from pathlib import Path

import pentagym as pg
from bench.common import ROOT, BenchError, airline_logs
from bench.training.workload import MODEL

# Set by what fits in an hour on 2 cores, before any result was seen.
SUBSET = {"max_turns": 10, "max_tokens": 96}
TRAINING = {"sft_steps": 8, "batch_size": 4, "steps": 3, "tasks_per_step": 4, "samples": 4}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.airline", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/bench-airline", help="resumed")
    result = pg.distill(airline_logs(), MODEL, out=parser.parse_args().out, **SUBSET, **TRAINING)
    print(f"{'':<20}{'turns':>8}{'tool name':>12}{'arguments':>12}")
    for arm in result.comparison.results:
        name, arguments = arm.parts["tool_name"], arm.parts["arguments"]
        print(f"{arm.name:<20}{arm.scored:>8}{name:>12.1%}{arguments:>12.1%}")
    print(*result.comparison.notes, result.comparison.verdict.text, result.report, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, pg.InputError, pg.RunError) as error:
        sys.exit(str(error))
