"""Pentagym's side: `python -m bench.banking77.with_pentagym DATA OUT SEED`."""

import json
import sys
from pathlib import Path

import pentagym as pg
from bench.banking77 import job
from bench.training.workload import LORA_RANK, MODEL


def main(data: str, out: Path, seed: int) -> None:
    env = pg.load_environment(job.EXAMPLE, train=f"{data}/train.csv", test=f"{data}/test.csv")
    env.eval_tasks = None  # the evaluator measures them
    for steps in range(job.EVAL_EVERY, job.MOST_STEPS + 1, job.EVAL_EVERY):
        result = pg.train(
            env,
            MODEL,
            out=out / "run",
            steps=steps,
            tasks_per_step=job.TASKS_PER_STEP,
            samples=job.SAMPLES,
            lr=job.LR,
            lora_rank=LORA_RANK,
            seed=seed,
        )
        rows = map(json.loads, Path(result.out, "metrics.jsonl").read_text().splitlines())
        seconds = sum(row["seconds"] for row in rows)
        if job.Evaluator(sys.executable, data, out).reached(result.model, steps, seconds):
            return


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
