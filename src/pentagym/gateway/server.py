"""The one gateway of an event loop. It starts when a rollout first needs it.

MERGED: The gateway's sockets and keys. aiohttp is imported only when it starts to listen.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

from pentagym.gateway.accounts import Accounts
from pentagym.models.endpoint.throttle import socket_allowance
from pentagym.models.protocols import ChatModel
from pentagym.system.sockets import bind, url_of

if TYPE_CHECKING:
    from aiohttp import web


MAX_BODY_BYTES = 32 << 20
KEEP_ALIVE_SECONDS = 10.0

_BACKLOG = 4096
_CLOSING_SECONDS = 1.0


class Gateway:
    """Serves each registered model to whoever holds its key, from one event loop."""

    def __init__(self, *, keep_alive: float = KEEP_ALIVE_SECONDS) -> None:
        self._keep_alive = keep_alive
        self._accounts = Accounts()
        self._runner: web.AppRunner | None = None
        self._url: str | None = None

    @property
    def url(self) -> str:
        """Without /v1, as Anthropic's clients want it. OpenAI's want /v1 added."""
        if self._url is None:
            raise RuntimeError("The gateway has not been started.")
        return self._url

    def register(self, model: ChatModel, key: str | None = None) -> str:
        """The key that reaches this model: a new random one, unless one is given."""
        key = key or f"pg-{token_hex(24)}"
        self._accounts.open(key, model)
        return key

    def revoke(self, key: str) -> None:
        """The key stops working, and its unfinished calls are cancelled."""
        self._accounts.close(key)

    async def start(self, host: str = "127.0.0.1", port: int = 0) -> None:
        from aiohttp import web

        runner = await self._ready()
        listener = bind(host, port)
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        self._url = url_of(listener)

    async def listen_unix(self, path: str | Path) -> None:
        """Serve the same routes on a Unix socket, which a sandbox with no network can be given."""
        from aiohttp import web

        await web.UnixSite(await self._ready(), str(path), backlog=_BACKLOG).start()

    async def drain(self) -> None:
        """Refuse new calls, and wait for those under way."""
        await self._accounts.drain()

    async def close(self) -> None:
        """Cancel unfinished calls and stop listening. The models are left open."""
        await self._accounts.close_all()
        runner, self._runner, self._url = self._runner, None, None
        if runner is not None:
            await runner.cleanup()

    async def _ready(self) -> "web.AppRunner":
        if self._runner is None:
            from aiohttp import web

            from pentagym.gateway.routes import Routes

            socket_allowance()  # which raises the limit on open files
            app = web.Application(client_max_size=MAX_BODY_BYTES)
            app.router.add_route("*", "/{path:.*}", Routes(self._accounts, self._keep_alive).handle)
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=_CLOSING_SECONDS)
            await runner.setup()
            self._runner = self._runner or runner
        return self._runner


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
