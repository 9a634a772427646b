"""Whole folders, to and from the host. Each entry is a kind, a relative path and content."""
# Importing pathlib would slow every start.
# ruff: noqa: PTH103, PTH106, PTH108, PTH110, PTH112, PTH114, PTH118, PTH120, PTH123, PTH208, PTH211

from __future__ import annotations

import errno
import os
import stat
from fnmatch import fnmatch

FOLDER, FILE, PROGRAM, LINK = b"d", b"f", b"x", b"l"
MAX_BYTES = 2**29
_ENTRY_BYTES = 1024  # so that empty files count too


def write(root: bytes, fields: list[bytes]) -> None:
    """What is in the way is removed, so that a link cannot send a file elsewhere."""
    for at in range(0, len(fields), 3):
        kind, name, content = fields[at : at + 3]
        path = os.path.join(root, name) if name else root
        if kind == FOLDER and os.path.isdir(path):
            continue
        remove(path)
        os.makedirs(path if kind == FOLDER else os.path.dirname(path), exist_ok=True)
        if kind == LINK:
            os.symlink(content, path)
        elif kind != FOLDER:
            with open(path, "xb") as file:
                os.fchmod(file.fileno(), 0o755 if kind == PROGRAM else 0o644)
                file.write(content)


def read(root: bytes, excluded: list[bytes]) -> list[bytes]:
    """Leaves out special files, and links that lead out of it: elsewhere they would mean more."""
    root = os.path.realpath(root)
    if not os.path.exists(root) or root.startswith((b"/proc/", b"/dev/")):
        return []
    fields: list[bytes] = []
    pending, size = [b""], 0
    while pending:
        name = pending.pop()
        path = os.path.join(root, name) if name else root
        found = os.lstat(path)
        if (size := size + found.st_size + _ENTRY_BYTES) > MAX_BYTES:
            raise OSError(errno.EFBIG, f"Larger than {MAX_BYTES >> 20} MiB")
        if stat.S_ISDIR(found.st_mode):
            fields += FOLDER, name, b""
            names = (os.path.join(name, inner) for inner in os.listdir(path))
            pending += [inner for inner in names if not _matches(inner, excluded)]
        elif stat.S_ISREG(found.st_mode):
            fields += PROGRAM if found.st_mode & 0o100 else FILE, name, content_of(path)
        elif stat.S_ISLNK(found.st_mode) and os.path.realpath(path).startswith(root + b"/"):
            fields += LINK, name, os.path.relpath(os.path.realpath(path), os.path.dirname(path))
    return fields


def remove(path: bytes) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def content_of(path: bytes) -> bytes:
    """A named pipe swapped in just now must not block us."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(MAX_BYTES) or b""


def _matches(name: bytes, patterns: list[bytes]) -> bool:
    """As tar's --exclude does."""
    return any(fnmatch(b"./" + name, start + p) for p in patterns for start in (b"", b"*/"))
