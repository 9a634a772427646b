"""Start and stop another framework's server, as a child process on loopback.

The child reads its job as one line of JSON, which holds the `token` that it must demand. It answers
with the line `{"port": N}`, and kills its process group when its input closes.
"""

import os
import re
import select
import signal
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

from pentagym.bridges.children import NO_TELEMETRY
from pentagym.core import jsonio, secrets
from pentagym.core.errors import InputError
from pentagym.sandbox.outside_servers import SECRET

_START_SECONDS = 1800  # some servers download their data first

FAILED_DOWNLOAD = re.compile(
    "name resolution|Name or service not known|resolve host|Network is unreachable|Couldn't reach"
    "|couldn't connect|ConnectionError|ConnectError|URLError|GatedRepo|failed to lookup address"
)


class FailedStart(InputError):
    """`output` is all that the server printed, with keys redacted."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class ServerProcess:
    """It ends with this object, or with our own process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.url = self.token = ""
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._stop: Callable[[], object] = lambda: None

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def start(
        self,
        command: Sequence[str | Path],
        job: Mapping[str, Any],
        folder: Path,
        variables: Mapping[str, str],
    ) -> None:
        """Unless it is running. Blocks, and then sets `url` and `token`. Raises FailedStart."""
        with self._lock, tempfile.TemporaryFile() as log:
            if self.running:
                return
            self._stop()  # closes the pipes of one that has died
            child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env={**variables, **NO_TELEMETRY},
                process_group=0,
            )
            self._stop, token = weakref.finalize(self, _stop, child), token_hex(24)
            try:
                if not (answer := self._ask(child, {**job, "token": token})):
                    child.wait()
                    log.seek(0)
                    output = secrets.redact(log.read()).decode(errors="replace")
                    cause = last_error(output) or f"its exit status was {child.returncode}."
                    raise FailedStart(f"{self.name} failed as it started: {cause}", output)
                self.url, self.token = f"http://127.0.0.1:{jsonio.loads(answer)['port']}", token
            except BaseException:
                self._stop()
                raise
            self._child = child

    def _ask(self, child: subprocess.Popen[bytes], job: Mapping[str, Any]) -> bytes:
        assert child.stdin is not None and child.stdout is not None
        with suppress(BrokenPipeError):  # its output says why
            child.stdin.write(jsonio.dumps(job) + b"\n")
            child.stdin.flush()
        if not select.select([child.stdout], [], [], _START_SECONDS)[0]:
            raise FailedStart(f"{self.name} did not start within {_START_SECONDS} s.")
        return child.stdout.readline()


def inherited(source: str, *pythons: Path) -> dict[str, str]:
    """Our variables, with only the credentials that `source` names, and these Pythons on PATH."""
    kept = {k: v for k, v in os.environ.items() if not SECRET.search(k) or k in source}
    kept.pop("PYTHONPATH", None)
    folders = [*(str(python.parent) for python in pythons), kept.get("PATH", os.defpath)]
    return kept | {"PATH": os.pathsep.join(folders)}


def last_error(output: str) -> str:
    """What follows the last frame of a traceback."""
    end = re.split(r'(?m)^  File ".*\n(?:    .*\n)*', output)[-1]
    return " ".join(end.split())[-800:]


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), child, suppress(ProcessLookupError):
        if child.returncode is None:  # otherwise its id may be another's by now
            os.killpg(child.pid, signal.SIGKILL)
