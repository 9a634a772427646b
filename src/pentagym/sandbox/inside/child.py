"""One process that the supervisor started, and what it has written."""
# ruff: noqa: PTH110 (importing pathlib would slow every start)

from __future__ import annotations

import os
import signal

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

_MAX_ANSWER = 8 * 2**20


class Capture:
    """Keeps the start and the end of a stream, since errors tend to come last."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._data = bytearray()
        self.cut = 0

    def add(self, data: bytes) -> None:
        self._data += data
        if (extra := len(self._data) - self._max_bytes) > 0:
            del self._data[self._max_bytes // 2 : self._max_bytes // 2 + extra]
            self.cut += extra

    def has_line(self) -> bool:
        return self._data.endswith(b"\n")

    def take(self) -> bytes:
        if self.cut:
            middle = self._max_bytes // 2
            self._data[middle:middle] = b"\n[... %d bytes of output were cut ...]\n" % self.cut
        data, self._data, self.cut = bytes(self._data), bytearray(), 0
        return data


class Child:
    """Besides the usual three streams it has descriptor 3, on which to answer a request."""

    def __init__(self, command: bytes, output: int, prepare: Callable[[], None]) -> None:
        stdin, *outputs = pipes = [os.pipe() for _ in range(4)]
        theirs = [stdin[0], *(write for _, write in outputs)]
        try:
            self.pid = os.fork()
        except OSError:
            for fd in (fd for pipe in pipes for fd in pipe):
                os.close(fd)
            raise
        if self.pid == 0:
            _exec(command, theirs, prepare)
        for fd in theirs:
            os.close(fd)
        self.stdin = stdin[1]
        self.stdout, self.stderr = Capture(output), Capture(output)
        self.answer = Capture(_MAX_ANSWER)
        self.streams = {
            outputs[0][0]: self.stdout,
            outputs[1][0]: self.stderr,
            outputs[2][0]: self.answer,
        }
        self.exit_code: int | None = None
        os.set_blocking(self.stdin, False)

    def feed(self, data: memoryview) -> memoryview:
        """Write as much as fits without waiting, and return the rest."""
        try:
            return data[os.write(self.stdin, data) :]
        except BlockingIOError:
            return data
        except BrokenPipeError:
            return data[:0]

    def close_stdin(self) -> None:
        if self.stdin >= 0:
            os.close(self.stdin)
        self.stdin = -1


def _exec(command: bytes, streams: list[int], prepare: Callable[[], None]) -> NoReturn:
    try:
        os.setsid()
        for number, fd in enumerate(streams):
            os.dup2(fd, number)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        prepare()
        shell = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
        os.execv(shell, [shell, b"-c", command])
    except Exception as error:
        os.write(2, f"Cannot run the command: {error}\n".encode())
    finally:
        os._exit(126)
