"""A client for OpenEnv: discovery over HTTP, and one websocket for each session."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from aiohttp import WSMessage, WSMsgType

from pentagym.core import jsonio, secrets
from pentagym.core.errors import Crash, Failure, InputError, RunError, describe
from pentagym.models.endpoint.address import Address
from pentagym.system.clock import queued

MAX_FRAME_BYTES = 100 << 20  # as in OpenEnv's own client

_READ_AHEAD = 8
_CLOSING_SECONDS = 2.0
_FIRST_PAUSE, _MAX_PAUSE = 0.02, 1.0
_DISCOVERY_SECONDS = 300.0  # counting a split can mean that the server downloads it
_ABSENT = (400, 404, 405, 426, 501)  # a bare websocket server gives 400 or 426 for any other page


class Response(NamedTuple):
    type: str
    data: dict[str, Any]

    @property
    def error(self) -> str | None:
        return str(self.data.get("code")) if self.type == "error" else None


class Connection:
    """One session. It never reconnects, as a new socket would be a new, unreset environment."""

    def __init__(
        self, socket: aiohttp.ClientWebSocketResponse, address: Address, seconds: float
    ) -> None:
        self._socket, self._address, self._seconds = socket, address, seconds
        self._frames = Frames(socket)

    async def request(self, kind: str, data: dict[str, Any] | None) -> Response:
        message = {"type": kind} | ({} if data is None else {"data": data})
        try:
            async with asyncio.timeout(self._seconds):
                # If it has hung up, what it sent before that is the better explanation.
                with suppress(aiohttp.ClientError, ConnectionError):
                    await self._socket.send_str(jsonio.dumps(message).decode())
                frame = await self._frames.next()
        except TimeoutError:
            raise self.failure(
                f"took over {self._seconds:g} s (--tool-timeout).", crash=True
            ) from None
        if frame is None:
            raise self.failure("closed the connection.")
        # Hidden here, since a secret that the model has seen would be stored as its token ids.
        with suppress(ValueError):
            raw = secrets.redact(frame.encode() if isinstance(frame, str) else frame)
            match jsonio.loads_exact(raw):
                case {"type": str(kind), "data": dict(data)}:
                    return Response(kind, data)
        raise self.failure("sent something that is not an OpenEnv message.")

    async def rpc(self, method: str) -> Response:
        return await self.request(
            "mcp", {"jsonrpc": "2.0", "id": 1, "method": method, "params": {}}
        )

    async def state(self) -> dict[str, Any]:
        answer = await self.request("state", None)
        return {} if answer.error else answer.data

    def failure(self, what: str, quoted: object = "", *, crash: bool = False) -> Failure:
        detail = self._address.quote(str(quoted))
        kind = Crash if crash else Failure
        return kind(f"The OpenEnv server at {self._address.base_url} {what} {detail}".strip())

    async def close(self) -> None:
        try:
            with suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await self._socket.send_str('{"type":"close"}')
                    # It hangs up once the slot is free, so the next rollout is not rejected.
                    await self._frames.next()
                    await self._socket.close()
        finally:
            self._frames.reading.cancel()


class Server:
    """Opens sessions. OpenEnv rejects those over its limit, so rollouts queue here instead."""

    hint = ""
    """What may explain a failed reset."""

    def __init__(self, address: Address, max_wait: float) -> None:
        self.address, self.max_wait = address, max_wait
        self._queue: _WaitQueue | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Server, (self.address, self.max_wait)

    async def ready(self) -> None:
        """Called before each session, for a server that is ours to keep running."""

    @asynccontextmanager
    async def session(self, seconds: float) -> AsyncIterator[Connection]:
        """Wait for a free session. `seconds` is the timeout for each response."""
        await self.ready()
        if self._queue is None or self._queue.loop is not asyncio.get_running_loop():
            self._queue = _WaitQueue()
        queue = self._queue
        async with aiohttp.ClientSession(headers=self.address.headers) as http:
            connection = None if queue.first.locked() else await self._try_session(http, seconds)
            connection = connection or await self._wait(queue, http, seconds)
            async with AsyncExitStack() as stack:
                stack.enter_context(queue.holding())
                stack.push_async_callback(connection.close)
                yield connection

    async def _wait(
        self, queue: "_WaitQueue", http: aiohttp.ClientSession, seconds: float
    ) -> Connection:
        """Only the head of the queue polls, so a long queue puts no load on the server."""
        arrived, pause = queue.loop.time(), _FIRST_PAUSE
        with queued():
            async with queue.first:
                while True:
                    queue.freed.clear()
                    if connection := await self._try_session(http, seconds):
                        return connection
                    if queue.blocked_for(arrived) > self.max_wait:
                        raise Failure(
                            f"The OpenEnv server at {self.address.base_url} had no free session "
                            f"for {self.max_wait:g} s (--arg wait=SECONDS)."
                        )
                    with suppress(TimeoutError):
                        await asyncio.wait_for(queue.freed.wait(), pause)
                    pause = min(2 * pause, _MAX_PAUSE)

    async def _try_session(self, http: aiohttp.ClientSession, seconds: float) -> Connection | None:
        """None if the server is full, which it says only after it has accepted the socket."""
        connection = Connection(await self._connect(http, seconds), self.address, seconds)
        async with AsyncExitStack() as unless_admitted:
            unless_admitted.push_async_callback(connection.close)
            answer = await connection.rpc("ping")  # any answer will do, and this runs no code
            if answer.error == "CAPACITY_REACHED":
                return None
            if answer.error in ("FACTORY_ERROR", "SESSION_ERROR"):
                raise connection.failure("could not start a session:", answer.data.get("message"))
            unless_admitted.pop_all()
        return connection

    async def _connect(
        self, http: aiohttp.ClientSession, seconds: float
    ) -> aiohttp.ClientWebSocketResponse:
        try:
            async with asyncio.timeout(seconds):
                return await http.ws_connect(
                    self.address.url("/ws"),
                    proxy=self.address.proxy(),
                    max_msg_size=MAX_FRAME_BYTES,
                )
        except (aiohttp.ClientError, OSError) as error:
            cause = self.address.quote(describe(error))
            raise Failure(
                f"Cannot connect to the OpenEnv server at {self.address.base_url}: {cause}"
            ) from None


class Frames:
    """Reads a websocket continuously, since aiohttp answers pings only while it is being read.

    OpenEnv hangs up when a ping goes unanswered for 20 s, which a model or a tool can outlast.
    """

    def __init__(self, socket: AsyncIterable[WSMessage]) -> None:
        self._queue: asyncio.Queue[str | bytes | None] = asyncio.Queue(_READ_AHEAD)
        self.reading = asyncio.create_task(self._read(socket))

    async def next(self) -> str | bytes | None:
        """None once the other side has gone."""
        if self.reading.done() and self._queue.empty():
            return None
        return await self._queue.get()

    async def _read(self, socket: AsyncIterable[WSMessage]) -> None:
        with suppress(OSError):  # from answering a ping just as the other side goes
            async for frame in socket:
                if frame.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
                    break
                await self._queue.put(frame.data)
        await self._queue.put(None)


class _WaitQueue:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.first = asyncio.Lock()
        self.freed = asyncio.Event()
        self._held = 0
        self._last_freed = self.loop.time()

    @contextmanager
    def holding(self) -> Iterator[None]:
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
            self._last_freed = self.loop.time()
            self.freed.set()

    def blocked_for(self, arrived: float) -> float:
        """Waiting behind our own rollouts does not count, as they are sure to end."""
        return 0.0 if self._held else self.loop.time() - max(arrived, self._last_freed)


class Split(NamedTuple):
    name: str
    for_training: bool
    size: int


class ServerInfo(NamedTuple):
    action: dict[str, Any]
    splits: list[Split]
    """Empty if the server has no task API."""


async def discover(address: Address, *, with_tasks: bool) -> ServerInfo:
    timeout = aiohttp.ClientTimeout(total=_DISCOVERY_SECONDS, connect=30)
    async with aiohttp.ClientSession(headers=address.headers, timeout=timeout) as http:
        match await _get(http, address, "/schema"):
            case {"action": dict(action)}:
                return ServerInfo(action, await _splits(http, address) if with_tasks else [])
    raise InputError(
        f"{address.base_url} is not an OpenEnv server: it has no action in /schema. Those that "
        "have only HTTP's /reset and /step are not supported."
    )


async def _splits(http: aiohttp.ClientSession, address: Address) -> list[Split]:
    names = await _get(http, address, "/list_environments")
    if not (isinstance(names, list) and names):
        return []
    path, found = f"/{quote(str(names[0]), safe='')}", []
    listed = await _get(http, address, f"{path}/splits")
    for split in listed if isinstance(listed, list) else []:
        name = split.get("name") if isinstance(split, dict) else None
        if not name or (size := await _size(http, address, path, name)) is None:
            raise RunError(
                f"{address.base_url} lists a split, but does not count its tasks. To use seeds "
                "instead, pass --arg seeds=N."
            )
        found.append(Split(str(name), split.get("type") == "train", size))
    return [split for split in found if split.size > 0]


async def _size(http: aiohttp.ClientSession, address: Address, path: str, name: Any) -> int | None:
    """Each method of the task API is optional."""
    match await _get(http, address, f"{path}/num_tasks", {"split": name}):
        case {"num_tasks": int(size)}:
            return size
    match await _get(http, address, f"{path}/tasks", {"split": name}):
        case {"tasks": list(tasks)}:
            return len(tasks)
    return None


async def _get(
    http: aiohttp.ClientSession, address: Address, path: str, body: dict[str, Any] | None = None
) -> Any:
    """None if there is no such page."""
    method, server = "GET" if body is None else "POST", f"OpenEnv server at {address.base_url}"
    try:
        async with http.request(
            method, address.url(path), json=body, proxy=address.proxy()
        ) as response:
            status, content = response.status, await response.read()
    except (aiohttp.ClientError, OSError) as error:
        raise RunError(f"Cannot reach the {server}: {address.quote(describe(error))}") from None
    if status in (401, 403):
        raise InputError(
            f"The {server} refused the request (HTTP {status}). If it needs a token, put that in "
            "an environment variable and pass --arg key_env=NAME."
        )
    if status >= 400 and status not in _ABSENT:
        detail = address.quote(content.decode(errors="replace"))
        raise RunError(f"The {server} answered {path} with HTTP {status}: {detail}")
    with suppress(ValueError):
        return jsonio.loads(content) if status == 200 else None
    return None
