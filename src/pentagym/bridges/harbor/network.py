"""Carry connections out of a sandbox that has no network, and between two sandboxes.

The tests share the policy's loopback, where its servers listen. They reach other hosts through an
HTTP proxy that wants a password, so the policy's processes cannot use it, and we learn of each
download that fails. To read a status that comes over TLS, it stands in for the host: see `tls`.
"""

import asyncio
import base64
import ipaddress
import re
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from fnmatch import fnmatch
from secrets import compare_digest, token_hex
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from pentagym.bridges.harbor import tls
from pentagym.core.errors import SandboxFailure
from pentagym.sandbox.rooted import RootedSandbox
from pentagym.system import threads

PRIVATE_NAME = re.compile(r"[\w-]*|[\w.-]*\.(invalid|test|example|local|localhost)")
"""A name that no host on the internet has."""

_CHUNK_BYTES = 2**16
_CONNECT_SECONDS = 30.0
_ENDING_SECONDS = 0.5
_MAX_CONNECTIONS = 128
_LOCAL = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "sandbox")

_HOP_HEADER = re.compile(rb"(proxy-[\w-]+|connection|keep-alive):", re.IGNORECASE)
_LENGTH = re.compile(rb"^content-length: *(\d{1,15})\r", re.IGNORECASE | re.MULTILINE)
_SERVER_ERROR = re.compile(rb"HTTP/1\.. (5\d\d|429|40[78])")
_STATUS = re.compile(rb"HTTP/1\.. \d\d\d")
_CONNECTED = b"HTTP/1.1 200 Connected\r\n\r\n"
_TLS_ALERT = b"\x15\x03"
# As pip, apt, uv and npm report it. It tells of tunnels that we cannot read.
_FAILED_DOWNLOAD = re.compile(
    r"(could not|failed to) (fetch|download)|max retries exceeded|error sending request"
    r"|http error (5\d\d|429)|npm (err!|error) (network|5\d\d)",
    re.IGNORECASE,
)
_FAILED_CONNECTION = re.compile(
    r"network is unreachable|no route to host|could not resolve|failure in name resolution"
    r"|name or service not known|connection timed out|EAI_AGAIN|ENOTFOUND|ENETUNREACH|ETIMEDOUT",
    re.IGNORECASE,
)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


def printed_failure(output: str) -> str | None:
    """For a client that does not use the proxy: a failed download, as its output tells."""
    lines = (line.strip() for line in output.splitlines())
    told = (
        line for line in lines if _FAILED_DOWNLOAD.search(line) or _FAILED_CONNECTION.search(line)
    )
    return next((f"a host ({line:.200})" for line in told), None)


