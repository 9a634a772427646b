"""The contestants that run in this environment: Pentagym, and the bare loop it is held to."""

import sys
from pathlib import Path

from bench.rollouts.trial import PROGRAMS, Job, Outcome, read_rows

PENTAGYM = Path(sys.executable).with_name("pentagym")


def pentagym(job: Job) -> Outcome:
    model = ["--model=scripted", f"--base-url={job.base_url}"]
    options = [f"--concurrency={job.concurrency}", "--out=out", "--json"]
    finished = job.run([PENTAGYM, "eval", PROGRAMS / "add3_pentagym.py", *model, *options])
    return finished, (row["reward"] for row in read_rows(job.folder, "rollouts.jsonl"))


def bare_loop(job: Job) -> Outcome:
    arguments = [job.base_url, str(job.concurrency), "results.jsonl"]
    finished = job.run([sys.executable, PROGRAMS / "add3_bare.py", *arguments])
    return finished, (row["reward"] for row in read_rows(job.folder, "results.jsonl"))
