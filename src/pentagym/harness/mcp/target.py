"""Which MCP server to reach, and the credentials for it, which must never be shown."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pentagym.core import secrets
from pentagym.core.errors import InputError
from pentagym.harness.source_files import scripts_in
from pentagym.models.endpoint.address import Address

_SECRET_NAME = re.compile(r"key|token|secret|passw|auth|credential", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^@\s]+)@")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Remote:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            self.address = Address(url, "")
        except InputError:
            raise InputError(
                'pg.MCP takes a URL such as "http://localhost:8000/mcp", or a command as a list '
                'such as ["python", "server.py"].'
            ) from None
        self.url = url.strip()
        self.headers = {n: v.strip() for n, v in _checked_strings(headers, "headers").items()}
        for name, value in self.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and re.fullmatch(r"[ -~]*", value)):
                raise InputError("A header for pg.MCP has a line break or another bad character.")

    @property
    def name(self) -> str:
        return f"MCP server at {self.address.base_url}"

    def remember_secrets(self) -> None:
        for name, value in self.headers.items():
            if name.lower() not in ("accept", "content-type", "user-agent"):
                secrets.remember(value)
                secrets.remember(value.rpartition(" ")[2])


class Program:
    def __init__(self, command: Sequence[Any], env: Mapping[str, str], folder: Path | None) -> None:
        parts = command if isinstance(command, list | tuple) else ()
        if not parts or not all(isinstance(part, str | os.PathLike) for part in parts):
            raise InputError('A command for pg.MCP is a list of strings, as in ["uvx", "server"].')
        self.command = [str(part) for part in parts]
        self.env = _checked_strings(env, "env")
        self.folder = folder

    @property
    def name(self) -> str:
        """Other arguments are left out, as any of them could be a password."""
        scripts = scripts_in(self.command[1:])
        return " ".join(["MCP server", *(Path(w).name for w in [self.command[0], *scripts[:1]])])

    def remember_secrets(self) -> None:
        flags = [part.partition("=")[::2] for part in self.command if "=" in part]
        pairs = zip(self.command, self.command[1:], strict=False)
        flags += [(flag, value) for flag, value in pairs if re.fullmatch(r"-[\w-]+", flag)]
        for name, value in [*self.env.items(), *flags]:
            if _SECRET_NAME.search(name):
                secrets.remember(value)
        for password in _URL_PASSWORD.findall(" ".join([*self.command, *self.env.values()])):
            secrets.remember(password)


def _checked_strings(given: Mapping[str, str], what: str) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"pg.MCP takes {what} as a dict from names to text.")
    for name, value in given.items():
        if not isinstance(value, str):
            raise InputError(f"{name} in pg.MCP's {what} must be text, not {type(value).__name__}.")
    return dict(given)
