"""Single HTTP exchanges with one server. Importing this imports aiohttp, which is slow."""

import errno
import os
import ssl
from collections.abc import Callable
from typing import Any, TypeVar

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from pentagym.core import jsonio
from pentagym.core.errors import describe
from pentagym.models.endpoint import errors
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.errors import CallError, Kind
from pentagym.system.clock import TimeLimit

T = TypeVar("T")

MAX_RESPONSE_BYTES = 32 << 20
PING_TIMEOUT = 30.0


class Connection:
    def __init__(self, address: Address, path: str, timeout: float) -> None:
        self._address = address
        self._url = URL(address.url(path))
        self._headers = CIMultiDict(address.headers)
        self._timeout = timeout
        self._proxy = address.proxy()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # none: `send` sets a cheaper one
        )

    async def post(self, body: bytes, read: Callable[[Any], T]) -> T:
        """POST, and parse the JSON with `read`. Raises CallError, also for `read`'s ValueError."""
        data = await self.send(body)
        problem = "the response is not JSON"
        try:
            raw = jsonio.loads(data)
            problem = ""
            return read(raw)
        except ValueError as error:
            raise errors.from_unusable(self._address, problem or str(error), data) from None

    async def send(self, body: bytes | None) -> bytes:
        """The reply to a POST, or without a body to a GET. Raises CallError."""
        try:
            async with (
                TimeLimit(self._timeout),
                self._session.request(
                    "GET" if body is None else "POST",
                    self._url,
                    data=None if body is None else aiohttp.BytesPayload(body),
                    # Not the session's default headers, which aiohttp would also show to a proxy.
                    headers=self._headers,
                    allow_redirects=False,
                    proxy=self._proxy,
                ) as response,
            ):
                data = await read_bounded(response.content)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self._explain(error) from None
        if response.status != 200:
            raise errors.from_status(self._address, response.status, response.headers, data)
        return data

    async def ping(self) -> bool:
        """Whether anything reacts. Not every server has this route, so any reaction will do."""
        try:
            async with self._session.get(
                self._address.url("/models"),
                headers=self._address.headers,
                allow_redirects=False,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(total=PING_TIMEOUT),
            ):
                return True
        except (aiohttp.ClientError, OSError) as error:
            return isinstance(error, aiohttp.ServerDisconnectedError) or _out_of_files(error)

    async def close(self) -> None:
        await self._session.close()

    def _explain(self, error: Exception) -> CallError:
        if isinstance(error, TimeoutError):
            return CallError(Kind.COSTLY, f"no reply within the time limit of {self._timeout:g} s")
        if _out_of_files(error):
            return CallError(Kind.BUSY, "this process has too many open files (see ulimit -n)")
        if isinstance(error, aiohttp.ClientConnectorError):
            through = " through HTTPS_PROXY" if self._proxy else ""
            cause = f"cannot connect{through} ({_explain_connect(error)})"
        elif isinstance(error, aiohttp.ClientHttpProxyError):
            cause = f"HTTPS_PROXY answered HTTP {error.status}"
        elif isinstance(error, aiohttp.InvalidURL):
            cause = "the base URL or HTTPS_PROXY is malformed"
        elif isinstance(error, aiohttp.ClientResponseError):
            cause = f"the reply is not HTTP ({error.message})"
        else:
            cause = f"the connection broke ({describe(error)})"
        return CallError(Kind.TRANSIENT, self._address.quote(cause))


async def read_bounded(stream: aiohttp.StreamReader) -> bytes:
    chunks, size = [], 0
    while not stream.at_eof():
        chunks.append(await stream.readany())
        size += len(chunks[-1])
        if size > MAX_RESPONSE_BYTES:
            raise CallError(
                Kind.COSTLY, f"the response is larger than {MAX_RESPONSE_BYTES:,} bytes"
            )
    return b"".join(chunks)


def _out_of_files(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def _explain_connect(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"TLS: {error.certificate_error}"
    cause = error.os_error
    if isinstance(cause, ssl.SSLError):
        return f"TLS: {cause}"
    if cause.errno and cause.errno in errno.errorcode:
        return os.strerror(cause.errno)  # asyncio's own wording is only "Connect call failed".
    return cause.strerror or describe(cause)
