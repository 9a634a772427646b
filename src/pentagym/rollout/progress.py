"""Live progress on standard error: a bar on a terminal, an occasional line anywhere else."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0


class Progress:
    def __init__(
        self, label: str, total: int, note: Callable[[], str] = str, done: int = 0
    ) -> None:
        self._label, self._total, self._note = label, total, note
        self._done = self._done_at_start = done
        self._started = self._shown = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.fields[note]}", markup=False),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
                refresh_per_second=4,
                speed_estimate_period=600,
            )
            self._row = self._bar.add_task(
                self._label, total=self._total, completed=self._done, note=""
            )
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def advance(self, line: str | None = None) -> None:
        """One more is done. A `line` about it is always shown, and stays on the screen."""
        self._done += 1
        now = time.monotonic()
        if line is None and now - self._shown < (_BAR_SECONDS if self._bar else _LINE_SECONDS):
            return
        self._shown = now
        if self._bar is None:
            line = line or f"{self._label} {self._done}/{self._total}, {self._note()}"
            say(f"{line}  ({self._time_left()} left)")
            return
        self._bar.update(self._row, completed=self._done, note=self._note())
        if line is not None:
            say(line)

    def _time_left(self) -> timedelta:
        each = (time.monotonic() - self._started) / max(1, self._done - self._done_at_start)
        return timedelta(seconds=round(each * (self._total - self._done)))


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
