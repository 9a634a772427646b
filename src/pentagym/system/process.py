"""Run a program whose output matters only as its answer, or as the reason that it failed."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from pentagym.core import secrets

_SHOWN_CHARACTERS = 800


def output_of(
    command: Sequence[str | Path],
    name: str,
    seconds: float,
    error: type[Exception],
    *,
    stdin: IO[Any] | None = None,
    folder: str | Path | None = None,
    umask: int = -1,
) -> str:
    """What it printed. If it fails, raises `error` with one line: its `name` and last words."""
    try:
        done = subprocess.run(
            command,
            stdin=stdin or subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            cwd=folder,
            timeout=seconds,
            umask=umask,
        )
    except subprocess.TimeoutExpired:
        raise error(f"`{name}` took over {seconds:g} s.") from None
    if done.returncode:
        said = " ".join(secrets.redact_text(f"{done.stdout} {done.stderr}").split())
        raise error(f"`{name}` failed: {said[-_SHOWN_CHARACTERS:].removesuffix('.')}.")
    return done.stdout
