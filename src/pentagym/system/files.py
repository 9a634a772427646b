"""Writing files so that a kill or a full disk never leaves a wrong one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pentagym.core import jsonio, secrets
from pentagym.core.errors import RunError

_BLOCK = 1 << 16


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError from writing `path` into a one-line RunError."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was saved is intact; once "
            "that is fixed, the same command resumes."
        ) from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.tmp")
    with writing(path):
        try:
            yield draft
            with draft.open("r+b") as stream:
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """As `atomic`, for a folder to be made. After a kill, `path` is whole or absent."""
    draft, old = path.with_name(f".{path.name}.tmp"), path.with_name(f".{path.name}.old")
    with writing(path):
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        yield draft
        if path.exists():
            path.rename(old)
        draft.rename(path)
        shutil.rmtree(old, ignore_errors=True)


class LineLog:
    """An append-only JSONL file. Each line is written unbuffered, so a kill loses none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = path.open("a+b", buffering=0)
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
