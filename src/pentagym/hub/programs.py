"""Run git or an installer: never through a shell, and with its output kept for a failure."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_SHOWN_LINES = 40  # pip puts some twenty lines of advice after the cause


class ProgramFailed(Exception):
    """The message is the end of what it printed, which is where it says why."""


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
    """`env` is added to this process's environment."""
    # Inside a git hook these are set, and would turn git on the user's own repository.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=inherited | dict(env or {}),
        check=False,
    )
    if done.returncode:
        lines = [line for line in f"{done.stdout}\n{done.stderr}".splitlines() if line.strip()]
        if (cut := len(lines) - _SHOWN_LINES) > 0:
            lines[:cut] = [f"[{cut} earlier lines are left out]"]
        raise ProgramFailed("\n".join(lines))
    return done.stdout.strip()
