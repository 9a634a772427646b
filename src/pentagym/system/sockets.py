"""A server's listening socket, and the URL that reaches it."""

import os
import socket
from pathlib import Path

from pentagym.core.errors import InputError


def bind(host: str, port: int, unix_socket: str | Path | None = None) -> socket.socket:
    """One socket, as a name such as localhost would get a different free port for each address."""
    try:
        if unix_socket is not None:
            return socket.create_server(str(unix_socket), family=socket.AF_UNIX)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else str(error).partition(" (while")[0].rstrip(".")
        where = unix_socket or f"{host}, port {port}"
        raise InputError(f"Cannot listen on {where}: {why}.") from None


def url_of(listener: socket.socket) -> str:
    if isinstance(address := listener.getsockname(), str):
        return "http://localhost"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
    return f"http://[{host}]:{address[1]}" if ":" in host else f"http://{host}:{address[1]}"
