"""How long a sandbox takes to start. Exits with status 1 if the median is over the budget.

python bench/sandbox_start.py [--repeats N]
"""

import argparse
import asyncio
import json
import statistics
import time

from pentagym.sandbox import Sandbox

BUDGET_MS = 50


async def measure() -> dict[str, float]:
    marks = [time.perf_counter()]
    async with Sandbox() as sandbox:
        marks.append(time.perf_counter())
        result = await sandbox.run("echo ready")
        marks.append(time.perf_counter())
    marks.append(time.perf_counter())
    assert result.stdout == "ready\n", result
    phases = ("start_ms", "command_ms", "close_ms")
    return {phase: 1000 * (marks[i + 1] - marks[i]) for i, phase in enumerate(phases)}


async def main(repeats: int) -> int:
    await measure()  # the first start in a process also finds out which back end works
    runs = [await measure() for _ in range(repeats)]
    medians = {phase: round(statistics.median(run[phase] for run in runs), 1) for phase in runs[0]}
    print(json.dumps({"repeats": repeats, **medians, "budget_ms": BUDGET_MS}))
    return int(medians["start_ms"] > BUDGET_MS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=40)
    raise SystemExit(asyncio.run(main(parser.parse_args().repeats)))
