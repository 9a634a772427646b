"""How Python is started in a sandbox: the `Backend` protocol, and the program that it is sent.

Pentagym is not installed in a sandbox, so the modules of `inside` travel as source.
"""

import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Protocol

MB = 2**20
WRITABLE = ("/work", "/tmp", "/dev/shm")
ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    # Cached bytecode misses an edit made within a second of the last run.
    "PYTHONDONTWRITEBYTECODE": "1",
}
_PROBE_SECONDS = 60
_LOAD = """\
for name, source in {modules!r}:
    module = sys.modules[name] = type(sys)(name)
    exec(source, vars(module))
module.main(*{arguments!r})
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    memory_mb: int
    processes: int
    disk_mb: int
    output_bytes: int
    reserve_mb: int = 0
    """What one process may allocate beyond `memory_mb`, as long as it leaves that unused."""
    mounts: tuple[tuple[str, str], ...] = ()
    """Paths on the host, each with the path at which it is shown read-only."""


@dataclass(frozen=True, slots=True)
class Launch:
    """How to start a Python interpreter in a new sandbox."""

    command: list[str]
    environment: Mapping[str, str] | None = None
    """The command's variables. None means ours, which an engine needs but does not pass on."""
    descriptors: list[int] = field(default_factory=list)
    """For the command to inherit. Whoever starts it closes them."""
    remove: list[str] | None = None
    """A command that cleans up, if killing this one would not."""
    folder: str = "/"
    user: int | None = None


class Backend(Protocol):
    @property
    def kind(self) -> str:
        """Tells the supervisor how its limits are enforced."""

    def problem(self) -> str | None:
        """Why it cannot be used on this machine, and what to do about that. May block."""

    def launch(self, settings: Settings) -> Launch: ...


@dataclass(frozen=True, slots=True)
class Program:
    source: bytes
    """To be written to the interpreter's standard input."""

    @property
    def flags(self) -> list[str]:
        return ["-I", "-c", f"import sys; exec(sys.stdin.buffer.read({len(self.source)}))"]

    def command(self, *options: str) -> str:
        """A command line that turns a sandbox's shell into the interpreter."""
        return shlex.join(["exec", "python3", *options, *self.flags])


def program(modules: list[str], *arguments: object) -> Program:
    """A program that loads these modules of `inside` in order, and calls the last one's `main`."""
    sources = [(f"pentagym.sandbox.inside.{name}", _source(name)) for name in modules]
    return Program(_LOAD.format(modules=sources, arguments=arguments).encode())


def error_of(command: list[str], descriptors: list[int]) -> str | None:
    """The last line of the command's errors, or None if it succeeds.

    This does not use `system.process`, which exported Harbor tasks do not ship.
    """
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=descriptors,
            cwd="/",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return getattr(error, "strerror", None) or f"no answer in {_PROBE_SECONDS} s"
    return (last_line(done.stderr) or f"status {done.returncode}") if done.returncode else None


def last_line(output: str | bytes) -> str:
    text = output if isinstance(output, str) else output.decode(errors="replace")
    return text.strip().rpartition("\n")[2]


@cache
def _source(name: str) -> str:
    return (Path(__file__).parent / "inside" / f"{name}.py").read_text(encoding="utf-8")
