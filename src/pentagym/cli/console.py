"""What commands print: results, one-line errors with exit statuses, tables, and the next command.

Only the result goes to standard output.
"""

import json
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import typer

from pentagym.core import secrets
from pentagym.core.errors import InputError, PentagymError, full_disk
from pentagym.core.secrets import MASK

Announce = Callable[[dict[str, Any], str], None]
"""Takes a server's facts for --json, and the text for people."""

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
"""For a next command that needs a model when the user has named none. It runs on any CPU."""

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
    except Exception as error:
        if (cause := full_disk(error)) is None:
            raise
        where = "Make room where the output, the temporary folder and the caches are"
        _fail(f"Cannot write a file: {cause}. {where}, and run the same command.", 1, as_json)


def show(result: Any, text: str, as_json: bool, *, then: str) -> None:
    """Print a result, which is a dataclass, as JSON, or as the text and the next command."""
    try:
        _print(json.dumps(asdict(result)) if as_json else f"{text}\n\nNext: {then}", sys.stdout)
    except OSError as error:
        # Or Python would try to write it again on exit, and show that error too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        _fail(f"The work is done, but its result cannot be printed: {error.strerror}.", 1, False)


def tell(text: str) -> None:
    """Print to standard error."""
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


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    indented = {label: textwrap.indent(text, " " * width) for label, text in rows.items()}
    return "\n".join(f"{label:{width}}{text[width:]}" for label, text in indented.items())


def grid(rows: list[list[str]], numbers: range = range(0)) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (c.rjust(widths[i]) if i in numbers else c.ljust(widths[i]) for i, c in enumerate(row))
        for row in rows
    )
    return [f"  {'  '.join(cells)}".rstrip() for cells in aligned]


def command(*words: str | Path) -> str:
    """A command for the user to run next, quoted so that a shell takes it as printed."""
    return shlex.join(["pentagym", *map(_word, words)])


def environment(
    address: str, arg: list[str] | None, harness: str | None = None, unsafe_host: bool = False
) -> list[str]:
    """The arguments that load the same environment again."""
    words = [_unless_secret(address, MASK)]
    for item in arg or ():
        words += ["--arg", _unless_secret(item, f"{item.partition('=')[0]}={MASK}")]
    words += ["--harness", harness] if harness else []
    return words + ["--unsafe-host"] * unsafe_host


def tasks(file: Path | None, column: list[str] | None) -> list[str]:
    if file is None:
        return []
    return ["--tasks", str(file), *(word for item in column or () for word in ("--column", item))]


def _word(word: str | Path) -> str:
    """A path that begins with a hyphen would be read as a flag."""
    return f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)


def _unless_secret(word: str, masked: str) -> str:
    """What a command prints often ends up in a log."""
    from pentagym.bridges.packaged import refuse_secrets

    try:
        refuse_secrets(word, {})
    except InputError:
        return masked
    return word
