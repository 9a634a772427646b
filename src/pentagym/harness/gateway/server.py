"""The gateway's sockets and keys. aiohttp is imported only when it starts to listen."""

from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

from pentagym.harness.gateway.accounts import Accounts
from pentagym.harness.sockets import bind, url_of
from pentagym.models.protocols import ChatModel
from pentagym.models.throttle import socket_allowance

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

            from pentagym.harness.gateway.routes import Routes

            socket_allowance()  # which raises the limit on open files
            app = web.Application(client_max_size=MAX_BODY_BYTES)
            app.router.add_route("*", "/{path:.*}", Routes(self._accounts, self._keep_alive).handle)
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=_CLOSING_SECONDS)
            await runner.setup()
            self._runner = self._runner or runner
        return self._runner
