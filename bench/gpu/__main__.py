"""Check the GPU path, then time whole GRPO steps beside plain transformers. It needs no network.

Each part has a process of its own, since a CUDA error spoils a process for good. This file needs
only the standard library: the wheels of `make gpu-wheels` are installed for the parts alone.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bench.table import HEADER, Row

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".cache/wheels" / "{}.{}".format(*sys.version_info)

# On a GPU these run at once, as most of their time goes to compiling.
CHECKS = "machine", "flex", "lora", "full", "4bit", "hybrid", "experts", "learning", "weights"
# These run alone. Each may take its share of the time that is left.
TIMINGS = {"pentagym-0.6b": 3, "plain-0.6b": 2, "pentagym-4b": 4, "plain-4b": 3}
CHECKS_SHARE = 0.4
LOG_LINES = 40  # of a failed part, in the results


class Part:
    def __init__(self, name: str, scratch: Path, env: dict[str, str], tiny: bool) -> None:
        self.name, self.started = name, time.monotonic()
        self.found, self.log = scratch / f"{name}.jsonl", scratch / f"{name}.log"
        self.found.touch()
        command = [sys.executable, "-m", "bench.gpu.parts", name, str(scratch), *["--tiny"] * tiny]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
            )

    def lines(self, deadline: float) -> Iterator[Row | str]:
        """Wait for it. What it measured before a failure counts, and its log says why it failed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        if late := self._process.poll() is None:
            self._process.send_signal(signal.SIGUSR1)  # it logs where it is
            time.sleep(0.5)
        self.stop()
        rows = [Row(**json.loads(line)) for line in self.found.read_text().splitlines()]
        if status := self._process.returncode:
            seconds = time.monotonic() - self.started
            how = f"stopped after {seconds:.0f} s" if late else f"ended with status {status}"
            rows.append(Row(f"{self.name}: the part", how, "finishes", met=False))
        yield from rows
        if not all(row.met for row in rows):
            log = self.log.read_text(errors="replace").splitlines()
            yield from (f"    | {line:.300}" for line in log[-LOG_LINES:])

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with the compiler's workers
        self._process.wait()


def environment(scratch: Path) -> dict[str, str]:
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    if wheels := sorted(WHEELS.glob("*.whl")):
        offline = "--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"
        install = sys.executable, "-m", "pip", "install", *offline, "--target", scratch / "site"
        subprocess.run([*install, *wheels], check=False)  # a part then names what is missing
        paths.append(str(scratch / "site"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def run(
    names: list[str], scratch: Path, tiny: bool, end: float, parts: list[Part]
) -> Iterator[Row | str]:
    env, checks = environment(scratch), [name for name in CHECKS if name in names]
    timings = [name for name in TIMINGS if name in names]
    deadline = end - (end - time.monotonic()) * (1 - CHECKS_SHARE) * bool(timings)
    crowded = env | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    for together in [[name] for name in checks] if tiny else [checks]:
        first = len(parts)
        parts += (Part(name, scratch, crowded, tiny) for name in together)
        for part in parts[first:]:
            yield from part.lines(deadline)
    for at, name in enumerate(timings):
        share, now = TIMINGS[name] / sum(map(TIMINGS.get, timings[at:])), time.monotonic()
        parts.append(Part(name, scratch, env, tiny))
        yield from parts[-1].lines(now + share * (end - now))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse with tiny models, on a CPU")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.txt"), help="the results")
    parser.add_argument("--minutes", type=float, default=9, help="the limit for the whole command")
    parser.add_argument("--parts", nargs="+", choices=(every := [*CHECKS, *TIMINGS]), default=every)
    options, started, parts, missed = parser.parse_args(), time.monotonic(), [], 0
    options.out.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    with tempfile.TemporaryDirectory() as scratch, options.out.open("w") as results:

        def write(line: object) -> None:
            for stream in sys.stdout, results:
                print(line, file=stream, flush=True)

        write(HEADER)
        try:
            end = started + 60 * options.minutes
            for line in run(options.parts, Path(scratch), options.tiny, end, parts):
                write(line)
                missed += isinstance(line, Row) and not line.met
            write(f"{missed} missed, in {time.monotonic() - started:.0f} s.")
        finally:
            with options.out.with_name(f"{options.out.name}.log").open("w") as logs:
                for part in parts:
                    part.stop()
                    logs.write(f"== {part.name}\n{part.log.read_text(errors='replace')}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
