"""Time one supervised step on real airline conversations beside TRL. Exits 1 below the target."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import psutil

from bench.common import ROOT, BenchError, airline_logs, launch, run, venv_of
from bench.table import HEADER, Row

TARGET, MOST_GIGABYTES = 1.6, 8.0
TRL_TOKEN_BYTES = 2.7e6  # as measured without checkpointing, for the longest conversation


def measure(python: Path | str, side: str, *arguments: str | Path) -> dict[str, float]:
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    quiet["THP_MEM_ALLOC_ENABLE"] = "1"  # Pentagym asks for huge pages, so TRL gets them too
    done = run([python, "-m", f"bench.sft.{side}", *arguments], timeout=7200, env=quiet, cwd=ROOT)
    return json.loads(done.stdout.splitlines()[-1]) | {"gigabytes": done.peak_mb / 1000}


def shown(side: dict[str, float]) -> str:
    return f"{side['seconds']:.0f} s, {side['gigabytes']:.1f} GB, loss {side['loss']:.4f}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sft", description=__doc__)
    parser.add_argument("--conversations", type=int, default=4)
    count, logs = parser.parse_args().conversations, airline_logs()
    print(f"SFT: {count} conversations, {os.cpu_count()} cores\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        ours = measure(sys.executable, "with_pentagym", logs, str(count), rows)
        print(Row("tokens", f"{ours['tokens']:,}, {ours['tokens_computed']:,} distinct"))
        print(Row("the longest conversation", f"{ours['longest']:,} tokens"))
        print(Row("Pentagym", shown(ours)), flush=True)
        fits = ours["longest"] * TRL_TOKEN_BYTES < psutil.virtual_memory().available
        trl = measure(
            venv_of("trl") / "bin/python", "with_trl", rows, *["checkpointing"] * (not fits)
        )
    print(Row("TRL" if fits else "TRL, which needs checkpointing", shown(trl)))
    if abs(ours["loss"] - trl["loss"]) > 1e-3:
        raise BenchError("The two losses differ, so the trainers did not do the same job.")
    speed = trl["seconds"] / ours["seconds"]
    print(Row("speed against TRL", f"{speed:.2f}x", f"{TARGET}x or more", speed >= TARGET))
    small = ours["gigabytes"] <= MOST_GIGABYTES
    print(Row("memory", f"{ours['gigabytes']:.1f} GB", f"{MOST_GIGABYTES:g} GB or less", small))
    return int(speed < TARGET or not small)


if __name__ == "__main__":
    launch(main)
