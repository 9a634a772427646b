import sys
import threading
from types import SimpleNamespace

import pytest

from pentagym.system import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_time_left_ignores_what_an_earlier_sitting_did(clock, capsys):
    with progress.Progress("Evaluating", 100, lambda: "0 failed") as bar:
        for _ in range(90):
            bar.advance(earlier=True)
        clock.now = 20
        bar.advance()
    assert capsys.readouterr().err == "Evaluating 91/100, 0 failed  (0:03:00 left)\n"


def test_only_a_long_wait_leaves_a_line(clock, monkeypatch):
    lines, said = [], threading.Event()
    monkeypatch.setattr(progress, "say", lambda line: (lines.append(line), said.set()))
    with progress.waiting("Quick"):
        pass
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.001)
    with progress.waiting("Loading"):
        assert said.wait(60)
    assert set(lines) == {"Loading  (0:00:00 so far)"}


def test_work_within_work_shares_one_display_and_gives_the_terminal_back(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    before = sys.stderr
    with progress.Progress("Training", 2) as outer, progress.Progress("Evaluating", 5):
        outer.advance("step 1")
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("Training", "1/2", "Evaluating", "step 1"))
    assert shown.count("\x1b[?25l") == shown.count("\x1b[?25h") == 1 and sys.stderr is before
