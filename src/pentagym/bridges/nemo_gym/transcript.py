"""A rollout's turns as the `response` that Gym's verifiers and trainers read."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pentagym.core.dialects import parts, responses
from pentagym.core.dialects.base import ApiRequest, ApiResponse, Json
from pentagym.core.messages import Message
from pentagym.core.rollout import Turn

_BLANK = Message("assistant")
THINKING = re.compile(r"<think>(.*?)</think>", re.DOTALL)


def without_thinking(reply: Message) -> Message:
    """As Gym's model server does, so that no verifier takes a guess in there for the answer."""
    if not (found := THINKING.findall(reply.content)):
        return reply
    reasoning = "".join([reply.reasoning or "", *found])
    return replace(reply, content=THINKING.sub("", reply.content), reasoning=reasoning)


def is_only_reasoning(reply: Message) -> bool:
    thought = reply.reasoning or THINKING.search(reply.content)
    return bool(thought) and not (reply.tool_calls or without_thinking(reply).content)


def write_response(turns: Sequence[Turn], tail: Sequence[Message], *, tokens: bool) -> Json:
    """Write one branch. The output is everything after the first turn's prompt."""
    used = [turn.usage for turn in turns if turn.usage is not None]
    counts = sum(u.prompt_tokens for u in used), sum(u.completion_tokens for u in used)
    request = ApiRequest("policy", (_BLANK,), turns[0].tools if turns else ())
    response = responses.write_response(
        request, ApiResponse(_BLANK, turns[-1].stop if turns else "context_limit", *counts)
    )
    response["output"] = _output(turns, tokens) + write_inputs(tail) if turns else []
    return response if used else response | {"usage": None}


def write_overflow(turns: Sequence[Turn] = (), tail: Sequence[Message] = ()) -> Json:
    """Gym's model server answers a prompt that is too long with an empty reply that is cut off."""
    tools = turns[0].tools if turns else ()
    last = Turn(None, tuple(tail), _BLANK, tools=tools, stop="token_limit")
    return write_response([*turns, last], (), tokens=False)


def write_inputs(messages: Sequence[Message]) -> list[Json]:
    """Unlike a provider, Gym takes any call id, and a result must cite its call's unchanged."""
    items: list[Json] = []
    for message in messages:
        if message.role == "tool":
            result = {"call_id": message.tool_call_id or "", "output": _content(message)}
            items.append({"type": "function_call_output"} | result)
        elif message.role == "assistant":
            items += responses.write_output(message)
        else:
            items.append({"type": "message", "role": message.role, "content": _content(message)})
    return items


def _content(message: Message) -> str | list[Json]:
    """Raises ValueError for audio, which has no place in Gym's items."""
    return list(map(parts.write_responses, message.parts)) if message.media else message.content


def token_fields(prompt_ids: list[int], sampled_ids: list[int], logprobs: list[float]) -> Json:
    return {
        "prompt_token_ids": prompt_ids,
        "generation_token_ids": sampled_ids,
        "generation_log_probs": logprobs,
    }


def _output(turns: Sequence[Turn], tokens: bool) -> list[Json]:
    items: list[Json] = []
    seen: list[int] = []
    for turn in turns:
        if items:
            items += write_inputs(turn.inputs)
        items += _said(turn)
        if tokens and turn.tokens is not None:
            # Gym wants the whole prompt each time, on the last item of a turn.
            prompt = seen + turn.tokens.prompt_ids
            items[-1] |= token_fields(prompt, turn.tokens.sampled_ids, turn.tokens.logprobs)
            seen = prompt + turn.tokens.sampled_ids
    return items


def _said(turn: Turn) -> list[Json]:
    """As from Gym's model server: reasoning is in a summary, and no empty message follows it."""
    reply = without_thinking(turn.reply)
    status = "completed" if turn.stop == "end" else "incomplete"
    if reply.reasoning or reply is not turn.reply:
        thought = responses.write_output(Message("assistant", reasoning=reply.reasoning or " "))[0]
        texts = [*filter(None, [turn.reply.reasoning]), *THINKING.findall(turn.reply.content)]
        thought["summary"] = [{"type": "summary_text", "text": text} for text in texts]
        if is_only_reasoning(turn.reply):
            return [thought]
        return [thought, *responses.write_output(replace(reply, reasoning=""), status)]
    return responses.write_output(reply, status)
