"""A loopback server whose replies a test scripts, and shorter waits to go with it."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from pentagym.core.messages import Message
from pentagym.models.endpoint import health, throttle, transport
from pentagym.models.endpoint.model import Endpoint
from pentagym.models.protocols import Request, Sampling

CANARY = "Reply with OK."


def hurry(monkeypatch):
    """Shorten the waits, and leave the patience long enough for a busy machine."""
    waits = {"TICK": 0.005, "PING_EVERY": 0.05, "CANARY_EVERY": 0.01}
    for name, seconds in waits.items():
        monkeypatch.setattr(health, name, seconds)
    for name in ("FIRST_BACKOFF", "MAX_BACKOFF", "MAX_BUSY_BACKOFF"):
        monkeypatch.setattr(transport, name, 0.002)
    monkeypatch.setattr(throttle, "GROW_EVERY", 0.02)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


def lose_patience(monkeypatch, seconds=0.25):
    for name in ("DEAD_AFTER", "DEAD_AFTER_IF_NEVER_WORKED", "DEAD_AFTER_IF_BUSY"):
        monkeypatch.setattr(health, name, seconds)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 20))


def ask(text="hi", **sampling):
    return Request([Message("user", text)], sampling=Sampling(**sampling))


async def ask_many(endpoint, prompts):
    calls = (endpoint.complete(ask(prompt)) for prompt in prompts)
    return await asyncio.gather(*calls, return_exceptions=True)


def ok(text="fine", finish="stop", **fields):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
    return web.json_response({"choices": [choice], **fields})


def error(status, message="broken", headers=None, **fields):
    body = {"error": {"message": message, **fields}}
    return web.json_response(body, status=status, headers=headers)


def drop(call):
    call.request.transport.abort()
    return web.Response()


async def hang(call):
    await asyncio.Event().wait()


@dataclass
class Call:
    request: web.BaseRequest
    body: dict
    prompt: str
    attempt: int
    """1 the first time that the server sees this prompt."""


@dataclass
class Server:
    reply: object
    ping: object = lambda call: web.Response(status=404)
    calls: list = field(default_factory=list)
    url: str = ""

    def attempts(self, prompt="hi"):
        return sum(call.prompt == prompt for call in self.calls)

    async def handle(self, request):
        if request.method == "GET":
            response = self.ping(None)
        else:
            body = await request.json()
            prompt = body["messages"][0]["content"]
            self.calls.append(Call(request, body, prompt, self.attempts(prompt) + 1))
            response = self.reply(self.calls[-1])
        return await response if inspect.isawaitable(response) else response

    async def start(self, port=0):
        self._runner = web.ServerRunner(
            web.Server(self.handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/v1"

    async def stop(self):
        if self._runner.addresses:
            await self._runner.cleanup()


@asynccontextmanager
async def serving(reply, url=str, **options):
    """The server and an Endpoint for it. `url` may rewrite the base URL."""
    server = Server(reply)
    await server.start()
    endpoint = Endpoint("small", url(server.url), **options)
    try:
        yield server, endpoint
    finally:
        await endpoint.close()
        await server.stop()


def one_call(reply, request=None, **options):
    """The server, and the completion or error that one call ended in."""

    async def main():
        async with serving(reply, **options) as (server, endpoint):
            call = endpoint.complete(request or ask())
            return server, *await asyncio.gather(call, return_exceptions=True)

    return run(main())