class Proxy:
    """An HTTP proxy for one sandbox.

    Args:
        allowed: The task's own list of hosts, if it has one.
        closed: Why none is open.
        unread: For clients that have `tls.trust_files`: the hosts whose TLS is only passed on.
            It gains those whose clients did not accept our certificate.
    """

    def __init__(
        self,
        allowed: Iterable[str] | None = None,
        closed: str | None = None,
        unread: set[str] | None = None,
    ) -> None:
        self._unread = unread
        self._accepted: dict[str, bool] = {}
        self.closed = closed
        self.variables: dict[str, str] = {}
        self._allowed = None if allowed is None else list(allowed)
        self._password = token_hex(16)
        self._failures: list[str] = []
        self._reached: dict[str, float] = {}
        """When a connection to each host last ended."""

    @asynccontextmanager
    async def serving(self, sandbox: RootedSandbox, local: Iterable[str]) -> AsyncIterator[None]:
        """Sets `variables`. The `local` names are reached directly."""
        listener = await listen_in(sandbox, "127.0.0.1", 0)
        url = f"http://task:{self._password}@127.0.0.1:{listener.getsockname()[1]}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join([*_LOCAL, *local])}
        self.variables = lower | {name.upper(): value for name, value in lower.items()}
        self.variables["NODE_USE_ENV_PROXY"] = "1"
        async with serving(listener, self._handle):
            yield

    def failure(self, output: str = "") -> str | None:
        """The first download that failed, as we saw it or as the client's `output` tells."""
        for host in (host for host, accepted in self._accepted.items() if not accepted):
            self._note_refusal(host)
        lines = filter(_FAILED_DOWNLOAD.search, output.splitlines())
        told = (line.strip()[:200] for line in lines if any(h in line for h in self._reached))
        return next(iter(self._failures), None) or next(told, None)

    def interrupted(self, ended: float) -> str | None:
        """A host that the client was still connected to when it was ended, at that time."""
        hosts = (host for host, last in self._reached.items() if last > ended - _ENDING_SECONDS)
        return next((f"{host} in time" for host in hosts), None)

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = await reader.readuntil(b"\r\n\r\n")
        first, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
        if not self._is_authorized(headers):
            return await _reply(writer, "407 Password required\r\nProxy-Authenticate: Basic")
        method, target, version = first.decode("latin-1").split()
        tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if tunnel else target)
        host = url.hostname or ""
        if self._allowed is not None and not any(_matches(host, each) for each in self._allowed):
            return await _reply(writer, "403 The task does not allow this host")
        try:
            upstream = _upstream(url)
            if tunnel:
                (far_reader, far_writer), secured = await self._tunnel(url, upstream)
            else:
                (far_reader, far_writer), secured = await self._connect(url, upstream), False
        except OSError as error:
            if not PRIVATE_NAME.fullmatch(host):  # a test may want such a name to fail
                self._failures.append(f"{host}: {error.strerror or str(error) or 'no answer'}")
            return await _reply(writer, "502 The host cannot be reached")
        try:
            if secured:
                far_writer.write(await self._stand_in(host, reader, writer))
            elif tunnel:
                writer.write(_CONNECTED)
            else:
                path = url._replace(scheme="", netloc="").geturl() or "/"
                line = f"{method} {target if upstream else path} {version}"
                far_writer.write(_head(line, headers, upstream, tunnel=False))
            length = None if tunnel or b"chunked" in head.lower() else _body_length(head)
            sending = asyncio.create_task(self._send(reader, far_writer, host, length))
            try:
                await self._receive(far_reader, writer, host, sending)
            finally:
                sending.cancel()
        finally:
            self._reached[host] = time.monotonic()
            far_writer.close()

    def _note_refusal(self, host: str) -> None:
        assert self._unread is not None
        self._unread.add(host)
        self._failures.append(
            f"{host}: the client refused the proxy's certificate, so later rollouts get the host's"
        )

    def _is_authorized(self, headers: list[bytes]) -> bool:
        wanted = base64.b64encode(f"task:{self._password}".encode())
        given = (h.split()[-1] for h in headers if h.lower().startswith(b"proxy-authorization:"))
        return compare_digest(next(given, b""), wanted)

    async def _connect(self, url: SplitResult, upstream: SplitResult | None) -> Streams:
        if self.closed:
            raise OSError(self.closed)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        async with asyncio.timeout(_CONNECT_SECONDS):
            if upstream is not None:
                return await asyncio.open_connection(upstream.hostname, upstream.port or 80)
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            error = OSError("it is an address of this machine or of its link")
            for address in filter(is_outside, (str(each[4][0]) for each in found)):
                try:
                    return await asyncio.open_connection(address, port)
                except OSError as refused:
                    error = refused
            raise error

    async def _tunnel(self, url: SplitResult, upstream: SplitResult | None) -> tuple[Streams, bool]:
        """Also says whether we speak TLS with the host ourselves."""
        host = url.hostname or ""
        if self._unread is not None and host not in self._unread:
            context = await threads.call(tls.as_client)
            reader, writer = await self._open_tunnel(url, upstream)
            try:
                await writer.start_tls(
                    context, server_hostname=host, ssl_handshake_timeout=_CONNECT_SECONDS
                )
                return (reader, writer), True
            except OSError as error:  # it may speak another protocol, or the client may not mind
                writer.close()
                if isinstance(error, ssl.SSLCertVerificationError):
                    self._failures.append(f"{host}: its certificate: {error.verify_message}")
        return await self._open_tunnel(url, upstream), False

    async def _open_tunnel(self, url: SplitResult, upstream: SplitResult | None) -> Streams:
        reader, writer = await self._connect(url, upstream)
        if upstream is not None:
            host = f"Host: {url.netloc}".encode("latin-1")
            writer.write(_head(f"CONNECT {url.netloc} HTTP/1.1", [host], upstream, tunnel=True))
            status = b"nothing"
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _CONNECT_SECONDS)
                status = b"HTTP " + head[9:12]
            if status != b"HTTP 200":
                writer.close()
                raise OSError(f"your proxy answered {status.decode('latin-1')}")
        return reader, writer

    async def _stand_in(
        self, host: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> bytes:
        """Returns the start of the request. Some clients hang up only after the handshake."""
        context = await threads.call(tls.as_host, host)
        self._accepted.setdefault(host, False)
        writer.write(_CONNECTED)
        try:
            await writer.start_tls(context)
        except ssl.SSLError:
            self._note_refusal(host)
            raise
        if not (start := await reader.read(_CHUNK_BYTES)):
            raise EOFError
        self._accepted[host] = True
        return start

    async def _send(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        host: str,
        left: int | None,
    ) -> None:
        """With `left`, only that many bytes: a second request would show the host our password."""
        with suppress(OSError):
            while data := await reader.read(_CHUNK_BYTES):
                if data.startswith(_TLS_ALERT) and len(data) == 7 and data[5] == 2:
                    self._failures.append(f"{host}: its certificate or TLS was not accepted")
                writer.write(data[:left])
                left = left and max(left - len(data), 0)
                await writer.drain()
        writer.close()

    async def _receive(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        host: str,
        sending: asyncio.Task[None],
    ) -> None:
        """Clients wait for one reply before they ask again, so each starts a read of its own."""
        answered, promised, got = False, 0, 0
        while data := await _read(reader):
            answered, got = True, got + len(data)
            if status := _SERVER_ERROR.match(data):
                self._failures.append(f"{host}: HTTP {status[1].decode()}")
            if _STATUS.match(data):
                head, _, body = data.partition(b"\r\n\r\n")
                promised, got = _body_length(head + b"\r"), len(body)
            with suppress(RuntimeError):  # uvloop's error for a closed connection
                writer.write(data)
                await writer.drain()
        # A reply to HEAD has a length and no body.
        if not sending.done() and (not answered or 0 < got < promised):
            self._failures.append(f"{host}: it hung up before the end of its reply")


def is_outside(address: str) -> bool:
    """A container cannot reach its host's loopback either, and a link may hold cloud keys."""
    found = ipaddress.ip_address(address)
    if isinstance(found, ipaddress.IPv6Address):
        found = found.ipv4_mapped or found
    return not (found.is_loopback or found.is_link_local or found.is_unspecified)


async def listen_in(sandbox: RootedSandbox, address: str, port: int) -> socket.socket:
    listener = await sandbox.new_socket()
    try:
        listener.bind((address, port))
    except OSError as error:
        listener.close()
        raise SandboxFailure(f"Cannot listen on port {port}: {error.strerror}.") from None
    return listener


def forwarding_to(sandbox: RootedSandbox, port: int) -> Handler:
    """Joins each connection to a port of the sandbox's loopback."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with await sandbox.new_socket() as far:
            await asyncio.get_running_loop().sock_connect(far, ("127.0.0.1", port))
            far_reader, far_writer = await asyncio.open_connection(sock=far.dup())
        try:
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        finally:
            far_writer.close()

    return handle


@asynccontextmanager
async def serving(listener: socket.socket, handle: Handler) -> AsyncIterator[None]:
    """Leaving the block ends every connection."""
    running: set[asyncio.Task[None]] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        broken = (OSError, EOFError, ValueError, asyncio.LimitOverrunError, SandboxFailure)
        with suppress(*broken):
            await handle(reader, writer)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(running) >= _MAX_CONNECTIONS:  # they use our descriptors, not the sandbox's
            writer.close()
            return
        running.add(task := asyncio.create_task(serve(reader, writer)))
        task.add_done_callback(running.discard)
        task.add_done_callback(lambda _: writer.close())

    start = asyncio.start_unix_server if listener.family == socket.AF_UNIX else asyncio.start_server
    server = await start(accept, sock=listener)
    try:
        yield
    finally:
        server.close()
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _read(reader: asyncio.StreamReader) -> bytes:
    with suppress(OSError):
        return await reader.read(_CHUNK_BYTES)
    return b""


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, RuntimeError):  # uvloop's error for a closed connection
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
        writer.write_eof()


async def _reply(writer: asyncio.StreamWriter, status: str) -> None:
    writer.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
    await writer.drain()


def _matches(host: str, allowed: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(allowed, strict=False)
    except ValueError:
        return fnmatch(host, allowed.lower())


def _upstream(url: SplitResult) -> SplitResult | None:
    """The user's own proxy, if it applies."""
    proxy = getproxies_environment().get(url.scheme)
    if not proxy or proxy_bypass(url.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _head(line: str, headers: list[bytes], upstream: SplitResult | None, *, tunnel: bool) -> bytes:
    kept = [header for header in headers if not _HOP_HEADER.match(header)]
    kept += [] if tunnel else [b"Connection: close"]
    if upstream is not None and upstream.username:
        login = f"{unquote(upstream.username)}:{unquote(upstream.password or '')}"
        kept.append(b"Proxy-Authorization: Basic " + base64.b64encode(login.encode()))
    return b"\r\n".join([line.encode("latin-1"), *kept, b"", b""])


def _body_length(head: bytes) -> int:
    return int(found[1]) if (found := _LENGTH.search(head)) else 0
