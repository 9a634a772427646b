"""add3 over the NeMo Gym protocol: `pentagym serve` beside NeMo Gym's own servers.

One driver posts rows to each side's /run, and one scripted model answers both. On Gym's side it
goes straight to the agent, which spares Gym the relay through its environment server.
"""

import argparse
import sys
from collections.abc import Iterator
from statistics import median

from bench.common import launch
from bench.rollouts.local import PENTAGYM
from bench.rollouts.nemo_gym import ROWS, add3_servers
from bench.rollouts.processes import free_port, service
from bench.rollouts.sections import ROLLOUTS
from bench.rollouts.trial import CONCURRENCY, PROGRAMS, Job, Outcome, attempt, read_rows
from bench.table import Row, report
from pentagym.system.peers import version_of

TIMES_NEMO_GYM = 5


def ours(job: Job) -> Outcome:
    port = free_port()
    serve = [PENTAGYM, "serve", PROGRAMS / "add3_pentagym.py", "--protocol=nemo-gym"]
    options = [f"--port={port}", "--out=gym", "--model=scripted", f"--base-url={job.base_url}"]
    with service([*serve, *options], job.env, job.folder / "serve.log") as server:
        server.wait_for(port, "/readyz")
        return _drive(job, port, "gym/train.jsonl")


def theirs(job: Job) -> Outcome:
    with add3_servers(job, port := free_port()):
        return _drive(job, port, ROWS)


def _drive(job: Job, port: int, rows: str) -> Outcome:
    arguments = [f"http://127.0.0.1:{port}", str(job.concurrency), rows, "results.jsonl"]
    finished = job.run([sys.executable, PROGRAMS / "add3_run_driver.py", *arguments])
    results = read_rows(job.folder, "results.jsonl")
    return finished, (None if result["mask_sample"] else result["reward"] for result in results)


def measure(rollouts: int) -> Iterator[Row]:
    """Ours runs before and after theirs, so that a slow spell is likely to fall on both."""
    *before, gym, after = (attempt(c, rollouts).verified().rate for c in (ours, ours, theirs, ours))
    rates = [*before, after]
    spread, times = f"{min(rates):,.0f}-{max(rates):,.0f}", median(rates) / gym
    yield Row(f"pentagym serve ({spread})", f"{median(rates):,.0f} rollouts/s")
    yield Row(f"NeMo Gym {version_of('nemo-gym')}", f"{gym:,.1f} rollouts/s")
    yield Row(
        "Pentagym / NeMo Gym", f"{times:.1f}x", f">= {TIMES_NEMO_GYM}x", times >= TIMES_NEMO_GYM
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.nemo_gym_serving", description=__doc__)
    parser.add_argument(
        "--rollouts", type=int, default=ROLLOUTS, metavar="N", help="for smoke runs"
    )
    rollouts = parser.parse_args().rollouts
    if rollouts < 1:
        parser.error("--rollouts must be at least 1")
    title = f"add3 over /run: {rollouts:,} rollouts, concurrency {CONCURRENCY}"
    return report(title, measure(rollouts))


if __name__ == "__main__":
    launch(main)
