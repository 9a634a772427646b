"""How many more steps an hour does `--overlap` give when tools wait, and does it still learn?

The agent works a ticket of `order-number` with three tools that each wait 2 s: one before the model
answers, and two after. The harness calls them, as so small a model would not. The gain can only
come from that waiting, so its share of a step is printed too.
It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from copy import copy
from pathlib import Path

import pentagym as pg
from bench.table import Row, report
from pentagym.trainer import TrainResult

TARGET = 1.5
TOOL_CALLS = 3


def with_slow_tools(seconds: float) -> pg.Environment:
    env = copy(pg.load_environment("order-number"))
    answer = env.harness

    async def work_ticket(episode: pg.Episode) -> None:
        await asyncio.sleep(seconds)  # fetch the ticket
        await answer(episode)
        await asyncio.sleep(seconds)  # look up the order
        await asyncio.sleep(seconds)  # file the result

    env.harness = work_ticket
    return env


def measure(args: argparse.Namespace, overlap: bool) -> tuple[TrainResult, list[dict]]:
    with tempfile.TemporaryDirectory() as out:
        result = pg.train(
            with_slow_tools(args.wait),
            args.model,
            out=out,
            steps=args.steps,
            tasks_per_step=args.tasks_per_step,
            samples=args.samples,
            eval_limit=args.eval_limit,
            overlap=overlap,
        )
        return result, [json.loads(line) for line in Path(out, "metrics.jsonl").open()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tasks-per-step", type=int, default=8)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--eval-limit", type=int, default=100)
    parser.add_argument("--wait", type=float, default=2.0, help="seconds in each tool call")
    args = parser.parse_args()

    rows, seconds = [], {}
    for name, overlap in (("no overlap", False), ("overlap", True)):
        result, steps = measure(args, overlap)
        seconds[overlap] = sum(step["seconds"] for step in steps) / len(steps)
        before, after = result.reward_before, result.reward_after
        rows += [
            Row(f"{name}: steps an hour", f"{3600 / seconds[overlap]:,.0f}"),
            Row(
                f"{name}: held-out reward", f"{before:.2f} to {after:.2f}", "rises", after > before
            ),
        ]
    gain, lost = seconds[False] / seconds[True], sum(step["stale_groups"] for step in steps)
    rows += [
        Row("no overlap: share spent on tools", f"{TOOL_CALLS * args.wait / seconds[False]:.0%}"),
        Row("overlap: groups too stale to use", f"{lost} of {args.steps * args.tasks_per_step}"),
        Row("overlap against no overlap", f"{gain:.2f}x", f"{TARGET}x or more", gain >= TARGET),
    ]
    return report(f"Overlap: {args.model}, {args.steps} steps", rows)


if __name__ == "__main__":
    sys.exit(main())
