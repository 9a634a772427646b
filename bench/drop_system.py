"""SFT on Banking77 with its system prompt and with `--drop-system`: accuracy and CPU time."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

import pentagym as pg
from bench.common import ROOT, launch
from bench.handover.__main__ import banking77, chats, write_lines
from bench.table import Row, report
from bench.training.workload import MODEL

INTENTS, STEPS, BATCH_SIZE, LOGS, TESTS = 10, 16, 16, 400, 200
ARMS = {"kept": {}, "dropped": {"drop_system": True}}


def sample(side: str, count: int) -> list[list[dict[str, str]]]:
    """Chats of some intents, drawn at random, which the system prompt lists."""
    intents = Random(0).sample(sorted({row["category"] for row in banking77("train")}), INTENTS)
    rows = [row for row in banking77(side) if row["category"] in intents]
    return chats(Random(0).sample(rows, count), intents)


def right(rollout: pg.Rollout) -> float:
    return float(rollout.reply.strip() == rollout.task.answer)


def measure(arm: str, folder: Path, steps: int, seed: int) -> Iterator[Row]:
    logs = write_lines(folder / "logs.jsonl", ({"messages": m} for m in sample("train", LOGS)))
    imported = pg.import_traces([logs], out=folder / "logs").out
    sizes = {"steps": steps, "batch_size": BATCH_SIZE, "eval_limit": 8, "seed": seed}
    started = time.process_time()
    model = pg.sft(imported, MODEL, out=folder / "sft", **sizes, **ARMS[arm]).model
    yield Row(f"Prompt {arm}: SFT", f"{time.process_time() - started:.0f} CPU seconds")
    tasks = [pg.Task(chat[:2], chat[2]["content"]) for chat in sample("test", TESTS)]
    env, started = pg.Environment(tasks, reward=right), time.process_time()
    tested = pg.evaluate(env, model, out=folder / "test", temperature=0, max_tokens=16)
    yield Row("  test", f"{time.process_time() - started:.0f} CPU seconds")
    yield Row("  accuracy", f"{tested.mean_reward:.1%} of {tested.rollouts}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.drop_system", description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[*ARMS])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/bench-drop-system")
    args = parser.parse_args()
    out = args.out / f"{args.steps}-steps-seed-{args.seed}"
    rows = (row for arm in args.arms for row in measure(arm, out / arm, args.steps, args.seed))
    return report(f"Banking77, {INTENTS} intents", rows)


if __name__ == "__main__":
    launch(main)
