"""The gateway's HTTP handlers. Importing this imports aiohttp's server, which is slow."""

import asyncio
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TypeVar
from urllib.parse import unquote

from aiohttp import web

from pentagym.core import jsonio, secrets
from pentagym.core.dialects import anthropic, chat, responses
from pentagym.core.dialects.base import ApiRequest, ApiResponse, Dialect, Json, Problem
from pentagym.core.errors import LimitReached, describe
from pentagym.core.messages import unsupported_media
from pentagym.core.rollout import Usage
from pentagym.core.status import Status
from pentagym.gateway.accounts import Account, Accounts, NotesUnread
from pentagym.gateway.replies import with_new_ids
from pentagym.gateway.sink import AgentStream
from pentagym.models.controls import Unsupported
from pentagym.models.endpoint.relay import ProviderError
from pentagym.models.endpoint.transport import Refusal
from pentagym.models.protocols import (
    Completion,
    HttpRequest,
    HttpResponse,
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


MAX_BODY_BYTES = 128 << 20
"""An agent sends all its screenshots again with each call."""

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
# A list of those to pass on, as an agent's others may hold credentials for anything.
_HEADERS = re.compile(
    r"(anthropic|openai|x-codex)-(?!.*(key|token|secret)).*|accept|content-type|user-agent"
    r"|idempotency-key|http-referer|x-title|session[_-]id|x-client-request-id"
)
_NO_SUCH_ROUTE = (404, 405, 501)


@dataclass(frozen=True, slots=True)
class _Call:
    """A request for one assistant turn, or for the length of its prompt."""

    dialect: Dialect
    account: Account
    raw: Json
    parsed: ApiRequest | None
    """None if the dialect cannot represent it, so that it can only be passed on."""
    request: Request

    @property
    def passes_through(self) -> bool:
        return self.account.model.api == self.dialect.NAME


class Routes:
    def __init__(self, accounts: Accounts, keep_alive: float) -> None:
        self._accounts = accounts
        self._keep_alive = keep_alive

    async def handle(self, http: web.Request) -> web.StreamResponse:
        path = http.path.removeprefix("/v1").rstrip("/")
        dialect = _POSTS.get(path) or _likely_dialect(http, path)
        key, account = self._account(http)
        if account is None:
            return _error(dialect, _NO_KEY)
        if http.method == "GET" and path == "/models":
            return _json(dialect.write_models(_name(account)))
        if http.method == "GET" and path.startswith("/models/"):
            return _json(dialect.write_model(path.removeprefix("/models/")))
        is_call = http.method == "POST" and path in _POSTS
        original = await _receive(http, key, path if is_call else None)
        # The key may have been revoked, or a shutdown begun, while the body was arriving.
        if not account.is_open or self._accounts.draining:
            return _error(dialect, _CLOSING if account.is_open else _NO_KEY)
        if isinstance(original, HttpRequest) and not is_call:
            forwarded = await self._forward(http, dialect, account, original)
            return _no_route(http, dialect) if forwarded is None else forwarded
        call = original if isinstance(original, Problem) else _read(original, dialect, account)
        if isinstance(call, Problem):
            if is_call and path not in _COUNTS and isinstance(account.model, NotesUnread):
                account.model.note_unread(call.message)
            return _error(dialect, call)
        return await (self._count(http, call) if path in _COUNTS else self._complete(http, call))

    def _account(self, http: web.Request) -> tuple[str, Account | None]:
        """Anthropic's clients may send both headers, with another service's key in one."""
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (account := self._accounts.find(token.strip())):
            return token.strip(), account
        key = http.headers.get("x-api-key", "")
        return key, self._accounts.find(key)

    async def _complete(self, http: web.Request, call: _Call) -> web.StreamResponse:
        stream, streaming = AgentStream(http, call.dialect, call.parsed), call.raw.get("stream")
        request = replace(call.request, sink=stream) if streaming else call.request
        task = call.account.run(call.account.model.complete(request))
        # A provider's own stream is left as it is, with its status and its keep-alives.
        patience = self._keep_alive if streaming and not call.passes_through else None
        with suppress(ConnectionError):
            while not (await asyncio.wait([task], timeout=patience))[0]:
                await stream.keep_alive()
            if not isinstance(result := self._outcome(task), Completion):
                return await _fail(stream, call.dialect, result)
            if result.response is None or (streaming and _is_unstreamed(result, result.response)):
                return await _write_reply(call, result, stream)
            if stream.response is None:
                return _as_sent(result.response)
        return web.Response() if stream.response is None else stream.response

    async def _count(self, http: web.Request, call: _Call) -> web.StreamResponse:
        dialect, account, original = call.dialect, call.account, call.request.original
        if call.passes_through and original is not None:
            counted = await self._forward(http, dialect, account, original)
            if counted is not None and (counted.status not in _NO_SUCH_ROUTE or not call.parsed):
                return counted
        task = account.run(account.model.count_tokens(call.request))
        await asyncio.wait([task])
        if not isinstance(result := self._outcome(task), int):
            return _error(dialect, _problem(result))
        label = {"object": "response.input_tokens"} if dialect is responses else {}
        return _json(label | {"input_tokens": result})

    async def _forward(
        self, http: web.Request, dialect: Dialect, account: Account, original: HttpRequest
    ) -> web.StreamResponse | None:
        """None if the model has no other routes. A path may not lead out of its base URL."""
        if ".." in re.split(r"[/\\;]", unquote(original.path)) or not original.path.startswith("/"):
            return None
        stream = AgentStream(http, dialect)
        task = account.run(account.model.forward(original, stream))
        await asyncio.wait([task])
        if (result := self._outcome(task)) is None:
            return None
        if isinstance(result, HttpResponse):
            return _as_sent(result) if stream.response is None else stream.response
        if stream.response is not None and http.transport is not None:
            http.transport.abort()  # or the agent would take a part of the body for all of it
        return _error(dialect, _problem(result))

    def _outcome(self, task: asyncio.Task[T]) -> T | Problem | BaseException:
        if task.cancelled():
            return _CLOSING if self._accounts.draining else _NO_KEY
        return task.exception() or task.result()


async def _receive(http: web.Request, key: str, route: str | None) -> HttpRequest | Problem:
    """`route` is that of a model call, whose body is JSON whatever its header says."""
    try:
        body = await http.clone(client_max_size=MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
        return Problem(413, "request_too_large", message)
    except (ConnectionError, web.RequestPayloadError):
        return _refused("its body broke off")
    named = ((name.lower(), ",".join(http.headers.getall(name))) for name in http.headers)
    headers = {name: text for name, text in named if _HEADERS.fullmatch(name) and key not in text}
    if route is not None:
        headers["content-type"] = "application/json"
    pairs = http.rel_url.raw_query_string.split("&")
    query = "&".join(pair for pair in pairs if key not in unquote(pair))
    path = route or http.rel_url.raw_path.removeprefix("/v1")
    return HttpRequest(http.method, path, query, headers, body)


def _read(original: HttpRequest, dialect: Dialect, account: Account) -> _Call | Problem:
    try:
        sent = jsonio.loads(original.body)
    except ValueError:
        return _refused("its body is not JSON")
    if not isinstance(sent, dict):
        return _refused("the request must be a JSON object")
    if (raw := account.responses.expand(sent)) is not sent:
        original = replace(original, body=jsonio.dumps(raw))
    try:
        parsed = dialect.read_request(raw)
    except RecursionError:
        return _refused("it is nested too deeply")
    except ValueError as error:
        if account.model.api != dialect.NAME:
            return _refused(error)
        unread = Request((), original=original, unsupported=str(error))
        return _Call(dialect, account, raw, None, unread)
    request = Request(
        account.reasoning.restore(parsed.messages),
        parsed.tools,
        Sampling(parsed.max_tokens, parsed.temperature),
        controls=parsed.controls,
        original=original,
    )
    return _Call(dialect, account, raw, parsed, request)


def _is_unstreamed(result: Completion, response: HttpResponse) -> bool:
    """Whether the server could not stream, and the gateway can write the reply's events."""
    return not result.unsupported and "event-stream" not in response.headers.get("content-type", "")


async def _write_reply(call: _Call, result: Completion, stream: AgentStream) -> web.StreamResponse:
    """For a reply that the provider did not write in the agent's API."""
    if (parsed := call.parsed) is None:
        return _error(call.dialect, _refused(call.request.unsupported))
    if what := unsupported_media([result.reply]):
        problem = Problem(502, "model_failed", f"The reply holds {what}, which is not supported.")
        return await _fail(stream, call.dialect, problem)
    reply = with_new_ids(result.reply, parsed.messages)
    call.account.reasoning.keep(parsed.messages[-1], reply)
    # Agents compact their history by these counts, so an estimate serves better than zeros.
    usage = result.usage or Usage(estimate_prompt(call.request), estimate_message(reply))
    response = ApiResponse(reply, result.stop, **asdict(usage), stop_sequence=result.stop_sequence)
    model = result.model or _name(call.account)
    if parsed.stream:
        body = await stream.finish(response, model)
    else:
        body = call.dialect.write_response(replace(parsed, model=model), response)
    if call.passes_through and call.dialect is responses:
        call.account.responses.keep(call.raw, body)
    return _json(body) if stream.response is None else stream.response


async def _fail(
    stream: AgentStream, dialect: Dialect, error: BaseException | Problem
) -> web.StreamResponse:
    problem = _problem(error)
    if stream.response is not None:
        await stream.fail(problem)
        return stream.response
    if not isinstance(error, ProviderError):
        return _error(dialect, problem)
    body = error.response.body or jsonio.dumps(dialect.write_error(problem))
    headers = {"content-type": "application/json", **error.response.headers}
    return _as_sent(HttpResponse(problem.status, headers, body))


def _refused(reason: object) -> Problem:
    return Problem(400, "invalid_request", f"The gateway refused the request: {reason}.")


def _problem(error: BaseException | Problem) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, Unsupported):
        return _refused(error)
    if isinstance(error, ProviderError):
        return Problem(error.response.status, "model_failed", str(error))
    if not isinstance(error, LimitReached):
        # Agents retry a 5xx for minutes, and a request that was refused would be refused again.
        kind = (400, "model_refused") if isinstance(error, Refusal) else (502, "model_failed")
        return Problem(*kind, secrets.redact_text(describe(error)))
    if error.status is Status.OUT_OF_CONTEXT:
        return _OVERFLOW
    status = error.status.value
    return Problem(400, status, f"This rollout has ended ({status}). Make no more calls.")


def _no_route(http: web.Request, dialect: Dialect) -> web.Response:
    routes = ", ".join(f"POST /v1{route}" for route in _POSTS)
    message = f"There is no {http.method} {http.path}, only {routes} and GET /v1/models."
    return _error(dialect, Problem(404, "unknown_url", message))


def _likely_dialect(http: web.Request, path: str) -> Dialect:
    versioned = "anthropic-version" in http.headers
    return anthropic if versioned or path.startswith(anthropic.PATH) else chat


def _name(account: Account) -> str:
    return account.model.describe()["model"]


def _as_sent(response: HttpResponse) -> web.Response:
    body = secrets.redact(response.body)
    return web.Response(body=body, status=response.status, headers=response.headers)


def _json(value: Json, status: int = 200) -> web.Response:
    body = secrets.redact(jsonio.dumps(value))
    return web.Response(body=body, status=status, content_type="application/json")


def _error(dialect: Dialect, problem: Problem) -> web.Response:
    response = _json(dialect.write_error(problem), problem.status)
    if problem.status < 500:
        response.headers["x-should-retry"] = "false"
    return response
