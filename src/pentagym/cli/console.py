"""What all commands share: a clean standard output, one-line errors and exit statuses."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

import typer

from pentagym.core import secrets
from pentagym.core.errors import InputError, PentagymError

Announce = Callable[[dict[str, Any], str], None]
"""Takes a server's facts for --json, and the text for people."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@contextmanager
def working(as_json: bool) -> Iterator[None]:
    """Wrap a command's work, but not the printing of its result."""
    try:
        with _stdout_to_stderr():
            yield
    except PentagymError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1, as_json)
    except KeyboardInterrupt:
        _fail("Interrupted. A run carries on from the same command, with its --out.", 130, as_json)


def show(result: Any, text: str, as_json: bool, *, then: str) -> None:
    """Print a result, which is a dataclass, as JSON, or as the text and the next command."""
    from dataclasses import asdict

    try:
        _print(json.dumps(asdict(result)) if as_json else f"{text}\n\nNext: {then}", sys.stdout)
    except OSError as error:
        # Or Python would try to write it again on exit, and show that error too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        _fail(f"The work is done, but its result cannot be printed: {error.strerror}.", 1, False)


def tell(text: str) -> None:
    """Print what is not a result."""
    _print(text, sys.stderr)


@contextmanager
def serving(as_json: bool) -> Iterator[Announce]:
    """`working` for a server, whose result is its address and is due once it listens."""
    with os.fdopen(os.dup(1), "w") as stdout, working(as_json):

        def announce(facts: dict[str, Any], text: str) -> None:
            # Not redacted, as it may hand over a key that was just made.
            _print(json.dumps(facts) if as_json else text, stdout, redact=False)

        yield announce


def _print(text: str, stream: TextIO, *, redact: bool = True) -> None:
    """Text can quote a model or a server, and must not steer the terminal."""
    text = secrets.redact_text(text) if redact else text
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"  # which may be ASCII
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _fail(message: str, status: int, as_json: bool) -> None:
    tell(f"Error: {message}")
    if as_json:
        _print(json.dumps({"error": message}), sys.stdout)
    raise typer.Exit(status)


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
