"""A chat model behind an endpoint that speaks one of the OpenAI and Anthropic APIs."""

import asyncio
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pentagym.core import defaults, jsonio
from pentagym.core.dialects import anthropic, chat, responses
from pentagym.core.dialects.base import NO_CONTROLS, REFUSAL, Dialect, Json, Response
from pentagym.core.errors import InputError, LimitReached, ModelFailure, unknown
from pentagym.core.messages import Message
from pentagym.core.rollout import Stop, Usage
from pentagym.core.settings import check_seconds
from pentagym.core.status import Status
from pentagym.models.controls import Unsupported, cut_at_stop
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.fields import (
    for_foreign_turns,
    merged,
    read_extra_body,
    refused_fields,
    without,
)
from pentagym.models.endpoint.relay import ProviderError, Relay
from pentagym.models.endpoint.transport import Refusal, Transport
from pentagym.models.protocols import (
    ChatModel,
    Completion,
    HttpRequest,
    HttpResponse,
    Request,
    Sink,
)

log = logging.getLogger("pentagym")

_CONTEXT_SIZE = re.compile(r"maximum context length (?:is|of) (\d+)")
_PROMPT_SIZE = re.compile(
    r"(?<!least )(?<!bound for )\b(\d+) (?:in the messages|input tokens|tokens from the in)"
)
_BOTH_SIZES = (
    re.compile(r"exceed context limit: (?P<prompt>\d+) \+ \d+ > (?P<context>\d+)"),  # Anthropic
    re.compile(r"must be <= (?P<context>\d+)\. Given: (?P<prompt>\d+) `inputs`"),  # TGI
)
_ALL_AND_OUTPUT = re.compile(r"requested about (\d+) tokens \(.*?(\d+) in the output")  # OpenRouter


Api = Literal["chat", "responses", "anthropic"]
Reply = tuple[Response, str | None]
"""A response, and the stop sequence that ended it if the server names one."""

_DIALECTS: dict[str, Dialect] = {
    "chat": chat,
    "responses": responses,
    "anthropic": anthropic,
}
# The routes other than a model call whose body names the chat model.
_OF_THE_MODEL = (anthropic.COUNT_PATH, responses.COUNT_PATH, "/responses/compact")
_WITHHELD = {
    "content_filter": "The provider's content filter withheld the reply.",
    "pause_turn": "The provider paused the turn, so the reply is unfinished.",
    "schema_enforcement_failed": "The provider could not hold the reply to its schema.",
}
_CANARY = Request([Message("user", "Reply with OK.")])


class _Overflow(Exception):
    """The prompt and the token limit together do not fit the context."""


