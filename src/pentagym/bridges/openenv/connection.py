"""One session on an OpenEnv server, which is one websocket."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple

import aiohttp

from pentagym.bridges.openenv.frames import Frames
from pentagym.core import jsonio, secrets
from pentagym.core.clock import queued
from pentagym.core.errors import Crash, Failure, describe
from pentagym.models.address import Address

MAX_FRAME_BYTES = 100 << 20  # as in OpenEnv's own client

_CLOSING_SECONDS = 2.0
_FIRST_RETRY, _LAST_RETRY = 0.02, 1.0


class Answer(NamedTuple):
    type: str
    data: dict[str, Any]

    @property
    def error(self) -> str | None:
        return str(self.data.get("code")) if self.type == "error" else None


class Connection:
    """It never reconnects: a new socket would be a new environment, which nobody has reset."""

    def __init__(
        self, socket: aiohttp.ClientWebSocketResponse, address: Address, seconds: float
    ) -> None:
        self._socket, self._address, self._seconds = socket, address, seconds
        self._frames = Frames(socket)

    async def ask(self, kind: str, data: dict[str, Any]) -> Answer:
        try:
            async with asyncio.timeout(self._seconds):
                # If it has hung up, what it said before that is the better explanation.
                with suppress(aiohttp.ClientError, ConnectionError):
                    await self._socket.send_str(jsonio.dumps({"type": kind, "data": data}).decode())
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
                    return Answer(kind, data)
        raise self.failure("sent something that is not an OpenEnv message.")

    async def rpc(self, method: str) -> Answer:
        return await self.ask("mcp", {"jsonrpc": "2.0", "id": 1, "method": method, "params": {}})

    def failure(self, what: str, quoted: object = "", *, crash: bool = False) -> Failure:
        said = self._address.quote(str(quoted))
        kind = Crash if crash else Failure
        return kind(f"The OpenEnv server at {self._address.base_url} {what} {said}".strip())

    async def close(self) -> None:
        try:
            with suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await self._socket.send_str('{"type":"close"}')
                    # It hangs up once the place is free, so the next rollout is not turned away.
                    await self._frames.next()
                    await self._socket.close()
        finally:
            self._frames.reading.cancel()


class Server:
    """Gives out sessions. OpenEnv turns away those over its limit, so the queue is kept here."""

    # With no __dict__, these stay out of the run's digest: a new token or port is the same server.
    __slots__ = ("_queue", "address", "patience")

    def __init__(self, address: Address, patience: float) -> None:
        self.address, self.patience = address, patience
        self._queue: _Queue | None = None

    def __reduce__(self) -> tuple[type, tuple[Address, float]]:
        return Server, (self.address, self.patience)

    @asynccontextmanager
    async def session(self, seconds: float) -> AsyncIterator[Connection]:
        """`seconds` is the limit for each answer."""
        if self._queue is None or self._queue.loop is not asyncio.get_running_loop():
            self._queue = _Queue()
        queue = self._queue
        async with aiohttp.ClientSession(headers=self.address.headers) as http:
            connection = None if queue.turn.locked() else await self._try(http, seconds)
            connection = connection or await self._wait(queue, http, seconds)
            async with AsyncExitStack() as stack:
                stack.enter_context(queue.holding())
                stack.push_async_callback(connection.close)
                yield connection

    async def _wait(
        self, queue: "_Queue", http: aiohttp.ClientSession, seconds: float
    ) -> Connection:
        """Only the first in the queue knocks, so a long queue puts no load on the server."""
        arrived, pause = queue.loop.time(), _FIRST_RETRY
        with queued():
            async with queue.turn:
                while True:
                    queue.freed.clear()
                    if connection := await self._try(http, seconds):
                        return connection
                    if queue.shut_out_for(arrived) > self.patience:
                        raise Failure(
                            f"The OpenEnv server at {self.address.base_url} had no free session "
                            f"for {self.patience:g} s (--arg wait=SECONDS)."
                        )
                    with suppress(TimeoutError):
                        await asyncio.wait_for(queue.freed.wait(), pause)
                    pause = min(2 * pause, _LAST_RETRY)

    async def _try(self, http: aiohttp.ClientSession, seconds: float) -> Connection | None:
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


class _Queue:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.turn = asyncio.Lock()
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

    def shut_out_for(self, arrived: float) -> float:
        """Waiting behind our own rollouts does not count, as they are sure to end."""
        return 0.0 if self._held else self.loop.time() - max(arrived, self._last_freed)
