"""Read and write files for the host. Paths resolve in here, where no link can lead to the host."""
# ruff: noqa: PTH103, PTH116, PTH120 (importing pathlib would slow every start)

import errno
import os
import stat


def put(path: bytes, data: bytes, folders: list[bytes]) -> None:
    path = _within(path, folders)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(_open(path, os.O_WRONLY | os.O_CREAT, folders), "wb") as file:
        file.truncate()
        file.write(data)


def get(path: bytes, max_bytes: int, folders: list[bytes]) -> bytes:
    with open(_open(_within(path, folders), os.O_RDONLY, folders), "rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise OSError(errno.EFBIG, f"Larger than {max_bytes} bytes")
    return data


def _within(path: bytes, folders: list[bytes]) -> bytes:
    path = os.path.realpath(path)
    if not any((path + b"/").startswith(folder + b"/") for folder in folders):
        raise OSError(errno.EACCES, "Outside the work folder")
    return path


def _open(path: bytes, flags: int, folders: list[bytes]) -> int:
    # A named pipe would block, and a link swapped in just now could lead to our own /proc files.
    fd = os.open(path, flags | os.O_NONBLOCK, 0o644)
    found = os.fstat(fd)
    if stat.S_ISREG(found.st_mode) and any(found.st_dev == os.stat(f).st_dev for f in folders):
        return fd
    os.close(fd)
    raise OSError(errno.EINVAL, "Not a regular file")
