"""Train on Banking77 until a fixed test accuracy, with Pentagym and with TRL."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pentagym as pg
from bench.banking77 import job
from bench.common import ROOT, launch, public_data, run, venv_of
from bench.table import Row, report

_POINT = "{accuracy:.1%} after {seconds:.0f} s"


def train(python: Path | str, side: str, data: Path, seed: int) -> list[dict]:
    """Each evaluation, up to the first that reached the target."""
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    tasks = pg.load_environment(job.EXAMPLE, train=data / "train.csv", test=data / "test.csv").tasks
    rows = [
        {"prompt": [{"role": m.role, "content": m.content} for m in t.messages], "answer": t.answer}
        for t in tasks
    ]
    with tempfile.TemporaryDirectory() as out:
        Path(out, "rows.json").write_text(json.dumps(rows))
        command = [python, "-m", f"bench.banking77.{side}", data, out, str(seed), sys.executable]
        lines = run(command, timeout=4 * 3600, env=quiet, cwd=ROOT).stdout.splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"step"')]


def learning_curve(name: str, points: list[dict]) -> Iterator[Row]:
    for point in points:
        yield Row(f"{name}: step {point['step']}", _POINT.format(**point))
    yield Row(f"{name}: a step", f"{point['seconds'] / point['step']:.1f} s")


def compare(data: Path, seed: int, alone: bool) -> Iterator[Row]:
    ours = train(sys.executable, "with_pentagym", data, seed)
    yield from learning_curve("Pentagym", ours)
    reached = ours[-1]["accuracy"] >= job.TARGET
    yield Row("Pentagym", _POINT.format(**ours[-1]), f"{job.TARGET:.0%} or more", reached)
    if alone or not reached:  # TRL takes most of an hour, and there would be no ratio
        return
    trl = train(venv_of("trl") / "bin/python", "with_trl", data, seed)
    yield from learning_curve("TRL", trl)
    bound = "" if trl[-1]["accuracy"] >= job.TARGET else "over "
    yield Row("speed against TRL", f"{bound}{trl[-1]['seconds'] / ours[-1]['seconds']:.1f}x")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.banking77", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true", help="without TRL, which takes long")
    args, data = parser.parse_args(), public_data("banking77/train.csv").parent.resolve()
    title = f"Banking77: seed {args.seed}, {os.cpu_count()} cores"
    return report(title, compare(data, args.seed, args.alone))


if __name__ == "__main__":
    launch(main)
