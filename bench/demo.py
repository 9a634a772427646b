"""`make demo` over several seeds, beside SFT alone for the same training time."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

from bench.common import ROOT, launch, run
from bench.table import HEADER, Row

TARGET = 0.95


def demo(out: Path, seed: int, more: str = "") -> dict[str, Any]:
    flags = [f"DEMO_OUT={out}", f"DEMO_FLAGS=--json --seed {seed} {more}"]
    done = run(["make", "--silent", "demo", *flags], timeout=7200, cwd=ROOT)
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {arm["name"]: arm["mean"] for arm in result["comparison"]["results"]}


def step_seconds(stage: Path) -> list[float]:
    lines = (stage / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["seconds"] for line in lines]


def compare(folder: Path, seed: int) -> list[Row]:
    both, alone = folder / f"seed-{seed}", folder / f"seed-{seed}-sft-alone"
    result = demo(both, seed)
    sft, rl = step_seconds(both / "sft"), step_seconds(both / "rl")
    seconds = sum(sft) + sum(rl)
    steps = round(len(sft) * seconds / sum(sft))
    if not alone.exists():  # the base model need not be evaluated twice
        for part in ("test/base", "validation/base"):
            shutil.copytree(both / part, alone / part)
    longer = demo(alone, seed, f"--steps 0 --sft-steps {steps}")
    spent = sum(step_seconds(alone / "sft"))
    kept = result["reward_after"]
    return [
        Row(f"seed {seed}: base", f"{result['base']:.0%}"),
        Row(f"seed {seed}: SFT, {len(sft)} steps", f"{result['SFT']:.0%} in {sum(sft):.0f} s"),
        Row(f"seed {seed}: SFT alone, {steps} steps", f"{longer['SFT']:.0%} in {spent:.0f} s"),
        Row(f"seed {seed}: SFT plus GRPO", f"{result['RL']:.0%} in {seconds:.0f} s"),
        Row(f"seed {seed}: kept", f"{kept:.0%} ({result['best']})", "95% or more", kept >= TARGET),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.demo", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=ROOT / "runs/bench-demo", help="resumed")
    args, met = parser.parse_args(), True
    print(f"Support desk: held-out task success\n{HEADER}", flush=True)
    for seed in args.seeds:
        for row in compare(args.out.resolve(), seed):
            print(row, flush=True)
            met &= row.met
    return int(not met)


if __name__ == "__main__":
    launch(main)
