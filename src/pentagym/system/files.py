"""Writing files that only their owner can read, and that a kill or a full disk never leaves wrong.

Modes are set on each file, since the umask belongs to the program that imports us.
"""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pentagym.core import jsonio, secrets
from pentagym.core.errors import RunError, full_disk

_BLOCK = 1 << 16


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an error from writing `path`, whichever library raised it, into a one-line RunError."""
    try:
        yield
    except Exception as error:
        cause = (error.strerror or error) if isinstance(error, OSError) else full_disk(error)
        if cause is None:
            raise
        raise RunError(
            f"Cannot write {path}: {cause}. What was saved is intact; once that is fixed, the "
            "same command resumes."
        ) from None


def path_inside(folder: Path, written: str) -> Path:
    """Resolve a path that a file in `folder` names. Raises ValueError if it leads outside.

    Links are followed first, so they cannot lead outside either.
    """
    root = Path(os.path.realpath(folder))
    if "\0" in written or not (path := Path(os.path.realpath(root / written))).is_relative_to(root):
        raise ValueError(f"the path {written!r:.200} leads outside {folder}")
    return path


def make_folder(path: Path, *, exist_ok: bool = True) -> None:
    """Make a private folder, and any parents that it lacks. Those that exist keep their modes."""
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(0o700, exist_ok=exist_ok)


def make_private(path: Path) -> None:
    """Take away others' access to a file, or to a folder and all in it. Links are not followed."""
    if path.is_symlink():
        return
    with suppress(OSError):  # it is absent, another user's, or on a file system with no modes
        path.chmod(path.stat().st_mode & 0o700)
    for child in path.iterdir() if path.is_dir() else ():
        make_private(child)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once it is whole."""
    with writing(path):
        descriptor, name = tempfile.mkstemp(".tmp", _draft_prefix(path), path.parent)
        os.close(descriptor)
        draft = Path(name)
        try:
            yield draft
            with draft.open("r+b") as stream:
                os.fsync(stream.fileno())
            make_private(draft)  # a library may have put its own file there
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """As `atomic`, for a folder to be made. After a kill, `path` is whole or absent."""
    with writing(path), scratch_beside(path) as scratch:
        yield (draft := scratch / "draft")
        make_private(draft)
        if path.exists():
            path.rename(scratch / "old")
        draft.rename(path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A private folder for this writer alone, from which files can be renamed to `path`."""
    scratch = Path(tempfile.mkdtemp(".tmp", _draft_prefix(path), path.parent))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _draft_prefix(path: Path) -> str:
    """Also makes the folder for the draft, and removes the drafts of writers that were killed."""
    make_folder(path.parent)
    stem = f".{path.name[:40]}.draft-"
    for left in path.parent.glob(f"{glob.escape(stem)}*.tmp"):
        writer = left.name.removeprefix(stem).partition("-")[0]
        if writer.isdecimal() and _has_ended(int(writer)):
            shutil.rmtree(left, ignore_errors=True)
            with suppress(OSError):
                left.unlink()
    return f"{stem}{os.getpid()}-"


def _has_ended(process: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere, this would kill it
            os.kill(process, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


class LineLog:
    """An append-only JSONL file. Each line is written unbuffered, so a kill loses none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            make_private(path)
            self._file = open(path, "a+b", buffering=0, opener=_open_private)  # noqa: SIM115
            self._repair_last_line()

    def append(self, value: Any) -> None:
        self._write(secrets.redact(jsonio.dumps(value)) + b"\n")

    def close(self) -> None:
        with writing(self._path), self._file:
            os.fsync(self._file.fileno())

    def _write(self, data: bytes) -> None:
        written = 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            with writing(self._path):
                self._file.truncate(self._file.seek(0, os.SEEK_END) - written)
                raise

    def _repair_last_line(self) -> None:
        start = self._last_line_start()
        self._file.seek(start)
        if not (last := self._file.readall()):
            return
        try:
            jsonio.loads(last)
        except ValueError:
            self._file.truncate(start)
        else:
            if not last.endswith(b"\n"):
                self._write(b"\n")

    def _last_line_start(self) -> int:
        end = self._file.seek(0, os.SEEK_END) - 1
        while end > 0:
            start = self._file.seek(max(0, end - _BLOCK))
            if (newline := self._file.read(end - start).rfind(b"\n")) >= 0:
                return start + newline + 1
            end = start
        return 0


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
