"""Reading a websocket, for the client and the server alike."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress

from aiohttp import WSMessage, WSMsgType

_READ_AHEAD = 8


class Frames:
    """Reads all the time, since aiohttp answers pings only while it is being read.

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