class Endpoint(ChatModel):
    """`model` at `base_url`. `timeout` is the seconds that one attempt at one call may take.

    Without `api_key`, OPENAI_API_KEY is sent only to the server that OPENAI_BASE_URL names, or to
    OpenAI if that is unset. For `api="anthropic"` the same goes for ANTHROPIC_API_KEY and
    ANTHROPIC_BASE_URL. A pickled Endpoint holds its key.

    `extra_body` holds fields for every request, such as `{"reasoning_effort": "low"}`. They
    replace the request's own, objects are merged, and None removes a field.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        api: Api = "chat",
        api_key: str | None = None,
        timeout: float = defaults.CALL_TIMEOUT,
        extra_body: Mapping[str, Any] | str | None = None,
    ) -> None:
        if not isinstance(model, str) or not isinstance(base_url, str):
            raise InputError("An Endpoint needs the model's name and its base URL, both as text.")
        if not isinstance(api_key, str | None):
            raise InputError(f"The API key must be text, not {type(api_key).__name__}.")
        if not model.strip():
            raise InputError("The model name is empty.")
        check_seconds(timeout=timeout)
        if api not in _DIALECTS:
            raise InputError(unknown("api", api, _DIALECTS))
        self._model = model
        self._api = api
        self._address = Address(base_url, api_key, _DIALECTS[api].PATH)
        self._timeout = timeout
        self._extra_body = read_extra_body(extra_body)
        self._transports: dict[asyncio.AbstractEventLoop, Transport[Reply]] = {}
        self._unsupported: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Endpoint({self._model!r}, {self._address.base_url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_transports": {}}

    @property
    def api(self) -> str:
        return self._api

    @property
    def native_controls(self) -> bool:
        return True

    def describe(self) -> dict[str, str]:
        extra = {"extra_body": jsonio.dumps(self._extra_body).decode()} if self._extra_body else {}
        return {"model": self._model, "base_url": self._address.base_url} | extra

    async def complete(self, request: Request) -> Completion:
        if request.original is not None and request.original.path == _DIALECTS[self._api].PATH:
            body = self._own_body(request.original.body, self._extra_body)
            return await self._pass_on(request, replace(request.original, body=body))
        if request.unsupported:
            raise Unsupported(request.unsupported)
        if self._api == "responses" and request.controls.stop:  # cut below, so it must be whole
            request = replace(request, sink=None)
        max_tokens = request.sampling.max_tokens
        if max_tokens is None and self._api == "anthropic":
            max_tokens = anthropic.DEFAULT_MAX_TOKENS
        try:
            completion = completion_of(
                await self._post(request, max_tokens), "token_limit", self._model
            )
        except _Overflow as overflow:
            completion = await self._fit(request, max_tokens, str(overflow))
        if self._api == "responses":  # which has no stop sequences
            return cut_at_stop(completion, request.controls.stop)
        return completion

    async def forward(self, request: HttpRequest, sink: Sink) -> HttpResponse:
        if request.path in _OF_THE_MODEL:
            with suppress(ValueError):  # the provider says what is wrong with it
                request = replace(request, body=self._own_body(request.body, {}))
        return await self._relay(sink).forward(request)

    async def close(self) -> None:
        if transport := self._transports.pop(asyncio.get_running_loop(), None):
            await transport.close()

    async def _pass_on(self, request: Request, sent: HttpRequest) -> Completion:
        """The agent gets the provider's response whether or not we can read it."""
        relay = self._relay(request.sink)
        try:
            response = await relay.pass_on(sent)
        except ProviderError as error:
            adjusted = for_foreign_turns(raw := jsonio.loads_exact(sent.body), str(error))
            streams = raw.get("stream") and not request.unsupported
            if streams and "stream" in refused_fields(str(error), self._api):
                adjusted = without(adjusted, {"stream"})
            if adjusted == raw:
                raise
            return await self._pass_on(request, replace(sent, body=jsonio.dumps(adjusted)))
        try:
            reply = self._read(jsonio.loads(relay.body(response)))
            completion = completion_of(reply, "token_limit", self._model)
        except (ValueError, ModelFailure) as error:
            why = request.unsupported or str(error)
            blank = Completion(Message("assistant"), model=self._model, response=response)
            filtered = str(error) == _WITHHELD["content_filter"]
            return replace(blank, refused=filtered, unsupported=why)
        return replace(completion, response=response, unsupported=request.unsupported)

    def _own_body(self, body: bytes, extra: Json) -> bytes:
        """An agent's body, for this model."""
        if not isinstance(raw := jsonio.loads_exact(body), dict):
            raise ValueError("the request must be a JSON object")
        own = merged(_DIALECTS[self._api].without_own_state(raw), extra) | {"model": self._model}
        return body if own == raw else jsonio.dumps(own)

    async def _post(self, request: Request, max_tokens: int | None) -> Reply:
        """Leave out the optional fields that the server refuses, from now on."""
        refusals = ""
        while True:
            raw = for_foreign_turns(self._write(request, max_tokens), refusals)
            try:
                return await self._send(request, jsonio.dumps(raw))
            except Refusal as refusal:
                if refusal.overflow:
                    raise _Overflow(str(refusal)) from None
                named = refused_fields(str(refusal), self._api)
                fields = {field for field in named if without(raw, {field}) != raw}
                if "temperature" in fields - self._unsupported:
                    log.warning("%s refuses a temperature, so it uses its own.", self._model)
                self._unsupported |= fields
                refusals += str(refusal)
                if for_foreign_turns(self._write(request, max_tokens), refusals) == raw:
                    raise

    async def _send(self, request: Request, body: bytes) -> Reply:
        if request.original is None:
            return await self._transport().post(body)
        call = HttpRequest("POST", _DIALECTS[self._api].PATH, body=body)
        return await self._relay(request.sink).translate(call, self._read, self._model)

    async def _fit(self, request: Request, max_tokens: int | None, refusal: str) -> Completion:
        """Tell a long prompt, which is scored, from a high token limit. Their errors read alike."""
        if 0 < (room := _room_left(refusal)) < (max_tokens or math.inf):
            with suppress(_Overflow):
                return completion_of(await self._post(request, room), "context_limit", self._model)
        try:
            # The Responses API takes no limit under 16.
            await self._post(
                replace(request, controls=NO_CONTROLS, sink=None),
                16 if self._api == "responses" else 1,
            )
        except _Overflow as overflow:
            raise LimitReached(Status.OUT_OF_CONTEXT) from overflow
        raise ModelFailure(
            "The prompt fits the model's context, but not together with the token limit. "
            f"Set a lower --max-tokens. {refusal}"
        )

    def _relay(self, sink: Sink | None) -> Relay:
        return Relay(self._transport().connection, _DIALECTS[self._api], sink)

    def _transport(self) -> Transport[Reply]:
        return self._transports.get(asyncio.get_running_loop()) or self._open()

    def _open(self) -> Transport[Reply]:
        for loop in list(self._transports):
            if loop.is_closed():
                self._transports.pop(loop, None)
        path = _DIALECTS[self._api].PATH
        transport = Transport(self._address, path, self._read, self._canary, self._timeout)
        self._transports[asyncio.get_running_loop()] = transport
        return transport

    def _read(self, raw: Any) -> Reply:
        response, sequence = _DIALECTS[self._api].read_response(raw), raw.get("stop_sequence")
        reply, finish, _ = response
        if not reply.tool_calls:
            if finish in ("tool_calls", "function_call"):
                raise ValueError("the reply ended for a tool call, yet holds none")
            ended = raw.get("status") if self._api == "responses" else finish
            if not ended and not reply.content.strip():
                raise ValueError("the reply is empty, with no reason for its end")
        return response, sequence if isinstance(sequence, str) else None

    def _canary(self) -> bytes:
        return jsonio.dumps(self._write(_CANARY, 16))

    def _write(self, request: Request, max_tokens: int | None) -> Json:
        try:
            raw = _DIALECTS[self._api].write_request(
                self._model,
                request.messages,
                request.tools,
                max_tokens=max_tokens,
                temperature=request.sampling.temperature,
                controls=request.controls,
            )
        except ValueError as error:
            raise Unsupported(str(error)) from None
        raw = without(self._optional_fields(request) | raw, self._unsupported)
        return merged(raw, self._extra_body)

    def _optional_fields(self, request: Request) -> Json:
        fields: Json = {}
        if request.sink is not None and request.original is not None:
            fields["stream"] = True
            if self._api == "chat":
                fields["stream_options"] = {"include_usage": True}
        if self._api == "responses":
            fields["include"] = ["reasoning.encrypted_content"]
        # Writing to the cache costs more, so only a prompt that is likely to be continued is.
        continued = request.tools or any(m.role == "assistant" for m in request.messages)
        if self._api == "anthropic" and continued:
            fields["cache_control"] = {"type": "ephemeral"}
        return fields


