"""A scripted Chat Completions server for the add3 workload. It prints its URL, on loopback.

Asked to "Add 12, 30 and 7", it calls add(12, 30), then add(<result>, 7), then says "The answer is
<result>." It does no sums itself, so a client that does not run its tool cannot score.
`GET /stats` gives its counts and its clock.

It speaks just enough HTTP, with no framework, so as to take little CPU from the clients.
"""

import argparse
import asyncio
import random
import re
import resource
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

import orjson
import uvloop

INTEGER = re.compile(r"-?\d+")
CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
USAGE = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60}
HANG_UP = b""
OPEN_FILES = 65536


@dataclass
class Stats:
    requests: int = 0
    faults: int = 0
    peak_in_flight: int = 0
    first: float = 0.0  # when the first and the last chat request arrived, by time.time()
    last: float = 0.0


def http(status: int, body: bytes, kind: str = "application/json", headers: str = "") -> bytes:
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {kind}\r\n{headers}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def error(status: int, message: str, headers: str = "") -> bytes:
    return http(status, orjson.dumps({"error": {"message": message}}), headers=headers)


FAULTS = (
    error(429, "Too many requests.", "Retry-After: 1\r\n"),
    error(500, "The server failed."),
    error(503, "The server is busy."),
    http(200, b"<html>A proxy's error page</html>", "text/html"),
    HANG_UP,
)


def integers(message: dict[str, Any]) -> list[int]:
    content = message["content"]
    text = content if isinstance(content, str) else " ".join(part["text"] for part in content)
    return [int(digits) for digits in INTEGER.findall(text)]


def next_message(request: dict[str, Any]) -> dict[str, Any]:
    messages = request["messages"]
    terms = integers(next(message for message in messages if message["role"] == "user"))
    results = [integers(message)[-1] for message in messages if message["role"] == "tool"]
    total, step = results[-1] if results else terms[0], len(results) + 1
    if step == len(terms):
        return {"role": "assistant", "content": f"The answer is {total}."}
    name = request["tools"][0]["function"]["name"]
    function = {"name": name, "arguments": f'{{"a": {total}, "b": {terms[step]}}}'}
    call = {"id": f"call_{step}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def completion(body: bytes) -> bytes:
    try:
        request = orjson.loads(body)
        message = next_message(request)
    except (ValueError, LookupError, TypeError, StopIteration) as problem:
        return error(400, f"Not an add3 request: {problem!r}")
    if request.get("stream"):
        return error(400, "This server does not stream.")
    finish = "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": None}
    reply = {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": "scripted"}
    return http(200, orjson.dumps({**reply, "choices": [choice], "usage": USAGE}))


class Model:
    def __init__(self, latency: float, fault_rate: float) -> None:
        self.stats = Stats()
        self._latency = latency
        self._fault_rate = fault_rate
        self._random = random.Random(0)
        self._in_flight = 0

    def ask(self, body: bytes, transport: asyncio.Transport) -> None:
        stats = self.stats
        self._in_flight += 1
        stats.requests += 1
        stats.peak_in_flight = max(stats.peak_in_flight, self._in_flight)
        stats.last = time.time()
        stats.first = stats.first or stats.last
        if self._latency:
            asyncio.get_running_loop().call_later(self._latency, self._answer, body, transport)
        else:
            self._answer(body, transport)

    def _answer(self, body: bytes, transport: asyncio.Transport) -> None:
        self._in_flight -= 1
        faulty = self._random.random() < self._fault_rate
        self.stats.faults += faulty
        reply = self._random.choice(FAULTS) if faulty else completion(body)
        if reply == HANG_UP:
            transport.close()
        elif not transport.is_closing():
            transport.write(reply)


class Connection(asyncio.Protocol):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        while True:
            head, complete, rest = self._unread.partition(b"\r\n\r\n")
            length = int(match[1]) if (match := CONTENT_LENGTH.search(head)) else 0
            if not complete or len(rest) < length:
                return
            self._unread = rest[length:]
            self._route(head.split(b" ", 2)[1], rest[:length])

    def _route(self, path: bytes, body: bytes) -> None:
        if path == b"/v1/chat/completions":
            self._model.ask(body, self._transport)
        elif path == b"/v1/models":
            models = {"object": "list", "data": [{"id": "scripted", "object": "model"}]}
            self._transport.write(http(200, orjson.dumps(models)))
        elif path == b"/stats":
            self._transport.write(http(200, orjson.dumps(self._model.stats)))
        else:
            self._transport.write(error(404, "No such route."))


async def serve(model: Model, port: int) -> None:
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(model), "127.0.0.1", port, backlog=OPEN_FILES
    )
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


def allow_many_connections() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    soft = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: any free one")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds before each reply")
    parser.add_argument("--fault-rate", type=float, default=0.0, help="share of replies that fail")
    args = parser.parse_args()
    allow_many_connections()
    uvloop.run(serve(Model(args.latency, args.fault_rate), args.port))


if __name__ == "__main__":
    main()
