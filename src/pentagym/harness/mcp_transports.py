"""Reach an MCP server through the SDK, and keep what would explain a failure."""

import asyncio
import logging
import os
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from pentagym.core import secrets, threads
from pentagym.harness.mcp_target import Program, Remote

_KEPT_BYTES = 8000
_SHOWN_CHARACTERS = 600
_LAST_WORDS_SECONDS = 1.0
# The SDK does not tell the process's id, and leaves its children running if it exits by itself.
_ANNOUNCE = ["/bin/sh", "-c", 'echo $$ >&2; exec "$@"', "sh"] if os.name == "posix" else []


class Stdio:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._group: int | None = None
        self._said = b""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        command, *arguments = [*_ANNOUNCE, *self._program.command]
        parameters = StdioServerParameters(
            command=command, args=arguments, env=self._program.env, cwd=self._program.folder
        )
        readable, writable = os.pipe()
        reading = asyncio.create_task(threads.call(self._read_errors, readable))
        try:
            with os.fdopen(writable, "w") as errors:
                async with stdio_client(parameters, errors) as streams:
                    yield streams
        finally:
            self.kill()
            await asyncio.wait([reading], timeout=_LAST_WORDS_SECONDS)
            self.kill()  # in case its id had not been read yet

    def ready(self) -> None:
        """Nothing changes once the server has answered."""

    def kill(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)

    def explain(self, cause: str) -> str:
        said = secrets.redact(self._said).decode(errors="replace").strip()[-_SHOWN_CHARACTERS:]
        lines = said.splitlines()
        if not lines:
            return cause
        # Summaries show only an error's first line, and a traceback's last says the most.
        return "\n".join([f"{cause}. It last wrote: {lines[-1].strip()}", *lines[:-1]])

    def _read_errors(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            if _ANNOUNCE and (line := pipe.readline().strip()).isdigit():
                self._group = int(line)
            while chunk := pipe.read(65536):
                self._said = (self._said + chunk)[-_KEPT_BYTES:]


class Http:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._ready = False
        self._refusal = ""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        client = httpx2.AsyncClient(
            headers=self._remote.headers,
            timeout=None,  # the limits are the run's own
            limits=httpx2.Limits(max_connections=None),
            verify=_tls(),
            trust_env=False,
            proxy=self._remote.address.proxy(),
            event_hooks={"response": [self._check]},
        )
        transport = streamable_http_client(
            self._remote.url,
            http_client=client,
            max_sse_event_size=None,
            keep_open_on_network_error=True,
        )
        async with client, transport as streams:
            yield streams

    def ready(self) -> None:
        self._ready, self._refusal = True, ""

    def kill(self) -> None:
        """There is no process of ours."""

    def explain(self, cause: str) -> str:
        return self._remote.address.quote(f"{cause} ({self._refusal})" if self._refusal else cause)

    async def _check(self, response: httpx2.Response) -> None:
        """The SDK makes an outage look like a tool's own error, which the model would be shown."""
        if response.request.method != "POST" or response.status_code <= 400:
            return
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        if self._ready:
            raise httpx2.RequestError(status)
        self._refusal = status  # it may only be an older server, turning down the newest protocol


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _without_secrets(record: logging.LogRecord) -> bool:
    """These loggers quote URLs, and their tracebacks quote whatever a server printed."""
    record.msg, record.args = secrets.redact_text(record.getMessage()), None
    record.exc_info = None
    return True


for _name in ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http"):
    logging.getLogger(_name).addFilter(_without_secrets)
