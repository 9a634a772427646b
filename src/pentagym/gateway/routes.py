"""One HTTP exchange with an agent. Importing this imports aiohttp's server, which is slow.

MERGED: From an agent's request to the model's answer, or to the problem that it is told of.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TypeVar

from aiohttp import web

from pentagym.core import jsonio, secrets
from pentagym.core.dialects import anthropic, chat, responses
from pentagym.core.dialects.base import ApiRequest, ApiResponse, Dialect, Event, Json, Problem
from pentagym.core.errors import LimitReached, describe
from pentagym.core.rollout import Usage
from pentagym.core.status import Status
from pentagym.gateway.accounts import Account, Accounts
from pentagym.models import controls
from pentagym.models.endpoint.transport import Refusal
from pentagym.models.protocols import ChatModel, Request, Sampling

# Agents know an overflow by its wording, so this has Anthropic's phrase and both of OpenAI's.
_OVERFLOW = Problem(
    400,
    "context_length_exceeded",
    "prompt is too long: your input exceeds the context window of this model. "
    "This model's maximum context length is less than the messages need.",
)


async def answer(model: ChatModel, ask: ApiRequest) -> ApiResponse | Problem:
    request = _request(ask)
    try:
        result = await controls.complete_with(model, request, ask.controls)
    except Exception as error:
        return _problem(error)
    # Agents compact their history by these counts, so an estimate serves better than zeros.
    usage = result.usage or Usage(
        controls.estimate_prompt(request), controls.estimate_message(result.reply)
    )
    sequence = result.sequence if isinstance(result, controls.Stopped) else None
    return ApiResponse(result.reply, result.stop, **asdict(usage), stop_sequence=sequence)


async def count(model: ChatModel, ask: ApiRequest) -> int | Problem:
    try:
        return await controls.count_tokens(model, _request(ask))
    except Exception as error:
        return _problem(error)


def refused(error: Exception) -> Problem:
    return Problem(400, "invalid_request", f"The gateway refused the request: {error}.")


def _request(ask: ApiRequest) -> Request:
    return Request(ask.messages, ask.tools, Sampling(ask.max_tokens, ask.temperature))


def _problem(error: Exception) -> Problem:
    if isinstance(error, controls.Unsupported):
        return refused(error)
    if not isinstance(error, LimitReached):
        # Agents retry a 5xx for minutes, and a request that was refused would be refused again.
        kind = (400, "model_refused") if isinstance(error, Refusal) else (502, "model_failed")
        return Problem(*kind, secrets.redact_text(describe(error)))
    if error.status is Status.OUT_OF_CONTEXT:
        return _OVERFLOW
    status = error.status.value
    return Problem(400, status, f"This rollout has ended ({status}). Make no more calls.")


T = TypeVar("T")

_COUNTS: dict[str, Dialect] = {
    responses.COUNT_PATH: responses,
    anthropic.COUNT_PATH: anthropic,
}
_POSTS: dict[str, Dialect] = {
    chat.PATH: chat,
    responses.PATH: responses,
    anthropic.PATH: anthropic,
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
        call = account.run(answer(account.model, ask))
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

    async def _count(self, dialect: Dialect, account: Account, ask: ApiRequest) -> web.Response:
        call = account.run(count(account.model, ask))
        await asyncio.wait([call])
        if isinstance(result := self._outcome(call), Problem):
            return _error(dialect, result)
        label = {"object": "response.input_tokens"} if dialect is responses else {}
        return _json(label | {"input_tokens": result})

    async def _slow_stream(
        self,
        request: web.Request,
        dialect: Dialect,
        ask: ApiRequest,
        call: asyncio.Task[ApiResponse | Problem],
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


async def _read(request: web.Request, dialect: Dialect) -> ApiRequest | Problem:
    try:
        raw = jsonio.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        words = f"The request body is over the limit of {request.client_max_size >> 20} MiB."
        return Problem(413, "request_too_large", words)
    except (ValueError, ConnectionError, web.RequestPayloadError):
        return refused(ValueError("its body is not JSON"))
    try:
        return dialect.read_request(raw)
    except ValueError as error:
        return refused(error)
    except RecursionError:
        return refused(ValueError("it is nested too deeply"))


def _likely_dialect(request: web.Request, path: str) -> Dialect:
    versioned = "anthropic-version" in request.headers
    return anthropic if versioned or path.startswith(anthropic.PATH) else chat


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
