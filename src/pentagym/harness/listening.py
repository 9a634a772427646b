"""Where a server of tools or environments may listen, and whom it lets in."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from pentagym.core.errors import InputError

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
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise InputError("The token holds a space, a line break or a character outside ASCII.")
        if self.token is None and not _is_loopback(self.host):
            raise InputError(
                f"Other machines may reach {self.host!r}, so it needs a token. Put one in an "
                "environment variable, and name that with --token-env."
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
    with _bind(access) as listener:
        try:
            url = _url(listener)
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            yield url
        finally:
            try:
                await runner.cleanup()
            finally:
                if access.unix_socket is not None:
                    Path(access.unix_socket).unlink(missing_ok=True)


def _bind(access: Access) -> socket.socket:
    try:
        if access.unix_socket is not None:
            return socket.create_server(str(access.unix_socket), family=socket.AF_UNIX)
        family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        return socket.create_server((access.host, access.port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else str(error).partition(" (while")[0].rstrip(".")
        where = access.unix_socket or f"{access.host}, port {access.port}"
        raise InputError(f"Cannot listen on {where}: {why}.") from None


def _url(listener: socket.socket) -> str:
    if isinstance(address := listener.getsockname(), str):
        return "http://localhost"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
    return f"http://[{host}]:{address[1]}" if ":" in host else f"http://{host}:{address[1]}"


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
