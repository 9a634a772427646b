"""Where a server of tools or environments may listen, and whom it lets in."""

import hmac
import ipaddress
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from pentagym.core import secrets
from pentagym.core.errors import InputError
from pentagym.system.sockets import bind, url_of

MAX_BODY_BYTES = 32 << 20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_BACKLOG = 1024
_CLOSING_SECONDS = 0.1


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int = 0
    token: str | None = field(default=None, repr=False)
    unix_socket: str | Path | None = None
    """If given, this is listened on in place of the host and port."""

    def __post_init__(self) -> None:
        if self.token is not None and not secrets.fits_header(self.token):
            raise InputError("The token holds a space, a line break or a character outside ASCII.")
        if self.token is None and not _is_loopback(self.host):
            raise InputError(
                f"Other machines may reach {self.host!r}, so it needs a token. Put one in an "
                "environment variable, and name that with --key-env."
            )

    def refusal(self, request: web.Request) -> web.Response | None:
        """Host and Origin are checked, or any web page could call a server on loopback."""
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if _is_loopback(self.host) and not _is_local_url(f"http://{host}"):
            return web.Response(status=421, text="The Host header must name localhost.")
        if origin is not None and not _is_local_url(origin):
            return web.Response(status=403, text="Requests from web pages are refused.")
        if self.token is not None and not _holds(request, self.token):
            text = "Send the header Authorization: Bearer TOKEN."
            return web.Response(status=401, text=text, headers={"WWW-Authenticate": "Bearer"})
        return None


@asynccontextmanager
async def listen(routes: dict[str, Handler], access: Access) -> AsyncIterator[str]:
    """Serve each path with its handler, and yield the URL that the paths are under."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = access.refusal(request)
        return await handler(request) if refusal is None else refusal

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes(web.route("*", path, handler) for path, handler in routes.items())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_CLOSING_SECONDS)
    await runner.setup()
    with bind(access.host, access.port, access.unix_socket) as listener:
        try:
            url = url_of(listener)
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            yield url
        finally:
            try:
                await runner.cleanup()
            finally:
                if access.unix_socket is not None:
                    Path(access.unix_socket).unlink(missing_ok=True)


def _holds(request: web.Request, token: str) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    same = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
    return same and scheme.lower() == "bearer"


def _is_local_url(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
