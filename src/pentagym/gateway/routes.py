"""The gateway's HTTP handlers. Importing this imports aiohttp's server, which is slow."""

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
from pentagym.gateway.accounts import Account, Accounts, NotesUnread
from pentagym.models.controls import Unsupported
from pentagym.models.endpoint.transport import Refusal
from pentagym.models.protocols import (
    ChatModel,
    Request,
    Sampling,
    estimate_message,
    estimate_prompt,
)

# Agents know an overflow by its wording, so this has Anthropic's phrase and both of OpenAI's.
_OVERFLOW = Problem(
    400,
    "context_length_exceeded",
    "prompt is too long: your input exceeds the context window of this model. "
    "This model's maximum context length is less than the messages need.",
)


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
        message = f"There is no {request.method} {request.path}, only {routes} and GET /v1/models."
        return _error(dialect, Problem(404, "unknown_url", message))

    def _account(self, request: web.Request) -> Account | None:
        """Anthropic's clients may send both headers, with another service's key in one."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        found = self._accounts.find(token.strip()) if scheme.lower() == "bearer" else None
        return found or self._accounts.find(request.headers.get("x-api-key", ""))

    async def _post(
        self, request: web.Request, dialect: Dialect, account: Account, counting: bool
    ) -> web.StreamResponse:
        parsed = await _read(request, dialect)
        if isinstance(parsed, Problem):
            if not counting and isinstance(account.model, NotesUnread):
                account.model.note_unread(parsed.message)
            return _error(dialect, parsed)
        # The key may have been revoked, or a shutdown begun, while the body was arriving.
        if not account.is_open or self._accounts.draining:
            return _error(dialect, _CLOSING if account.is_open else _NO_KEY)
        if counting:
            return await self._count(dialect, account, parsed)
        parsed = parsed if parsed.model else replace(parsed, model=_name(account))
        call = account.run(_complete(account.model, parsed))
        # The status line waits a while, as clients act on an HTTP error better than on an event.
        await asyncio.wait([call], timeout=self._keep_alive if parsed.stream else None)
        if not call.done():
            return await self._slow_stream(request, dialect, parsed, call)
        if isinstance(result := self._outcome(call), Problem):
            return _error(dialect, result)
        if parsed.stream:
            events = dialect.write_events(parsed, result)
            return web.Response(body=_encode(events), headers=_STREAM_HEADERS)
        return _json(dialect.write_response(parsed, result))

    async def _count(self, dialect: Dialect, account: Account, parsed: ApiRequest) -> web.Response:
        call = account.run(_count_tokens(account.model, parsed))
        await asyncio.wait([call])
        if isinstance(result := self._outcome(call), Problem):
            return _error(dialect, result)
        label = {"object": "response.input_tokens"} if dialect is responses else {}
        return _json(label | {"input_tokens": result})

    async def _slow_stream(
        self,
        request: web.Request,
        dialect: Dialect,
        parsed: ApiRequest,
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
                await response.write_eof(_encode(dialect.write_events(parsed, result)))
        return response

    def _outcome(self, call: asyncio.Task[T]) -> T | Problem:
        if call.cancelled():
            return _CLOSING if self._accounts.draining else _NO_KEY
        return call.result()


async def _complete(model: ChatModel, parsed: ApiRequest) -> ApiResponse | Problem:
    request = _request(parsed)
    try:
        result = await model.complete(request)
    except Exception as error:
        return _problem(error)
    # Agents compact their history by these counts, so an estimate serves better than zeros.
    usage = result.usage or Usage(estimate_prompt(request), estimate_message(result.reply))
    return ApiResponse(
        result.reply, result.stop, **asdict(usage), stop_sequence=result.stop_sequence
    )


async def _count_tokens(model: ChatModel, parsed: ApiRequest) -> int | Problem:
    try:
        return await model.count_tokens(_request(parsed))
    except Exception as error:
        return _problem(error)


def _refused(error: Exception) -> Problem:
    return Problem(400, "invalid_request", f"The gateway refused the request: {error}.")


def _request(parsed: ApiRequest) -> Request:
    sampling = Sampling(parsed.max_tokens, parsed.temperature)
    return Request(parsed.messages, parsed.tools, sampling, controls=parsed.controls)


def _problem(error: Exception) -> Problem:
    if isinstance(error, Unsupported):
        return _refused(error)
    if not isinstance(error, LimitReached):
        # Agents retry a 5xx for minutes, and a request that was refused would be refused again.
        kind = (400, "model_refused") if isinstance(error, Refusal) else (502, "model_failed")
        return Problem(*kind, secrets.redact_text(describe(error)))
    if error.status is Status.OUT_OF_CONTEXT:
        return _OVERFLOW
    status = error.status.value
    return Problem(400, status, f"This rollout has ended ({status}). Make no more calls.")


async def _read(request: web.Request, dialect: Dialect) -> ApiRequest | Problem:
    try:
        raw = jsonio.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        message = f"The request body is over the limit of {request.client_max_size >> 20} MiB."
        return Problem(413, "request_too_large", message)
    except (ValueError, ConnectionError, web.RequestPayloadError):
        return _refused(ValueError("its body is not JSON"))
    try:
        return dialect.read_request(raw)
    except ValueError as error:
        return _refused(error)
    except RecursionError:
        return _refused(ValueError("it is nested too deeply"))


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
