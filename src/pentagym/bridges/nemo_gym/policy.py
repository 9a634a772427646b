"""Gym's model server as the model of one rollout. It gives the ids that the trainer sampled."""

import asyncio
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from pentagym.bridges.nemo_gym.client import Client, Jar, Reply
from pentagym.bridges.nemo_gym.transcript import token_fields
from pentagym.core import chat_completions, jsonio
from pentagym.core.clock import TimeLimit
from pentagym.core.dialect import NO_CONTROLS, Controls, Json
from pentagym.core.errors import Failure, LimitReached, ModelFailure, RunError
from pentagym.core.messages import Message
from pentagym.core.rollout import Tokens, Usage
from pentagym.core.status import Status
from pentagym.models import faults, steering
from pentagym.models.protocols import ChatModel, Completion, Request

_PATH = chat_completions.PATH
_WAITS = (0.2, 1.0)
"""Seconds before each further attempt. The model server retries its own calls too."""
_THOUGHT = re.compile(r"<think>(.*?)</think>\s*", re.DOTALL)


class GymPolicy:
    def __init__(self, client: Client, top_p: float | None, timeout: float) -> None:
        self._client = client
        self._top_p = top_p
        self._timeout = timeout
        self._jar: Jar = {}  # which keeps a rollout on one replica, and so on its prefix cache
        self._sampled: list[tuple[Message, Tokens]] = []

    def describe(self) -> dict[str, str]:
        return {"model": "policy_model"}

    async def complete(self, request: Request) -> Completion:
        return await self.complete_with(request, NO_CONTROLS)

    async def complete_with(self, request: Request, controls: Controls) -> Completion:
        reply = await self._post(jsonio.dumps(self._write(request, controls)))
        try:
            completion = _read(reply.parsed(), list(request.known_ids))
        except ValueError as error:
            raise ModelFailure(f"{self._client} sent a reply that is of no use: {error}.") from None
        if completion.tokens is not None:
            self._sampled.append((completion.reply, completion.tokens))
        return completion

    async def close(self) -> None:
        """The client is shared, and outlives this rollout."""

    def _write(self, request: Request, controls: Controls) -> Json:
        # NeMo RL refuses any sampling but its own, and Gym any field that it does not know.
        top_p = controls.top_p if self._top_p is None else self._top_p
        raw = chat_completions.write_request(
            "policy_model",
            [_with_thought(message) for message in request.messages],
            request.tools,
            max_tokens=request.sampling.max_tokens,
            temperature=request.sampling.temperature,
            controls=replace(controls, top_p=top_p, hints={}),
        )
        if request.known_ids:
            # From these, the trainer's server continues the sampled ids and does not encode again.
            last, ids = request.known_messages - 1, list(request.known_ids)
            tokens = next(t for reply, t in self._sampled if reply is request.messages[last])
            prompt = ids[: len(ids) - len(tokens.sampled_ids)]
            raw["messages"][last] |= token_fields(prompt, tokens.sampled_ids, tokens.logprobs)
        return raw

    async def _post(self, body: bytes) -> Reply:
        waits = iter(_WAITS)
        while True:
            try:
                async with TimeLimit(self._timeout):
                    reply = await self._client.send(_PATH, body, self._jar)
            except TimeoutError:
                late = f"{self._client} took over {self._timeout:g} s (--call-timeout)."
                raise ModelFailure(late) from None
            except Failure as error:
                problem: Exception = RunError(f"{error}. Start Gym with gym.yaml, or give --model.")
            else:
                if reply.status == 200:
                    return reply
                problem = self._problem(reply)
            if (wait := next(waits, None)) is None:
                raise problem
            await asyncio.sleep(wait)

    def _problem(self, reply: Reply) -> Exception:
        """One that may pass. Any other is raised."""
        kind = faults.from_status(self._client.address, reply.status, {}, reply.body).kind
        if kind is faults.Kind.OVERFLOW:
            raise LimitReached(Status.OUT_OF_CONTEXT)
        problem = ModelFailure(self._client.complaint(_PATH, reply))
        if kind not in (faults.Kind.PASSING, faults.Kind.BUSY):
            raise problem
        return problem


@dataclass(frozen=True)
class WithTopP:
    """An endpoint that is sent a row's `top_p` with every call."""

    model: ChatModel
    top_p: float

    def describe(self) -> dict[str, str]:
        return self.model.describe()

    async def complete(self, request: Request) -> Completion:
        return await self.complete_with(request, NO_CONTROLS)

    async def complete_with(self, request: Request, controls: Controls) -> Completion:
        controls = replace(controls, top_p=self.top_p)
        return await steering.complete_with(self.model, request, controls)

    async def close(self) -> None:
        """The model is shared, and outlives this rollout."""


def _read(raw: Any, known_ids: list[int]) -> Completion:
    reply, finish, counts = chat_completions.read_response(raw)
    if finish == "content_filter":
        raise ValueError("a filter withheld it")
    message = raw["choices"][0]["message"]
    sampled = message.get("generation_token_ids") is not None
    if finish == "length" and not (sampled or counts or reply.content or reply.tool_calls):
        raise LimitReached(Status.OUT_OF_CONTEXT)  # Gym makes this reply up when nothing fits
    if known_ids and not sampled:
        raise ValueError("it has no token ids, though the last one had")
    if thought := _THOUGHT.match(reply.content):
        reply = replace(reply, content=reply.content[thought.end() :], reasoning=thought[1])
    return Completion(
        reply,
        "token_limit" if finish == "length" else "end",
        Usage(*counts) if counts else None,
        _tokens(message, known_ids) if sampled else None,
    )


def _tokens(message: Json, known_ids: list[int]) -> Tokens:
    prompt, sampled, logprobs = (message.get(name) for name in token_fields([], [], []))
    if not (isinstance(prompt, list) and isinstance(sampled, list) and isinstance(logprobs, list)):
        raise ValueError("one of its three token fields is not a list")
    if len(sampled) != len(logprobs) or not all(map(_is_finite, logprobs)):
        raise ValueError("generation_log_probs is not a finite number for each token")
    if prompt[: len(known_ids)] != known_ids:
        raise ValueError("its prompt_token_ids do not continue the ids of the turn before")
    return Tokens(prompt[len(known_ids) :], sampled, logprobs)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _with_thought(message: Message) -> Message:
    """Gym carries reasoning in the text, and takes it out again where the model wants that."""
    if not message.reasoning:
        return message
    text = f"<think>{message.reasoning}</think>{message.content}"
    return replace(message, content=text, reasoning="")
