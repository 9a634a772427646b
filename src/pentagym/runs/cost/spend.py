"""What a resumed run spent that its rollouts do not show: superseded attempts, and time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import TypeVar

from pentagym.core import jsonio
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import (
    ROLLOUTS_FILE,
    AttemptKey,
    Damaged,
    Line,
    Scanner,
    attempt_key,
)
from pentagym.runs.records import RunRecord, Timing, parse_rollout

T = TypeVar("T")


def replaced_attempts(folder: Path, step: int | None) -> Iterator[Rollout]:
    """An evaluation's failed attempts that a resume ran again."""
    failed: dict[AttemptKey, bytes] = {}

    def superseded_by(line: Line) -> Rollout | None:
        record = jsonio.loads(line.data)
        if record.get("step") != step or record.get("phase", "eval") != "eval":
            return None
        earlier = failed.pop(key := attempt_key(record), None)
        if Status(record["status"]).failed:
            failed[key] = line.data
        return parse_rollout(earlier) if earlier else None

    return (found for found in _scan(folder, superseded_by) if isinstance(found, Rollout))


@contextmanager
def timed(folder: RunFolder) -> Iterator[None]:
    """Add this invocation's time to `run.json`, even if it is interrupted."""
    timing = folder.record.timing = folder.record.timing or Timing()
    folder.save()
    before, started = _count_attempts(folder.path), perf_counter()
    try:
        yield
    finally:
        seconds = perf_counter() - started
        if fresh := _count_attempts(folder.path) - before:
            timing.seconds += seconds
            timing.attempts += fresh
            folder.save()


def measured_seconds(folder: Path, run: RunRecord) -> float | None:
    """The time of all invocations. A killed one is assumed to have run at the others' pace."""
    if run.timing is None or not run.timing.attempts:
        return None
    return run.timing.seconds * _count_attempts(folder) / run.timing.attempts


def _count_attempts(folder: Path) -> int:
    return sum(1 for _ in _scan(folder, lambda line: None))


def _scan(folder: Path, parse: Callable[[Line], T]) -> Iterator[T | Damaged]:
    with suppress(FileNotFoundError), (folder / ROLLOUTS_FILE).open("rb") as file:
        yield from Scanner(file).scan(parse)
