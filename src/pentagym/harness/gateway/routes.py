"""One HTTP exchange with an agent. Importing this imports aiohttp's server, which is slow."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from aiohttp import web

from pentagym.core import anthropic_messages, chat_completions, jsonio, responses, secrets
from pentagym.core.dialect import Answer, Ask, Dialect, Event, Json, Problem
from pentagym.harness.gateway import answers
from pentagym.harness.gateway.accounts import Account, Accounts

T = TypeVar("T")

_COUNTS: dict[str, Dialect] = {
    responses.COUNT_PATH: responses,
    anthropic_messages.COUNT_PATH: anthropic_messages,
}
_POSTS: dict[str, Dialect] = {
    chat_completions.PATH: chat_completions,
    responses.PATH: responses,
    anthropic_messages.PATH: anthropic_messages,
    **_COUNTS,
}

_NO_KEY = Problem(401, "invalid_api_key", "The API key is missing, wrong or no longer valid.")
_CLOSING = Problem(503, "shutting_down", "The gateway is shutting down.")
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Routes:
    def __init__(self, accounts: Accounts, keep_alive: float) -> None:
        self._accounts = accounts
        self._keep_alive = keep_alive

    async def handle(self, request: web.Request) -> web.StreamResponse:
        path = request.path.removeprefix("/v1").rstrip("/")
        dialect = _POSTS.get(path) or _likely_dialect(request, path)
        if (account := self._account(request)) is None:
            return _error(dialect, _NO_KEY)
        if request.method == "POST" and path in _POSTS:
            return await self._post(request, dialect, account, path in _COUNTS)
        if request.method == "GET" and path == "/models":
            return _json(dialect.write_models(_name(account)))
        if request.method == "GET" and path.startswith("/models/"):
            return _json(dialect.write_model(path.removeprefix("/models/")))
        routes = ", ".join(f"POST /v1{route}" for route in _POSTS)
        words = f"There is no {request.method} {request.path}, only {routes} and GET /v1/models."
        return _error(dialect, Problem(404, "unknown_url", words))

    def _account(self, request: web.Request) -> Account | None:
        """Anthropic's clients may send both headers, with another service's key in one."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        found = self._accounts.find(token.strip()) if scheme.lower() == "bearer" else None
        return found or self._accounts.find(request.headers.get("x-api-key", ""))

    async def _post(
        self, request: web.Request, dialect: Dialect, account: Account, counting: bool
    ) -> web.StreamResponse:
        ask = await _read(request, dialect)
        if isinstance(ask, Problem):
            if not counting and (note := getattr(account.model, "note_unread", None)):
                note(ask.message)
            return _error(dialect, ask)
        # Either may have come about while the body was arriving.
        if not account.is_open or self._accounts.draining:
            return _error(dialect, _CLOSING if account.is_open else _NO_KEY)
        if counting:
            return await self._count(dialect, account, ask)
        ask = ask if ask.model else replace(ask, model=_name(account))
        call = account.run(answers.answer(account.model, ask))
        # The status line waits a while, as clients act on an HTTP error better than on an event.
        await asyncio.wait([call], timeout=self._keep_alive if ask.stream else None)
        if not call.done():
            return await self._slow_stream(request, dialect, ask, call)
        if isinstance(result := self._outcome(call), Problem):
            return _error(dialect, result)
        if ask.stream:
            events = dialect.write_events(ask, result)
            return web.Response(body=_encode(events), headers=_STREAM_HEADERS)
        return _json(dialect.write_response(ask, result))

    async def _count(self, dialect: Dialect, account: Account, ask: Ask) -> web.Response:
        call = account.run(answers.count(account.model, ask))
        await asyncio.wait([call])
        if isinstance(result := self._outcome(call), Problem):
            return _error(dialect, result)
        label = {"object": "response.input_tokens"} if dialect is responses else {}
        return _json(label | {"input_tokens": result})

    async def _slow_stream(
        self, request: web.Request, dialect: Dialect, ask: Ask, call: asyncio.Task[Answer | Problem]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(request)
            while not call.done():
                await response.write(dialect.KEEP_ALIVE)
                await asyncio.wait([call], timeout=self._keep_alive)
            if isinstance(result := self._outcome(call), Problem):
                await response.write_eof(_encode([dialect.write_error_event(result)]))
            else:
                await response.write_eof(_encode(dialect.write_events(ask, result)))
        return response

    def _outcome(self, call: asyncio.Task[T]) -> T | Problem:
        if call.cancelled():
            return _CLOSING if self._accounts.draining else _NO_KEY
        return call.result()


async def _read(request: web.Request, dialect: Dialect) -> Ask | Problem:
    try:
        raw = jsonio.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        words = f"The request body is over the limit of {request.client_max_size >> 20} MiB."
        return Problem(413, "request_too_large", words)
    except (ValueError, ConnectionError, web.RequestPayloadError):
        return answers.refused(ValueError("its body is not JSON"))
    try:
        return dialect.read_request(raw)
    except ValueError as error:
        return answers.refused(error)
    except RecursionError:
        return answers.refused(ValueError("it is nested too deeply"))


def _likely_dialect(request: web.Request, path: str) -> Dialect:
    anthropic = "anthropic-version" in request.headers or path.startswith(anthropic_messages.PATH)
    return anthropic_messages if anthropic else chat_completions


def _name(account: Account) -> str:
    return account.model.describe()["model"]


def _json(value: Json, status: int = 200) -> web.Response:
    body = secrets.redact(jsonio.dumps(value))
    return web.Response(body=body, status=status, content_type="application/json")


def _error(dialect: Dialect, problem: Problem) -> web.Response:
    response = _json(dialect.write_error(problem), problem.status)
    if problem.status < 500:
        response.headers["x-should-retry"] = "false"
    return response


def _encode(events: Iterable[Event]) -> bytes:
    lines = []
    for name, data in events:
        lines.append(f"event: {name}\ndata: ".encode() if name else b"data: ")
        lines.append((data.encode() if isinstance(data, str) else jsonio.dumps(data)) + b"\n\n")
    return secrets.redact(b"".join(lines))
