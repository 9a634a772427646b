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


def shown(name: str, point: dict) -> tuple[str, str]:
    return (
        f"{name}: step {point['step']}",
        f"{point['accuracy']:.1%} after {point['seconds']:.0f} s",
    )


def compare(data: Path, seed: int) -> Iterator[Row]:
    seconds = []
    sides = {"Pentagym": sys.executable, "TRL": venv_of("trl") / "bin/python"}
    for name, python in sides.items():
        *earlier, last = train(python, f"with_{name.lower()}", data, seed)
        yield from (Row(*shown(name, each)) for each in earlier)
        reached = last["accuracy"] >= job.TARGET
        yield Row(*shown(name, last), f"{job.TARGET:.0%} or more", reached)
        seconds += [last["seconds"]] * reached
    if len(seconds) == len(sides):
        yield Row("speed against TRL", f"{seconds[1] / seconds[0]:.1f}x")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.banking77", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed, data = parser.parse_args().seed, public_data("banking77/train.csv").parent.resolve()
    return report(f"Banking77: seed {seed}, {os.cpu_count()} cores", compare(data, seed))


if __name__ == "__main__":
    launch(main)
