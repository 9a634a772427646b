"""Start servers and wait for them, and leave none of their processes behind."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from bench.common import BenchError, tail

START_TIMEOUT = 600
STOP_TIMEOUT = 30


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen[bytes]
    log: Path

    def wait_for(self, port: int, path: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while get(port, path) is None:
            if self.process.poll() is not None or time.monotonic() > deadline:
                output = tail(self.log.read_text(errors="replace"))
                raise BenchError(f"Its server did not start:\n{output}")
            time.sleep(0.1)


@contextlib.contextmanager
def service(command: Sequence[str | Path], env: Mapping[str, str], log: Path) -> Iterator[Service]:
    """Run a command in the background, in the log's folder."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=log.parent,
            start_new_session=True,
        )
    try:
        yield Service(process, log)
    finally:
        _stop(process)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port: int, path: str) -> bytes | None:
    """The body of a successful reply. Unlike urllib, this never goes through a proxy."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read() if response.status == 200 else None
        except (OSError, HTTPException):
            return None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ask first, so that it can tidy up. Ray's workers leave the process group, hence the list."""
    family = _family(process)
    try:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT)
    finally:
        for member in family | _family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _family(leader: subprocess.Popen[bytes]) -> set[psutil.Process]:
    """Everything in the session that we made for it, orphans included, and their descendants."""
    family = set()
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader.pid:
                family |= {process, *process.children(recursive=True)}
    return family
