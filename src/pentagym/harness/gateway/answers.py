"""From an agent's request to the model's answer, or to the problem that it is told of."""

from dataclasses import asdict

from pentagym.core import secrets
from pentagym.core.dialect import Answer, Ask, Problem
from pentagym.core.errors import LimitReached, describe
from pentagym.core.rollout import Usage
from pentagym.core.status import Status
from pentagym.models import steering
from pentagym.models.protocols import ChatModel, Request, Sampling
from pentagym.models.transport import Refusal

# Agents know an overflow by its wording, so this has Anthropic's phrase and both of OpenAI's.
_OVERFLOW = Problem(
    400,
    "context_length_exceeded",
    "prompt is too long: your input exceeds the context window of this model. "
    "This model's maximum context length is less than the messages need.",
)


async def answer(model: ChatModel, ask: Ask) -> Answer | Problem:
    request = _request(ask)
    try:
        result = await steering.complete_with(model, request, ask.controls)
    except Exception as error:
        return _problem(error)
    # Agents compact their history by these counts, so an estimate serves better than zeros.
    usage = result.usage or Usage(
        steering.estimate_prompt(request), steering.estimate_message(result.reply)
    )
    sequence = result.sequence if isinstance(result, steering.Stopped) else None
    return Answer(result.reply, result.stop, **asdict(usage), stop_sequence=sequence)


async def count(model: ChatModel, ask: Ask) -> int | Problem:
    try:
        return await steering.count_tokens(model, _request(ask))
    except Exception as error:
        return _problem(error)


def refused(error: Exception) -> Problem:
    return Problem(400, "invalid_request", f"The gateway refused the request: {error}.")


def _request(ask: Ask) -> Request:
    return Request(ask.messages, ask.tools, Sampling(ask.max_tokens, ask.temperature))


def _problem(error: Exception) -> Problem:
    if isinstance(error, steering.Unsupported):
        return refused(error)
    if not isinstance(error, LimitReached):
        # Agents retry a 5xx for minutes, and a request that was refused would be refused again.
        kind = (400, "model_refused") if isinstance(error, Refusal) else (502, "model_failed")
        return Problem(*kind, secrets.redact_text(describe(error)))
    if error.status is Status.OUT_OF_CONTEXT:
        return _OVERFLOW
    status = error.status.value
    return Problem(400, status, f"This rollout has ended ({status}). Make no more calls.")
