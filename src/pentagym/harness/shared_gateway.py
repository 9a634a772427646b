"""The one gateway of an event loop. It starts when a rollout first needs it."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from pentagym.harness.gateway.server import Gateway

_of_loop: dict[asyncio.AbstractEventLoop, "SharedGateway"] = {}


class SharedGateway:
    def __init__(self) -> None:
        self.gateway = Gateway()
        self.users = 0
        self._started = False
        self._socket: Path | None = None
        self._opening = asyncio.Lock()
        self._held = AsyncExitStack()
        self._held.push_async_callback(self.gateway.close)
        self._loop = asyncio.get_running_loop()
        self._unwanted = asyncio.Event()
        self._keeper = asyncio.create_task(self._keep())

    async def start(self) -> None:
        async with self._opening:
            if not self._started:
                await self.gateway.start()
                self._started = True

    async def socket(self) -> Path:
        """The same routes on a Unix socket, for sandboxes."""
        async with self._opening:
            if self._socket is None:
                path = Path(self._held.enter_context(socket_folder()), "gateway")
                await self.gateway.listen_unix(path)
                self._socket = path
            return self._socket

    async def close(self) -> None:
        self._forget()
        self._unwanted.set()
        await asyncio.shield(self._keeper)

    async def _keep(self) -> None:
        """A loop cancels its tasks as it ends, so this closes even what nobody else did."""
        async with self._held:
            try:
                await self._unwanted.wait()
            finally:
                self._forget()

    def _forget(self) -> None:
        if _of_loop.get(self._loop) is self:
            del _of_loop[self._loop]


@asynccontextmanager
async def use() -> AsyncIterator[SharedGateway]:
    loop = asyncio.get_running_loop()
    shared = _of_loop[loop] = _of_loop.get(loop) or SharedGateway()
    shared.users += 1
    try:
        await shared.start()
        yield shared
    finally:
        shared.users -= 1


async def close_if_idle() -> None:
    """Another run on this loop may still be using it."""
    shared = _of_loop.get(asyncio.get_running_loop())
    if shared is not None and not shared.users:
        await shared.close()


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """Not under TMPDIR, which may be too long for a socket's path, or closed to a sandbox's user.

    As with a port on loopback, any user may connect, and it is the key that guards it.
    """
    folder = tempfile.TemporaryDirectory(prefix="pentagym-", dir="/tmp")
    Path(folder.name).chmod(0o711)
    return folder
