"""What `pentagym gateway` adds to a call, and whether it holds many streams at once.

    python -m bench.gateway [--calls N] [--streams N]

The client, the gateway and a scripted Chat Completions server are three processes on loopback.
Calls go one at a time, direct and through the gateway by turns, so both meet the same noise. Each
has a 4 kB system prompt, a tool, and a tool's result. Exits with status 1 if a target is missed.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import aiohttp
import uvloop

from bench.common import BenchError
from bench.rollouts.server import allow_many_connections
from bench.table import HEADER, Row
from pentagym.core.dialects import anthropic, chat, responses
from pentagym.core.dialects.base import Dialect
from pentagym.core.messages import Message, ToolCall, ToolSpec

BUDGET_MS = 2.0
WARM_UP = 50
HOLD_SECONDS = 12  # long enough that every stream is opened and kept alive before its reply

DIALECTS = {"chat": chat, "responses": responses, "anthropic": anthropic}
ADD = ToolSpec("add", "Add two integers.", {"type": "object", "properties": {"a": {}, "b": {}}})
MESSAGES = (
    Message("system", "Use the tool for every sum. " * 146),
    Message("user", "Add 12 and 30."),
    Message("assistant", tool_calls=(ToolCall("call_1", "add", '{"a": 12, "b": 30}'),)),
    Message("tool", "42", tool_call_id="call_1"),
)


@contextmanager
def started(*words: str) -> Iterator[str]:
    """A Python module's process, and the first line that it prints."""
    with subprocess.Popen([sys.executable, "-m", *words], stdout=subprocess.PIPE) as process:
        try:
            if not (line := process.stdout.readline().decode().strip()):
                raise BenchError(f"{words[0]} did not start.")
            yield line
        finally:
            process.kill()


@contextmanager
def servers(latency: float, *flags: str) -> Iterator[tuple[str, str, aiohttp.ClientSession]]:
    with started("bench.rollouts.server", f"--latency={latency}") as direct:
        words = "--model=scripted", f"--base-url={direct}", "--port=0", "--json", *flags
        with started("pentagym", "gateway", *words) as line:
            facts = json.loads(line)
            headers = {"Authorization": f"Bearer {facts['key']}"}
            http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)
            yield direct, f"{facts['url']}/v1", http


async def call(http: aiohttp.ClientSession, url: str, dialect: Dialect, stream: bool) -> float:
    """The milliseconds that it took. Raises BenchError unless the answer is right."""
    body = json.dumps(dialect.write_request("scripted", MESSAGES, [ADD]) | {"stream": stream})
    before = time.perf_counter()
    async with http.post(url + dialect.PATH, data=body) as response:
        text = await response.read()
    after = time.perf_counter()
    if b"The answer is 42." not in text:
        raise BenchError(f"{url} answered HTTP {response.status}: {text[:300]!r}")
    return 1000 * (after - before)


async def added_latency(calls: int, record: bool) -> AsyncIterator[Row]:
    cases = [(name, stream) for name in DIALECTS for stream in (False, True)]
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--out={out}"] if record else []
        with servers(0, *flags) as (direct, gateway, http):
            async with http:
                for name, stream in cases[:1] if record else cases:
                    pairs = [
                        (
                            await call(http, direct, chat, False),
                            await call(http, gateway, DIALECTS[name], stream),
                        )
                        for _ in range(WARM_UP + calls)
                    ]
                    label = name + ", streamed" * stream + ", recorded" * record
                    yield _latency_row(label, pairs[WARM_UP:])


def _latency_row(label: str, pairs: list[tuple[float, float]]) -> Row:
    direct, through = map(statistics.median, zip(*pairs, strict=True))
    measured = f"{through - direct:.2f} ms (direct: {direct:.2f})"
    return Row(
        f"Added median: {label}", measured, f"under {BUDGET_MS:g} ms", through - direct < BUDGET_MS
    )


async def many_streams(count: int) -> Row:
    """The server behind the gateway says how many calls it really held at one moment."""
    dialects = list(DIALECTS.values())
    with servers(HOLD_SECONDS) as (direct, gateway, http):
        async with http:
            calls = (call(http, gateway, dialects[n % 3], True) for n in range(count))
            results = await asyncio.gather(*calls, return_exceptions=True)
            async with http.get(direct.removesuffix("/v1") + "/stats") as response:
                peak = (await response.json())["peak_in_flight"]
    right = sum(isinstance(result, float) for result in results)
    measured = f"{peak:,} held, {right:,} right"
    return Row("Streams at once", measured, f"{count:,}", min(peak, right) >= count)


async def main(calls: int, streams: int) -> int:
    rows = [row for record in (False, True) async for row in added_latency(calls, record)]
    rows.append(await many_streams(streams))
    print(HEADER, *rows, sep="\n")
    return int(not all(row.met for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=2000, help="timed for each row")
    parser.add_argument("--streams", type=int, default=1000)
    args = parser.parse_args()
    allow_many_connections()
    try:
        sys.exit(uvloop.run(main(args.calls, args.streams)))
    except BenchError as error:
        sys.exit(f"Error: {error}")
