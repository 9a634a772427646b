"""What a resumed run spent that its rollouts do not show: replaced attempts, and time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from pentagym.core import jsonio
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import ROLLOUTS_FILE, read_run
from pentagym.runs.records import read_rollout

_TIMING = "timing"


def replaced_attempts(folder: Path, step: int | None) -> Iterator[Rollout]:
    """An evaluation's failed attempts that a resume ran again."""
    failed: dict[tuple[str, int], bytes] = {}
    for line in _lines(folder):
        with suppress(ValueError):  # a torn last line
            record = jsonio.loads(line)
            if record.get("step") != step or record.get("phase", "eval") != "eval":
                continue
            key = record["task_id"], record["sample"]
            if earlier := failed.pop(key, None):
                yield read_rollout(jsonio.loads_exact(earlier))
            if Status(record["status"]).failed:
                failed[key] = line


def earlier_run(out: str | Path | None) -> dict[str, Any]:
    """Its `run.json`, before opening the folder writes a new one. Empty if there is none."""
    with suppress(InputError):
        return read_run(Path(out).expanduser()) if out else {}
    return {}


@contextmanager
def timed(folder: RunFolder, earlier: Mapping[str, Any]) -> Iterator[None]:
    """Adds this invocation's time to `run.json`, also if it is interrupted."""
    same = earlier.get("created") == folder.run["created"]
    timing = folder.run[_TIMING] = {"seconds": 0.0, "attempts": 0}
    timing |= earlier.get(_TIMING, {}) if same else {}
    folder.save()
    before, started = _attempts(folder.path), perf_counter()
    try:
        yield
    finally:
        seconds = perf_counter() - started
        if fresh := _attempts(folder.path) - before:
            timing["seconds"] += seconds
            timing["attempts"] += fresh
            folder.save()


def measured_seconds(folder: Path, run: Mapping[str, Any]) -> float | None:
    """Of all invocations. One that was killed is taken to have gone at the pace of the others."""
    timing = run.get(_TIMING) or {}
    if not timing.get("attempts"):
        return None
    return float(timing["seconds"] * _attempts(folder) / timing["attempts"])


def _attempts(folder: Path) -> int:
    return sum(1 for _ in _lines(folder))


def _lines(folder: Path) -> Iterator[bytes]:
    with suppress(FileNotFoundError), (folder / ROLLOUTS_FILE).open("rb") as file:
        yield from (line for line in file if not line.isspace())
