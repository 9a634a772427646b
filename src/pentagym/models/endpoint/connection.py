"""Single HTTP exchanges with one server. Importing this imports aiohttp, which is slow."""

import asyncio
import errno
import os
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import aiohttp
from aiohttp.client_reqrep import ConnectionKey
from multidict import CIMultiDict
from yarl import URL

from pentagym.core import jsonio, secrets
from pentagym.core.errors import describe
from pentagym.models.endpoint import errors
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.errors import CallError, Kind
from pentagym.models.protocols import HttpRequest, HttpResponse
from pentagym.system.clock import TimeLimit

T = TypeVar("T")
_Reply = tuple[int, Mapping[str, str], bytes]

MAX_RESPONSE_BYTES = 32 << 20
MAX_STREAM_BYTES = 512 << 20
PING_TIMEOUT = 30.0

_NO_TIMEOUT = aiohttp.ClientTimeout()  # `send` sets a cheaper one
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_HEADERS_FOR_AGENTS = re.compile(
    r"content-(type|disposition)|retry-after(-ms)?|x-should-retry|(x-)?request-id"
    r"|(x-ratelimit|x-codex|anthropic|openai)-.*"
)


class _FixedRequest(aiohttp.ClientRequest):
    @cached_property
    def connection_key(self) -> ConnectionKey:
        return super().connection_key


class Connection:
    def __init__(self, address: Address, path: str, timeout: float) -> None:
        self.address = address
        self._url = URL(address.url(path))
        self._headers = CIMultiDict(address.headers)
        self._timeout = timeout
        self._proxy = address.proxy()
        self._connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_NO_TIMEOUT,
        )

    async def post(self, body: bytes, read: Callable[[Any], T]) -> T:
        """POST, and parse the JSON with `read`. Raises CallError, also for `read`'s ValueError."""
        return self.parse(await self.send(body), read)

    def parse(self, data: bytes, read: Callable[[Any], T]) -> T:
        problem = "the response is not JSON"
        try:
            raw = jsonio.loads(data)
            problem = ""
            return read(raw)
        except ValueError as error:
            raise errors.from_unusable(self.address, problem or str(error), data) from None

    async def send(self, body: bytes | None) -> bytes:
        """The reply to a POST, or without a body to a GET. Raises CallError."""
        try:
            async with TimeLimit(self._timeout):
                status, headers, data = await (
                    self._direct(body)
                    if body and self._proxy is None
                    else self._through_session(body)
                )
        except _BROKEN as error:
            raise self._explain(error) from None
        if status != 200:
            raise errors.from_status(self.address, status, headers, data)
        return data

    async def exchange(
        self,
        request: HttpRequest,
        write: Callable[[HttpResponse, bytes], Awaitable[None]],
        *,
        any_type: bool = False,
    ) -> HttpResponse:
        """Send an agent's request. Raises CallError if there is no response, or a redirect.

        An event stream goes to `write` in whole lines, and with `any_type` so does any body but an
        error's, in pieces. Only silence counts against the time limit, as a stream may be long.
        """
        headers = self._headers.copy()
        headers.update(request.headers)
        limit = aiohttp.ClientTimeout(connect=self._timeout, sock_read=self._timeout)
        try:
            async with self._session.request(
                request.method,
                URL(self.address.url(request.path, request.query)),
                data=aiohttp.BytesPayload(request.body) if request.body else None,
                headers=headers,
                allow_redirects=False,
                proxy=self._proxy,
                timeout=limit,
            ) as response:
                return await self._receive(response, write, any_type)
        except _BROKEN as error:
            raise self._explain(error) from None

    def error_of(self, response: HttpResponse) -> CallError:
        headers = CIMultiDict(response.headers)
        return errors.from_status(self.address, response.status, headers, response.body)

    async def ping(self) -> bool:
        """Whether anything reacts. Not every server has this route, so any reaction will do."""
        try:
            async with self._session.get(
                self.address.url("/models"),
                headers=self.address.headers,
                allow_redirects=False,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(total=PING_TIMEOUT),
            ):
                return True
        except (aiohttp.ClientError, OSError) as error:
            return isinstance(error, aiohttp.ServerDisconnectedError) or _out_of_files(error)

    async def close(self) -> None:
        await self._session.close()

    async def _direct(self, body: bytes) -> _Reply:
        """A POST on aiohttp's pool and parser. Its session would build the same request each time,
        which takes a quarter of a fast rollout.
        """
        request, head = self._post
        connection = await self._connector.connect(request, [], _NO_TIMEOUT)
        try:
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None or transport.is_closing():
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True)
            transport.write(b"%b%d\r\n\r\n%b" % (head, len(body), body))
            message, payload = await protocol.read()
            while 100 <= message.code < 200 and message.code != 101:  # such as 103 Early Hints
                message, payload = await protocol.read()
            data = await read_bounded(payload)
        except BaseException:
            connection.close()
            raise
        if transport.get_write_buffer_size():  # it replied before it had read the request
            connection.close()
        connection.release()
        return message.code, message.headers, data

    @cached_property
    def _post(self) -> tuple[aiohttp.ClientRequest, bytes]:
        """Every POST's request, and its bytes up to the value of Content-Length."""
        loop = asyncio.get_running_loop()
        request = _FixedRequest("POST", self._url, headers=self._headers, loop=loop)
        request.headers.popall("Content-Length", None)
        lines = [f"POST {self._url.raw_path_qs} HTTP/1.1", *map(": ".join, request.headers.items())]
        return request, "\r\n".join([*lines, "Content-Length: "]).encode()

    async def _through_session(self, body: bytes | None) -> _Reply:
        async with self._session.request(
            "GET" if body is None else "POST",
            self._url,
            data=None if body is None else aiohttp.BytesPayload(body),
            # Not the session's default headers, which aiohttp would also show to a proxy.
            headers=self._headers,
            allow_redirects=False,
            proxy=self._proxy,
        ) as response:
            return response.status, response.headers, await read_bounded(response.content)

    async def _receive(
        self,
        response: aiohttp.ClientResponse,
        write: Callable[[HttpResponse, bytes], Awaitable[None]],
        any_type: bool,
    ) -> HttpResponse:
        if 300 <= (status := response.status) < 400:
            raise errors.from_status(self.address, status, response.headers, b"")
        named = ((name.lower(), value) for name, value in response.headers.items())
        passed = {n: secrets.redact_text(v) for n, v in named if _HEADERS_FOR_AGENTS.fullmatch(n)}
        head = HttpResponse(status, passed, b"")
        if status >= 400:
            text = (await read_bounded(response.content)).decode(errors="replace")
            return replace(head, body=self.address.redact(text).encode())
        events = response.content_type == "text/event-stream"
        if not (events or any_type):
            return replace(head, body=await read_bounded(response.content))
        async for data in _lines(response.content) if events else response.content.iter_any():
            await write(head, data)
        return head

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
        elif isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
            cause = f"the reply is not HTTP ({error.message})"
        else:
            cause = f"the connection broke ({describe(error)})"
        return CallError(Kind.TRANSIENT, self.address.quote(cause))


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


async def _lines(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """All the whole lines that have arrived. A key that was cut in two could not be redacted."""
    begun, size = bytearray(), 0
    async for data in stream.iter_any():
        if (size := size + len(data)) > MAX_STREAM_BYTES:
            raise CallError(Kind.COSTLY, f"the stream is longer than {MAX_STREAM_BYTES:,} bytes")
        if end := data.rfind(b"\n") + 1:
            yield bytes(begun) + data[:end]
            begun.clear()
        begun += data[end:]
    if begun:
        yield bytes(begun)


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
