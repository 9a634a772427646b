"""Read a task's files on this machine, without following a link out of the task's folder."""

import codecs
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError
from pentagym.sandbox.inside import trees
from pentagym.sandbox.rooted import Entry
from pentagym.system import readers

_IGNORE_FILE = ".harborignore"
_SCRIPTS = ("test.sh", "solve.sh", "setup.sh")

_Rules = tuple[tuple[Path, Any], ...]
"""Each ignore file's folder and patterns, outermost first."""


def read_text(path: Path) -> str:
    with _reading(path), path.open("rb") as stream:
        return readers.read_text(stream, str(path))


def entries(source: Path, task: Path, *, ignoring: bool = False) -> list[Entry]:
    """Read a file or folder, to copy to a sandbox. `ignoring` applies its .harborignore files."""
    found = []
    with _reading(source):
        for path in listing(source, task, ignoring=ignoring):
            name = b"" if path == source else os.fsencode(path.relative_to(source))
            found.append(Entry(trees.FOLDER, name) if path.is_dir() else _file(path, name))
    return found


def listing(source: Path, task: Path, *, ignoring: bool = False) -> list[Path]:
    """The paths that `entries` would read. Raises InputError if they cannot go to a sandbox."""
    found, size = [], 0
    with _reading(source):
        for path in _walk(source, task.resolve(), () if ignoring else None, ()):
            if (size := size + path.stat().st_size) > trees.MAX_BYTES:
                raise InputError(
                    f"{source} is over the limit of {trees.MAX_BYTES >> 20} MiB. Put large files "
                    "in the image."
                )
            found.append(path)
    return found


def digest(folder: Path, skipped: tuple[str, ...] = ()) -> str:
    """A digest of every file's name and content. Links are not followed."""
    whole = hashlib.sha256()
    with _reading(folder):
        for path in sorted(folder.rglob("*")):
            if set(skipped).isdisjoint(path.relative_to(folder).parts):
                whole.update(os.fsencode(path.relative_to(folder)) + b"\0" + _content_digest(path))
    return whole.hexdigest()[:16]


def check_inside(path: Path, task: Path) -> None:
    """A task may come from anybody, and must not bring this machine's files to the model."""
    if not Path(os.path.realpath(path)).is_relative_to(task.resolve()):
        raise InputError(f"{path} leads out of its task's folder.")


def _content_digest(path: Path) -> bytes:
    if path.is_symlink() or not path.is_file():
        return os.fsencode(path.readlink()) if path.is_symlink() else b""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest() + b"%d" % os.access(path, os.X_OK)


def _walk(path: Path, task: Path, rules: _Rules | None, above: tuple[Path, ...]) -> Iterator[Path]:
    check_inside(path, task)
    if not (path.is_dir() or path.is_file()) or path.resolve() in above:
        raise InputError(f"{path} is a special file, or a link that leads nowhere or in a circle.")
    yield path
    if not path.is_dir():
        return
    if rules is not None and (path / _IGNORE_FILE).is_file():
        from pathspec import GitIgnoreSpec

        patterns = read_text(path / _IGNORE_FILE).splitlines()
        rules = (*rules, (path, GitIgnoreSpec.from_lines(patterns)))
    for inner in sorted(path.iterdir()):
        if rules is None or not _ignored(inner, rules):
            yield from _walk(inner, task, rules, (*above, path.resolve()))


def _ignored(path: Path, rules: _Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    for folder, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(folder).as_posix() + slash).include
        if verdict is not None:
            return bool(verdict)
    return path.name == _IGNORE_FILE


def _file(path: Path, name: bytes) -> Entry:
    content = path.read_bytes()
    if path.name not in _SCRIPTS:
        return Entry(trees.PROGRAM if os.access(path, os.X_OK) else trees.FILE, name, content)
    # A checkout on Windows adds a BOM or CRLF line ends, with which the script would not start.
    content = content.removeprefix(codecs.BOM_UTF8)
    if content.partition(b"\n")[0].endswith(b"\r"):
        content = content.replace(b"\r\n", b"\n")
    return Entry(trees.PROGRAM, name, content)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
