"""add3 with no framework: the ceiling for a Python client. Arguments: URL CONCURRENCY OUT.

It has the same event loop and JSON library as Pentagym, so the gap is the framework alone.
"""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import aiohttp
import orjson
import uvloop
from add3 import TOOLS, add, grade, read_tasks

HEADERS = {"Content-Type": "application/json"}


async def play(session: aiohttp.ClientSession, url: str, prompt: str) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
    while True:
        body = orjson.dumps({"model": "scripted", "messages": messages, "tools": TOOLS})
        async with session.post(url, data=body, headers=HEADERS) as response:
            reply = orjson.loads(await response.read())["choices"][0]["message"]
        messages.append(reply)
        if not reply.get("tool_calls"):
            return messages
        for call in reply["tool_calls"]:
            result = add(**orjson.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})


async def work(
    session: aiohttp.ClientSession, url: str, tasks: Iterator[dict[str, str]], out: BinaryIO
) -> None:
    for task in tasks:
        messages = await play(session, url, task["prompt"])
        reward = grade(messages[-1]["content"], task["answer"])
        out.write(orjson.dumps({"id": task["id"], "messages": messages, "reward": reward}) + b"\n")


async def main(base_url: str, concurrency: int, results: Path) -> None:
    tasks, url = iter(read_tasks()), f"{base_url}/chat/completions"
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with results.open("wb") as out:
            await asyncio.gather(*(work(session, url, tasks, out) for _ in range(concurrency)))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])))
