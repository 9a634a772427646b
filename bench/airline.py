"""Distil from real GPT-4o airline logs, and report agreement with held-out turns. No target."""

import argparse
from pathlib import Path

import pentagym as pg
from bench.common import ROOT, airline_logs, launch
from bench.training.workload import MODEL
from pentagym.models.local.chat import LocalModel
from pentagym.trainer.demonstrations import Demonstrations

# What fits in an hour on 2 cores: one pass over the subset's 65 training conversations.
SUBSET = {"max_logged_turns": 10, "max_tokens": 96}
TRAINING = {"sft_steps": 33, "batch_size": 2, "steps": 4, "tasks_per_step": 4, "samples": 4}


def turns_that_fit(logs: Path) -> str:
    """Of all the logs, and not only the subset, whose conversations are the short ones."""
    model = LocalModel(MODEL)
    shown = Demonstrations(pg.read_rollouts(logs), model.renderer, model.policy.context)
    left_out = "".join(f"; {count} are left out, {why}" for why, count in shown.left_out.items())
    return f"In the whole logs, {shown.turns:,} turns could be trained on{left_out}."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.airline", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/bench-airline", help="resumed")
    result = pg.distill(airline_logs(), MODEL, out=parser.parse_args().out, **SUBSET, **TRAINING)
    print(f"{'':<20}{'turns':>8}{'tool name':>12}{'arguments':>12}")
    for arm in result.comparison.results:
        name, arguments = arm.parts["tool_name"], arm.parts["arguments"]
        print(f"{arm.name:<20}{arm.scored:>8}{name:>12.1%}{arguments:>12.1%}")
    print(turns_that_fit(Path(result.out, "logs")))
    print(*result.comparison.notes, result.comparison.verdict.text, result.report, sep="\n")


if __name__ == "__main__":
    launch(main)
