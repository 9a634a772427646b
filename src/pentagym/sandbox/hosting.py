"""Host a whole agent: share files and sockets with its sandbox, or run it with no sandbox."""

import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pentagym.core.errors import InputError, SandboxFailure
from pentagym.sandbox.box import Sandbox
from pentagym.sandbox.launch import MB, Backend, Launch, Settings, last_line, program

_SHARED = "/opt/pentagym"
_RELAY_MB = 32
_RELAY_SECONDS = 60


class OwnMachine(Sandbox):
    """Runs the user's own program as the user, with some variables removed.

    It isolates nothing. It reuses the supervisor, which ends every process even if we are killed.
    """

    def __init__(self, without: Collection[str]) -> None:
        if os.name != "posix":
            raise InputError("pg.Command needs Linux or macOS.")
        super().__init__(output_bytes=MB)
        self._unconfined = _Unconfined(without)

    async def backend(self) -> Backend:
        return self._unconfined


@dataclass(frozen=True)
class _Unconfined:
    without: Collection[str]
    kind = "own"

    def problem(self) -> str | None:
        return None

    def launch(self, settings: Settings) -> Launch:
        kept = {name: value for name, value in os.environ.items() if name not in self.without}
        return Launch([sys.executable], kept)


def make_room(
    sandbox: Sandbox, memory_mb: int = 0, processes: int = 0, reserve_mb: int = 0
) -> None:
    """The sandbox's own limits are for the policy's commands, so an agent's needs come on top."""
    if sandbox.started:
        raise InputError("An agent needs a new sandbox for each rollout, and this one is in use.")
    old = sandbox.settings
    sandbox.settings = replace(
        old,
        memory_mb=old.memory_mb + memory_mb + _RELAY_MB,
        processes=old.processes + processes + 1,
        reserve_mb=reserve_mb,
        output_bytes=max(old.output_bytes, MB),
    )


async def share(sandbox: Sandbox, path: Path) -> str:
    """Mount a path read-only in a sandbox that has not started. Returns its path in there."""
    if await sandbox.backend_kind() == "host":
        return str(path)
    if os.geteuid() == 0 and (closed := [p for p in path.parents if not p.stat().st_mode & 1]):
        raise InputError(
            f"Root's sandboxes run as another user, who cannot enter {closed[-1]} to reach "
            f"{path.name}. Set PENTAGYM_CACHE to a folder outside it."
        )
    inside, old = f"{_SHARED}/{path.name}", sandbox.settings
    sandbox.settings = replace(old, mounts=(*old.mounts, (str(path), inside)))
    return inside


async def share_socket(sandbox: Sandbox, path: Path) -> str:
    path.chmod(0o666)
    return await share(sandbox, path)


async def relay(sandbox: Sandbox, sockets: Sequence[str]) -> list[str]:
    """An HTTP address in the sandbox for each of these shared Unix sockets."""
    script = program(["relay"], *sockets)
    result, answer = await sandbox.start_helper(script.command("-S"), script.source, _RELAY_SECONDS)
    if len(ports := answer.split()) != len(sockets):
        cause = last_line(result.stderr) or f"over its limit on {result.limit}"
        raise SandboxFailure(f"The sandbox could not be connected to the gateway: {cause}")
    return [f"http://127.0.0.1:{int(port)}" for port in ports]
