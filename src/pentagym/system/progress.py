"""Live progress on standard error: a bar on a terminal, an occasional line anywhere else."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, Self, TypeVar

T = TypeVar("T")

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0


class Progress:
    """Shows the progress of work of a known size."""

    def __init__(
        self, label: str, total: int, note: Callable[[], str] = str, done: int = 0
    ) -> None:
        self._label, self._total, self._note = label, total, note
        self._done = self._done_before = done
        self._started = self._shown = time.monotonic()
        self._stack = ExitStack()
        self._draw: Callable[..., None] | None = None

    def __enter__(self) -> Self:
        if _at_terminal():
            row = _row(self._label, self._total, self._done, self._count())
            self._draw = self._stack.enter_context(row)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def advance(self, line: str | None = None, *, earlier: bool = False) -> None:
        """Count one item as done. A `line` about it is always shown, and stays on the screen.

        An item that an `earlier` invocation did is left out of the estimate of the time left.
        """
        self._done += 1
        self._done_before += earlier
        now = time.monotonic()
        if line is None and now - self._shown < (_BAR_SECONDS if self._draw else _LINE_SECONDS):
            return
        self._shown = now
        if self._draw is None:
            say(f"{line or f'{self._label} {self._count(self._note())}'}{self._time_left()}")
            return
        self._draw(completed=self._done, note=f"{self._count(self._note())}{self._time_left()}")
        if line is not None:
            say(line)

    def _count(self, note: str = "") -> str:
        return f"{self._done}/{self._total}" + (f", {note}" if note else "")

    def _time_left(self) -> str:
        if self._done == self._done_before:
            return ""
        each = (time.monotonic() - self._started) / (self._done - self._done_before)
        return f"  ({_clock(each * max(0, self._total - self._done))} left)"


def counting(items: Iterable[T], label: str, total: int, unit: str) -> Iterator[T]:
    """Yield the items with progress. Each counts as done when the next is requested."""
    with Progress(label, total, lambda: unit) as progress:
        for item in items:
            yield item
            progress.advance()


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """Show the time taken by work of unknown size. Quick work leaves no line."""
    started, ended = time.monotonic(), threading.Event()
    with ExitStack() as stack:
        draw = stack.enter_context(_row(label, None, 0, "")) if _at_terminal() else None

        def tick() -> None:
            while not ended.wait(1 if draw else _LINE_SECONDS):
                taken = f"({_clock(time.monotonic() - started)} so far)"
                if draw:
                    draw(note=taken)
                else:
                    say(f"{label}  {taken}")

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            ended.set()
            ticker.join()


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _at_terminal() -> bool:
    """While a bar is up, sys.stderr is rich's proxy, whose isatty is false in older releases."""
    return bool(_display.cache_info().currsize) or sys.stderr.isatty()


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


@contextmanager
def _row(label: str, total: int | None, done: int, note: str) -> Iterator[Callable[..., None]]:
    """Nested work, such as an evaluation within training, is another row of the same display."""
    display = _display()
    row = display.add_task(label, total=total, completed=done, note=note)
    display.start()
    try:
        yield lambda **changes: display.update(row, **changes)
    finally:
        if len(display.tasks) == 1:
            display.stop()
            _display.cache_clear()
        display.remove_task(row)


@cache
def _display() -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    )
