"""Offer Unix sockets on loopback ports, for a program that can only be given a URL."""

import asyncio
import os
from contextlib import suppress
from functools import partial

_CHUNK_BYTES = 2**16


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _join(path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        far_reader, far_writer = await asyncio.open_unix_connection(path)
    except OSError:
        writer.close()
    else:
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _serve(paths: "tuple[str, ...]") -> None:
    servers = [await asyncio.start_server(partial(_join, path), "127.0.0.1", 0) for path in paths]
    os.write(3, b" ".join(b"%d" % s.sockets[0].getsockname()[1] for s in servers) + b"\n")
    await asyncio.Event().wait()


def main(*paths: str) -> None:
    asyncio.run(_serve(paths))
