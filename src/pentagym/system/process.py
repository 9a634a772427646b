"""Run a program to its end, with no shell, and keep its output for the error if it fails."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from pentagym.core import secrets

_SHOWN_CHARACTERS = 800
_SHOWN_LINES = 40  # pip puts some twenty lines of advice after the cause
# Inside a git hook these are set, and would point any git that we start at the user's repository.
_NEVER_INHERITED = dict.fromkeys(("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"))


def run(
    command: Sequence[str | Path],
    *,
    name: str | None = None,
    timeout: float | None = None,
    stdin: bytes | IO[bytes] | None = None,
    env: Mapping[str, str | None] | None = None,
    folder: str | Path | None = None,
    umask: int = -1,
) -> bytes:
    """Return the program's standard output. Raise ProgramFailed, or OSError if it cannot start.

    Args:
        name: What error messages call it. The default is the command's first three words.
        env: Changes to this process's environment. None removes a variable.
    """
    name = name or " ".join(Path(word).name for word in command[:3])
    variables = {**os.environ, **_NEVER_INHERITED, **(env or {})}
    try:
        done = subprocess.run(
            command,
            input=stdin if isinstance(stdin, bytes) else None,
            stdin=None if isinstance(stdin, bytes) else stdin or subprocess.DEVNULL,
            capture_output=True,
            env={key: value for key, value in variables.items() if value is not None},
            cwd=folder,
            timeout=timeout,
            umask=umask,
        )
    except subprocess.TimeoutExpired:
        raise ProgramTimedOut(f"`{name}` took over {timeout:g} s.") from None
    if done.returncode:
        stdout, stderr = (
            secrets.redact(data).decode(errors="replace") for data in (done.stdout, done.stderr)
        )
        end = " ".join(f"{stdout} {stderr}".split())[-_SHOWN_CHARACTERS:]
        raise ProgramFailed(f"`{name}` failed: {end.removesuffix('.')}.", stdout, stderr)
    return done.stdout


class ProgramFailed(Exception):
    """The message is one line: the program's name and the end of its output. Keys are redacted."""

    def __init__(self, message: str, stdout: str = "", stderr: str = "") -> None:
        super().__init__(message)
        self.stdout, self.stderr = stdout, stderr

    def last_lines(self) -> str:
        """The end of the output, for an error that may take several lines."""
        lines = [line for line in f"{self.stdout}\n{self.stderr}".splitlines() if line.strip()]
        if (cut := len(lines) - _SHOWN_LINES) > 0:
            lines[:cut] = [f"[{cut} earlier lines are left out]"]
        return "\n".join(lines)


class ProgramTimedOut(ProgramFailed):
    """The program was killed at its time limit."""
