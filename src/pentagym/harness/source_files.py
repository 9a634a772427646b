"""Users' source files: the one that makes a harness, and the scripts that a command names."""

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


def calling_file() -> Path | None:
    """The file of the caller's own caller. None at a prompt or in a notebook."""
    file = sys._getframe(2).f_globals.get("__file__")  # noqa: SLF001
    return Path(file).resolve() if file else None


def scripts_in(command: Sequence[str]) -> list[str]:
    return [argument for argument in command if argument.endswith(_SCRIPTS)]


def script_digests(command: Sequence[str], folder: Path) -> tuple[str, ...]:
    """Hash the command's scripts, so that a resumed run notices an edited one."""
    files = [folder / script for script in scripts_in(command)]
    readable = [file for file in files if os.access(file, os.R_OK) and file.is_file()]
    return tuple(hashlib.sha256(file.read_bytes()).hexdigest() for file in readable)
