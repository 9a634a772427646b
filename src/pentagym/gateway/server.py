"""The gateway: an HTTP server that gives each API key its own model. `routes` has the handlers.

Rollouts share one gateway for each event loop, through `use`. It starts when one first needs it.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from secrets import token_hex

from pentagym.gateway.accounts import Accounts
from pentagym.models.endpoint.throttle import socket_allowance
from pentagym.models.protocols import ChatModel
from pentagym.system.listener import Address, listen

_KEEP_ALIVE_SECONDS = 10.0
_CLOSING_SECONDS = 1.0

_of_loop: dict[asyncio.AbstractEventLoop, "SharedGateway"] = {}


class Gateway:
    """Serves each registered model to whoever holds its key, from one event loop."""

    def __init__(self, *, keep_alive: float = _KEEP_ALIVE_SECONDS) -> None:
        self._keep_alive = keep_alive
        self._accounts = Accounts()
        self._listeners = AsyncExitStack()
        self._url: str | None = None

    @property
    def url(self) -> str:
        """Without /v1, as Anthropic's clients want it. OpenAI's want /v1 added."""
        if self._url is None:
            raise RuntimeError("The gateway has not been started.")
        return self._url

    def register(self, model: ChatModel, key: str | None = None) -> str:
        """Return the key that reaches this model: a new random one, unless one is given."""
        key = key or f"pg-{token_hex(24)}"
        self._accounts.open(key, model)
        return key

    def revoke(self, key: str) -> None:
        """The key stops working, and its unfinished calls are cancelled."""
        self._accounts.close(key)

    async def start(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._url = await self._listen(Address(host, port))

    async def listen_unix(self, path: str | Path) -> None:
        """Serve the same routes on a Unix socket, which a sandbox with no network can be given."""
        await self._listen(Address(unix_socket=path))

    async def drain(self) -> None:
        """Refuse new calls, and wait for those under way."""
        await self._accounts.drain()

    async def close(self) -> None:
        """Cancel unfinished calls and stop listening. The models are left open."""
        await self._accounts.close_all()
        self._url = None
        await self._listeners.aclose()

    async def _listen(self, address: Address) -> str:
        """The routes check each request's key, so the listener needs no token of its own."""
        from pentagym.gateway.routes import Routes  # it imports aiohttp

        socket_allowance()  # raises the limit on open files
        handle = Routes(self._accounts, self._keep_alive).handle
        listening = listen({"/{path:.*}": handle}, address, closing_seconds=_CLOSING_SECONDS)
        return await self._listeners.enter_async_context(listening)


class SharedGateway:
    """An event loop's gateway, with a count of the rollouts that are using it."""

    def __init__(self) -> None:
        self.gateway = Gateway()
        self.users = 0
        self._started = False
        self._socket: Path | None = None
        self._opening = asyncio.Lock()
        self._resources = AsyncExitStack()
        self._resources.push_async_callback(self.gateway.close)
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        self._closer = asyncio.create_task(self._close_later())

    async def start(self) -> None:
        async with self._opening:
            if not self._started:
                await self.gateway.start()
                self._started = True

    async def socket(self) -> Path:
        """The same routes on a Unix socket, for sandboxes."""
        async with self._opening:
            if self._socket is None:
                path = Path(self._resources.enter_context(socket_folder()), "gateway")
                await self.gateway.listen_unix(path)
                self._socket = path
            return self._socket

    async def close(self) -> None:
        self._forget()
        self._closing.set()
        await asyncio.shield(self._closer)

    async def _close_later(self) -> None:
        """A loop cancels its tasks as it ends, so this runs even if nobody calls `close`."""
        async with self._resources:
            try:
                await self._closing.wait()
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
    """Close this loop's gateway, unless another run on the loop is still using it."""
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
