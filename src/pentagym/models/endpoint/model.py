"""A chat model behind an endpoint that speaks one of the OpenAI and Anthropic APIs."""

import asyncio
import math
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from pentagym.core import defaults, jsonio
from pentagym.core.dialects import anthropic, chat, responses
from pentagym.core.dialects.base import NO_CONTROLS, Dialect, Response
from pentagym.core.errors import InputError, LimitReached, ModelFailure, unknown
from pentagym.core.messages import Message
from pentagym.core.rollout import Stop, Usage
from pentagym.core.settings import check_seconds
from pentagym.core.status import Status
from pentagym.models.controls import Unsupported, cut_at_stop
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.transport import Refusal, Transport
from pentagym.models.protocols import ChatModel, Completion, Request

_UNSUPPORTED = re.compile(r"unsupported|not (supported|permitted|allowed)|instead", re.IGNORECASE)
# `max_tokens` is given up only for a server that names its successor, or it would go unenforced.
_OPTIONAL_FIELDS = {"max_tokens": "max_completion_tokens", "reasoning_content": "reasoning_content"}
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
_CANARY = Request([Message("user", "Reply with OK.")])


class _Overflow(Exception):
    """The prompt and the token limit together do not fit the context."""


class Endpoint(ChatModel):
    """`model` at `base_url`. `timeout` is the seconds that one attempt at one call may take.

    Without `api_key`, OPENAI_API_KEY is sent only to the server that OPENAI_BASE_URL names, or to
    OpenAI if that is unset. For `api="anthropic"` the same goes for ANTHROPIC_API_KEY and
    ANTHROPIC_BASE_URL. A pickled Endpoint holds its key.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        api: Api = "chat",
        api_key: str | None = None,
        timeout: float = defaults.CALL_TIMEOUT,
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
        self._transports: dict[asyncio.AbstractEventLoop, Transport[Reply]] = {}
        self._unsupported: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Endpoint({self._model!r}, {self._address.base_url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_transports": {}}

    @property
    def native_controls(self) -> bool:
        return True

    def describe(self) -> dict[str, str]:
        return {"model": self._model, "base_url": self._address.base_url}

    async def complete(self, request: Request) -> Completion:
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

    async def close(self) -> None:
        if transport := self._transports.pop(asyncio.get_running_loop(), None):
            await transport.close()

    async def _post(self, request: Request, max_tokens: int | None) -> Reply:
        transport = self._transports.get(asyncio.get_running_loop()) or self._open()
        while True:
            left_out, body = self._unsupported, self._write(request, max_tokens)
            try:
                return await transport.post(body)
            except Refusal as refusal:
                if refusal.overflow:
                    raise _Overflow(str(refusal)) from None
                fields = _unsupported_fields(str(refusal)) - left_out
                if self._api != "chat" or not fields:
                    raise
                self._unsupported |= fields

    async def _fit(self, request: Request, max_tokens: int | None, refusal: str) -> Completion:
        """Tell a long prompt, which is scored, from a high token limit. Their errors read alike."""
        if 0 < (room := _room_left(refusal)) < (max_tokens or math.inf):
            with suppress(_Overflow):
                return completion_of(await self._post(request, room), "context_limit", self._model)
        try:
            # The Responses API takes no limit under 16.
            await self._post(
                replace(request, controls=NO_CONTROLS), 16 if self._api == "responses" else 1
            )
        except _Overflow as overflow:
            raise LimitReached(Status.OUT_OF_CONTEXT) from overflow
        raise ModelFailure(
            "The prompt fits the model's context, but not together with the token limit. "
            f"Set a lower --max-tokens. {refusal}"
        )

    def _open(self) -> Transport[Reply]:
        for loop in list(self._transports):
            if loop.is_closed():
                self._transports.pop(loop, None)
        canary = partial(self._write, _CANARY, 16)
        path = _DIALECTS[self._api].PATH
        transport = Transport(self._address, path, self._read, canary, self._timeout)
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

    def _write(self, request: Request, max_tokens: int | None) -> bytes:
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
        # Try `max_tokens` first: servers reject it loudly, but ignore its successor silently.
        if max_tokens is not None and "max_tokens" in self._unsupported:
            raw["max_completion_tokens"] = raw.pop("max_tokens")
        if "reasoning_content" in self._unsupported:
            for message in raw["messages"]:
                message.pop("reasoning_content", None)
        return jsonio.dumps(raw)


def completion_of(parsed: Reply, cut_off: Stop, model: str | None = None) -> Completion:
    """`cut_off` is the stop reason to record if the reply hit its token limit."""
    (reply, finish, counts), sequence = parsed
    usage = Usage(*counts) if counts else None
    if finish == "content_filter":
        raise ModelFailure("The provider's content filter withheld the reply.")
    if finish == "pause_turn":
        raise ModelFailure("The provider paused the turn, so the reply is unfinished.")
    if sequence is not None:
        return Completion(reply, "end", usage, model=model, stop_sequence=sequence)
    stop: Stop = "end"
    if finish in ("length", "max_tokens"):
        stop = cut_off
    elif finish in ("model_length", "model_context_window_exceeded"):
        stop = "context_limit"
    return Completion(reply, stop, usage, model=model)


def _unsupported_fields(refusal: str) -> set[str]:
    """The optional request fields that this error message rejects."""
    if not _UNSUPPORTED.search(refusal):
        return set()
    return {field for field, sign in _OPTIONAL_FIELDS.items() if sign in refusal}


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