def completion_of(parsed: Reply, cut_off: Stop, model: str | None = None) -> Completion:
    """`cut_off` is the stop reason to record if the reply hit its token limit."""
    (reply, finish, counts), sequence = parsed
    usage = Usage(*counts) if counts else None
    if finish in _WITHHELD:
        raise ModelFailure(_WITHHELD[finish])
    if sequence is not None:
        return Completion(reply, "end", usage, model=model, stop_sequence=sequence)
    stop: Stop = "end"
    if finish in ("length", "max_tokens"):
        stop = cut_off
    elif finish in ("model_length", "model_context_window_exceeded"):
        stop = "context_limit"
    return Completion(reply, stop, usage, model=model, refused=finish == REFUSAL)


def _room_left(refusal: str) -> int:
    """How many tokens would still fit after the prompt, where the server gave exact counts."""
    for pattern in _BOTH_SIZES:
        if both := pattern.search(refusal):
            return int(both["context"]) - int(both["prompt"])
    if not (context := _CONTEXT_SIZE.search(refusal)):
        return 0
    if requested := _ALL_AND_OUTPUT.search(refusal):
        return int(context[1]) - int(requested[1]) + int(requested[2])
    prompt = _PROMPT_SIZE.search(refusal)
    return int(context[1]) - int(prompt[1]) if prompt else 0
