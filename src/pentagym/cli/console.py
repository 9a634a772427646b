"""What all commands share: a clean standard output, one-line errors and exit statuses."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import typer

from pentagym.core import secrets
from pentagym.core.errors import InputError, PentagymError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@contextmanager
def working(as_json: bool) -> Iterator[None]:
    """Wrap a command's work, but not the printing of its result."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with _stdout_to_stderr():
            yield
    except PentagymError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1, as_json)
    except KeyboardInterrupt:
        _fail("Interrupted. A run carries on from the same command, with its --out.", 130, as_json)


def show(result: Any, text: str, as_json: bool) -> None:
    """Print a result, which is a dataclass, as JSON or as the given text."""
    from dataclasses import asdict

    line = _safe(json.dumps(asdict(result)) if as_json else text)
    encoding = sys.stdout.encoding or "utf-8"  # which may be ASCII
    try:
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Or Python would try to write it again on exit, and show that error too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        _fail(f"The work is done, but its result cannot be printed: {error.strerror}.", 1, False)


def grid(rows: list[list[str]], numbers: range = range(0)) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (c.rjust(widths[i]) if i in numbers else c.ljust(widths[i]) for i, c in enumerate(row))
        for row in rows
    )
    return [f"  {'  '.join(cells)}".rstrip() for cells in aligned]


def _fail(message: str, status: int, as_json: bool) -> None:
    print(_safe(f"Error: {message}"), file=sys.stderr)
    if as_json:
        print(_safe(json.dumps({"error": message})))
    raise typer.Exit(status)


def _safe(text: str) -> str:
    """Errors can quote a model or a server, whose text must not steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], secrets.redact_text(text))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Users' code prints, and so do the programs that it starts."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
