"""GRPO on SmolVLM-256M with the `stroop` environment, and the same test with shuffled pictures."""

import argparse
import json
import resource
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import mean

import pentagym as pg
from bench.common import launch, run
from bench.table import Row, report
from pentagym.envs import stroop

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAGS = "--image-size 256 --steps 16 --tasks-per-step 8 --lr 3e-4"
GAIN, MINUTES, ABOVE_CHANCE = 0.3, 15, 0.15


def shuffled_reward(model: Path, out: Path) -> float:
    """Each held-out task keeps its answer, and gets a picture drawn from among the others'."""
    tasks = list(stroop.eval_tasks)
    prompts = Random(0).sample([task.prompt for task in tasks], len(tasks))
    mixed = [replace(task, prompt=prompt) for task, prompt in zip(tasks, prompts, strict=True)]
    return pg.evaluate(stroop.env, model, tasks=mixed, temperature=0, out=out).mean_reward


def measure(folder: Path, seed: int) -> list[Row]:
    out = folder / "train"
    train = [sys.executable, "-m", "pentagym", "train", "stroop", "--model", MODEL, *FLAGS.split()]
    done = run([*train, "--seed", str(seed), "--out", out, "--json"], timeout=7200)
    usage, result = resource.getrusage(resource.RUSAGE_CHILDREN), json.loads(done.stdout)
    before, after = result["reward_before"], result["reward_after"]
    first = [each for each in pg.read_rollouts(out) if (each.phase, each.step) == ("eval", 0)]
    # The share of the gain that learning the answer's format could explain is in the others.
    named = [each.reward for each in first if len(stroop.colours_in(each.reply)) == 1]
    gain, chance = after - max(before, mean(named or [0])), 1 / len(stroop.INKS)
    shuffled, minutes = shuffled_reward(out / "model", folder / "shuffled"), done.seconds / 60
    return [
        Row(f"before, on {len(first)} held-out pictures", f"{before:.0%}"),
        Row(f"before, the {len(named)} that name one colour", f"{mean(named or [0]):.0%}"),
        Row("after", f"{after:.0%}"),
        Row(
            "gain over the higher of those", f"{gain * 100:.0f} points", "30 or more", gain >= GAIN
        ),
        Row(
            "after, with shuffled pictures",
            f"{shuffled:.0%}",
            f"{chance:.0%} ± {ABOVE_CHANCE:.0%}",
            abs(shuffled - chance) <= ABOVE_CHANCE,
        ),
        Row("train: wall time", f"{minutes:.1f} min", f"{MINUTES} or less", minutes <= MINUTES),
        Row("train: CPU time", f"{(usage.ru_utime + usage.ru_stime) / 60:.1f} min"),
        Row("train: peak memory", f"{done.peak_mb:,.0f} MB"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.vision", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder to keep the runs in")
    args = parser.parse_args()
    if args.out and args.out.exists():
        parser.error("--out exists, and a resumed run cannot be timed")
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure(args.out or Path(scratch), args.seed)
    return report(f"pentagym train stroop --model {MODEL} {FLAGS}", rows)


if __name__ == "__main__":
    launch(main)
