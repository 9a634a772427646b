"""Post NeMo Gym rows to an agent's /run, as a trainer does, and save what comes back."""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import aiohttp
import uvloop

JSON = {"Content-Type": "application/json"}


async def work(http: aiohttp.ClientSession, rows: Iterator[bytes], results: BinaryIO) -> None:
    for row in rows:
        async with http.post("/run", data=row, headers=JSON) as response:
            results.write(await response.read() + b"\n")


async def drive(url: str, concurrency: int, rows: Iterator[bytes], results: BinaryIO) -> None:
    options = {"connector": aiohttp.TCPConnector(limit=0), "cookie_jar": aiohttp.DummyCookieJar()}
    async with aiohttp.ClientSession(url, raise_for_status=True, **options) as http:
        await asyncio.gather(*(work(http, rows, results) for _ in range(concurrency)))


if __name__ == "__main__":
    url, concurrency, rows_file, results_file = sys.argv[1:]
    with Path(rows_file).open("rb") as rows, Path(results_file).open("wb") as results:
        uvloop.run(drive(url, int(concurrency), rows, results))
