"""One part of `make gpu`: `python -m bench.gpu.parts NAME SCRATCH [--tiny]`."""

import faulthandler
import json
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from bench.gpu import checks, timing
from bench.gpu.models import Models
from bench.table import Row
from pentagym.models.local import policy


def steps_of(name: str, models: Models) -> dict[str, Callable[[], Iterable[Row]]]:
    side, _, size = name.partition("-")
    if size:
        return {shape: partial(timing.rows, models, side, size, shape) for shape in timing.SHAPES}
    if name in checks.KINDS:
        both = checks.gradients, checks.logprobs
        return {check.__name__: partial(check, models, name) for check in both}
    if name == "learning":
        return {kind: partial(checks.learning, models, kind) for kind in ("lora", "full", "4bit")}
    alone = {"machine": checks.machine, "flex": checks.flex_trial, "weights": timing.write_weights}
    return {"check": partial(alone[name], models)}


def main(name: str, scratch: Path, tiny: bool) -> None:
    faulthandler.register(signal.SIGUSR1)
    if not (tiny or torch.cuda.is_available()):
        sys.exit("There is no CUDA device. --tiny rehearses on a CPU.")
    if not torch.cuda.is_available():
        policy._fast_in_bf16 = lambda _: True  # so that a rehearsal has a GPU's number formats
    with (scratch / f"{name}.jsonl").open("a") as found:
        for step, measure in steps_of(name, Models(scratch, tiny)).items():
            try:
                for row in measure():
                    print(json.dumps(asdict(row)), file=found, flush=True)
            except Exception as error:
                traceback.print_exc()
                row = Row(f"{name}: {step}", type(error).__name__, "finishes", met=False)
                print(json.dumps(asdict(row)), file=found, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), "--tiny" in sys.argv)
