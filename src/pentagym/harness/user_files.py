"""The user's own files: the one that makes a harness, and the scripts that a command names."""

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


def calling_file() -> Path | None:
    """Of whoever called the function that calls this. None at a prompt or in a notebook."""
    file = sys._getframe(2).f_globals.get("__file__")
    return Path(file).resolve() if file else None


def scripts_in(command: Sequence[str]) -> list[str]:
    return [word for word in command if word.endswith(_SCRIPTS)]


def script_digests(command: Sequence[str], folder: Path) -> tuple[str, ...]:
    """Kept on a harness, they let a resumed run notice an edited script."""
    files = [folder / script for script in scripts_in(command)]
    readable = [file for file in files if os.access(file, os.R_OK) and file.is_file()]
    return tuple(hashlib.sha256(file.read_bytes()).hexdigest() for file in readable)
