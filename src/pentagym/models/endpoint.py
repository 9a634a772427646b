"""A chat model behind any OpenAI-compatible Chat Completions endpoint."""

import asyncio
import math
import re
from functools import partial
from typing import Any

from pentagym.core import jsonio
from pentagym.core.chat_completions import Response, read_response, write_request
from pentagym.core.errors import InputError, LimitReached, ModelFailure
from pentagym.core.messages import Message
from pentagym.core.rollout import Stop, Usage
from pentagym.core.status import Status
from pentagym.models.address import Address
from pentagym.models.protocols import Completion, Request
from pentagym.models.transport import Refusal, Transport

_CANARY = Request([Message("user", "Reply with OK.")])
_UNSUPPORTED = re.compile(r"unsupported|not (supported|permitted|allowed)|instead", re.IGNORECASE)
# `max_tokens` is given up only for a server that names its successor, or it would go unenforced.
_OPTIONAL_FIELDS = {"max_tokens": "max_completion_tokens", "reasoning_content": "reasoning_content"}
_CONTEXT_SIZE = re.compile(r"maximum context length (?:is|of) (\d+)")
_PROMPT_SIZE = re.compile(r"(?<!least )\b(\d+) (?:in the messages|input tokens|tokens from the in)")


class Endpoint:
    """`model` at `base_url`. `timeout` is the seconds that one attempt at one call may take.

    Without `api_key`, OPENAI_API_KEY is sent only to the server that OPENAI_BASE_URL names, or to
    OpenAI if that is unset. A pickled Endpoint holds its key.
    """

    def __init__(
        self, model: str, base_url: str, *, api_key: str | None = None, timeout: float = 600.0
    ) -> None:
        if not model.strip():
            raise InputError("The model name is empty.")
        if not 0 < timeout < math.inf:
            raise InputError(f"The timeout must be a positive number of seconds, not {timeout}.")
        self._model = model
        self._address = Address(base_url, api_key)
        self._timeout = timeout
        self._transports: dict[asyncio.AbstractEventLoop, Transport[Response]] = {}
        self._unsupported: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Endpoint({self._model!r}, {self._address.base_url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_transports": {}}

    def describe(self) -> dict[str, str]:
        return {"model": self._model, "base_url": self._address.base_url}

    async def complete(self, request: Request) -> Completion:
        transport = self._transports.get(asyncio.get_running_loop()) or self._open()
        max_tokens = request.sampling.max_tokens
        cut_off: Stop = "token_limit"
        while True:
            left_out = self._unsupported
            try:
                return _completion(await transport.post(self._write(request, max_tokens)), cut_off)
            except Refusal as refusal:
                if refusal.overflow:
                    room = _room_left(str(refusal))
                    if cut_off == "context_limit" or not 0 < room < (max_tokens or 0):
                        raise LimitReached(Status.OUT_OF_CONTEXT) from refusal
                    # The prompt fits and only the allowance does not, so the policy may yet answer.
                    max_tokens, cut_off = room, "context_limit"
                elif fields := _unsupported_fields(str(refusal)) - left_out:
                    self._unsupported |= fields
                else:
                    raise

    async def close(self) -> None:
        if transport := self._transports.pop(asyncio.get_running_loop(), None):
            await transport.close()

    def _open(self) -> Transport[Response]:
        for loop in list(self._transports):
            if loop.is_closed():
                self._transports.pop(loop, None)
        canary = partial(self._write, _CANARY, 16)
        transport = Transport(
            self._address, "/chat/completions", read_response, canary, self._timeout
        )
        self._transports[asyncio.get_running_loop()] = transport
        return transport

    def _write(self, request: Request, max_tokens: int | None) -> bytes:
        raw = write_request(
            self._model,
            request.messages,
            request.tools,
            max_tokens=max_tokens,
            temperature=request.sampling.temperature,
        )
        # The old name goes first: a server without it says so, one without the new name is silent.
        if max_tokens is not None and "max_tokens" in self._unsupported:
            raw["max_completion_tokens"] = raw.pop("max_tokens")
        if "reasoning_content" in self._unsupported:
            for message in raw["messages"]:
                message.pop("reasoning_content", None)
        return jsonio.dumps(raw)


def _completion(response: Response, cut_off: Stop) -> Completion:
    reply, finish, usage = response
    if finish == "content_filter":
        raise ModelFailure("The provider's content filter withheld the reply.")
    stop: Stop = "end"
    if finish in ("length", "max_tokens"):
        stop = cut_off
    elif finish in ("model_length", "model_context_window_exceeded"):
        stop = "context_limit"
    return Completion(reply, stop, Usage(*usage) if usage else None)


def _unsupported_fields(refusal: str) -> set[str]:
    """Those that the server refuses and that we can do without."""
    if not _UNSUPPORTED.search(refusal):
        return set()
    return {field for field, sign in _OPTIONAL_FIELDS.items() if sign in refusal}


def _room_left(refusal: str) -> int:
    """How many tokens would still fit after the prompt, where the server gave exact counts."""
    context, prompt = _CONTEXT_SIZE.search(refusal), _PROMPT_SIZE.search(refusal)
    return int(context[1]) - int(prompt[1]) if context and prompt else 0
