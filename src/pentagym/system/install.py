"""Install another project's agent once, into a cache that a sandbox can read."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.system import process

_INSTALL_SECONDS = 1800


def cache_folder() -> Path:
    if chosen := os.environ.get("PENTAGYM_CACHE"):
        return Path(chosen).expanduser().resolve()
    # Root's sandboxes run as another user, who cannot enter root's home.
    if os.geteuid() == 0:
        return Path("/var/cache/pentagym")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pentagym").resolve()


def installed(name: str, install: Callable[[Path], None]) -> Path:
    """The folder that `install` has filled, now or before. Blocks."""
    folder = cache_folder() / name
    if folder.is_dir():
        return folder
    from filelock import FileLock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                _fill(folder, install)
    except OSError as error:
        raise InputError(
            f"Cannot install {name} in {folder.parent}: {error.strerror}. Set PENTAGYM_CACHE to "
            "another folder."
        ) from None
    return folder


def run(command: Sequence[str | Path]) -> str:
    """What an installer printed. Raises InputError with its last words if it fails."""
    try:
        output = process.run(command, timeout=_INSTALL_SECONDS, folder="/", umask=0o022)
    except process.ProgramFailed as error:
        raise InputError(str(error)) from None
    return output.decode(errors="replace").strip()


def _fill(folder: Path, install: Callable[[Path], None]) -> None:
    """It gets its name last, so that an interrupted install is never taken for a whole one."""
    unfinished = Path(f"{folder}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        unfinished.chmod(0o755)
        logging.getLogger("pentagym").warning("Installing %s (first use only).", folder)
        install(unfinished)
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
