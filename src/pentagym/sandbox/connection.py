"""The host's end of a running sandbox: start the supervisor, send it requests, and stop it."""

import asyncio
import os
import socket
import subprocess
from contextlib import suppress
from typing import Self

from pentagym.core.errors import InputError, SandboxCrash, SandboxFailure
from pentagym.sandbox.inside.frames import HEADER, pack, size_of, unpack
from pentagym.sandbox.launch import MB, Backend, Launch, Settings, error_of, last_line, program

_SUPERVISOR = ["frames", "files", "confine", "child", "supervisor"]
_ROOTED = ("rooted", "image")
_FOR_ROOTED = ["trees", "mounts", "attempts", "planted", "snapshot", "rooted"]
_GRACE_SECONDS = 60.0  # for the supervisor's own work, on a machine that may be overloaded
_EXIT_SECONDS = 15.0
_MAX_FRAME = 2**31


class Connection:
    def __init__(self, launch: Launch, flags: list[str]) -> None:
        # Not asyncio's subprocesses: uvloop forks, which is slow in a process that holds a model.
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [*launch.command, "-S", *flags],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=launch.environment,
                    pass_fds=launch.descriptors,
                    cwd=launch.folder,
                    user=launch.user,
                    group=launch.user,
                    extra_groups=None if launch.user is None else [],
                    start_new_session=True,  # Ctrl-C is for us, and we then close it in order
                )
        finally:
            for fd in launch.descriptors:
                os.close(fd)
        self._socket.setblocking(False)
        self._remove = launch.remove
        self.used = False
        """Whether it has been given anything but its starting files."""
        self._ending: asyncio.Task[str] | None = None

    @classmethod
    async def open(cls, backend: Backend, settings: Settings) -> Self:
        limits = (settings.memory_mb * MB, settings.processes, settings.output_bytes)
        modules = _SUPERVISOR + (_FOR_ROOTED if backend.kind in _ROOTED else [])
        supervisor = program(modules, backend.kind, *limits, settings.reserve_mb * MB)
        try:
            connection = cls(backend.launch(settings), supervisor.flags)
        except OSError as error:
            raise SandboxFailure(f"The sandbox could not start: {error}") from None
        greeting = await connection._exchange(supervisor.source, 0, "could not start")
        if greeting != [b"ready"]:
            await connection.close()
            advice = "Use cgroups v2" if backend.kind == "container" else "Use Docker or Podman"
            raise InputError(
                f"The {backend.kind} sandbox does not enforce {greeting[-1].decode()} on this "
                f"machine. {advice}, or choose another back end with PENTAGYM_SANDBOX."
            )
        return connection

    async def request(self, fields: list[bytes], seconds: float = 0) -> list[bytes]:
        self._check_running()
        return await self._exchange(pack(fields), seconds, "died")

    async def request_stoppable(self, fields: list[bytes], seconds: float) -> list[bytes]:
        """Cancelling this kills every process, but leaves the sandbox open, with its files."""
        self._check_running()
        await self._exchange(pack(fields), 0, "died", replies=False)
        reply = asyncio.create_task(self._exchange(b"", seconds, "died"))
        try:
            return await asyncio.shield(reply)
        except asyncio.CancelledError:
            # If this fails, the sandbox has closed, which its next user is told.
            with suppress(SandboxFailure, TimeoutError):
                try:
                    await self._exchange(pack([b"stop"]), 0, "died", replies=False)
                finally:
                    await asyncio.wait_for(reply, _EXIT_SECONDS)
            raise

    async def close(self) -> str:
        """Wait until every process is gone, and return the last line of the supervisor's errors."""
        return await asyncio.shield(self._hang_up())

    def _failure(self, message: str) -> SandboxFailure:
        """A failure before first use is an outage. After that, the policy may have caused it."""
        return (SandboxCrash if self.used else SandboxFailure)(message)

    def _check_running(self) -> None:
        if self._ending:
            raise self._failure("The sandbox has stopped.")

    async def _exchange(
        self, data: bytes, seconds: float, failure: str, *, replies: bool = True
    ) -> list[bytes]:
        try:
            async with asyncio.timeout(seconds + _GRACE_SECONDS):
                await asyncio.get_running_loop().sock_sendall(self._socket, data)
                if not replies:
                    return []
                return unpack(await self._receive(size_of(await self._receive(HEADER))))
        except TimeoutError:
            await self.close()
            raise self._failure("The sandbox stopped answering.") from None
        except (OSError, EOFError):
            raise self._failure(f"The sandbox {failure}: {await self.close()}") from None
        except asyncio.CancelledError:
            # The command must not run on, and its reply would be taken for the next one's.
            await self.close()
            raise

    async def _receive(self, size: int) -> bytes:
        if size > _MAX_FRAME:
            raise EOFError
        data, loop = bytearray(), asyncio.get_running_loop()
        while len(data) < size:
            if not (part := await loop.sock_recv(self._socket, min(size - len(data), MB))):
                raise EOFError
            data += part
        return bytes(data)

    def _hang_up(self) -> asyncio.Task[str]:
        if self._ending is None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._ending = asyncio.create_task(self._end())
        return self._ending

    async def _end(self) -> str:
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._exit()
        except TimeoutError:
            self._process.kill()
            await self._exit()
        if self._process.returncode and self._remove:
            await asyncio.to_thread(error_of, self._remove, [])
        assert self._process.stderr is not None
        with self._socket, self._process.stderr as errors:
            os.set_blocking(errors.fileno(), False)
            return last_line(errors.read() or b"") or f"exit status {self._process.returncode}"

    async def _exit(self) -> None:
        pause = 0.001
        while self._process.poll() is None:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.05)
