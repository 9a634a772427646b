"""Read what a model replied, whole or as the chunks of a stream, and its token counts."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from pentagym.core.messages import Message, ToolSpec, joined
from pentagym.core.rollout import Usage
from pentagym.traces.records import Call, Json, Notes
from pentagym.traces.shapes.messages import (
    are_messages,
    are_parts,
    is_message,
    plain,
    read_messages,
)
from pentagym.traces.shapes.requests import read_response_format, read_tools
from pentagym.traces.shapes.values import (
    check_not_truncated,
    decoded,
    dig,
    first,
    number,
    obj,
    objects,
    snake,
    text,
)

_PROMPT = ("prompt_tokens", "input_tokens", "prompt_token_count")
_COMPLETION = ("completion_tokens", "output_tokens", "candidates_token_count")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_LANGCHAIN_DETAILS = ("input_token_details", "prompt_token_details")
# Anthropic and Bedrock leave these out of `input_tokens`. All others count them in the prompt.
_READ_APART = ("cache_read_input_tokens",)
_WRITTEN_APART = ("cache_creation_input_tokens", "cache_write_input_tokens")
_READ = ("cached_tokens", "cached_input_tokens", "cached_content_token_count", "cache_read")
_READ_OTHER = ("prompt_cache_hit_tokens", "cache_read_tokens")
_WRITTEN = ("cache_write_tokens", "cache_creation_tokens", "cache_creation")

FAILED = "the model call failed"

_CUT_OFF = {"length", "max_tokens", "max_output_tokens"}
_WRAPPERS = ("output", "response", "result", "body", "message", "completion")


@dataclass(slots=True)
class Reply:
    messages: list[Message]
    """There are several if the provider, or the logger, ran tools in between."""
    call: Call = field(default_factory=Call)
    system: str = ""
    """The Responses API repeats this and the tools, which may be the only record of them."""
    tools: tuple[ToolSpec, ...] | None = None
    continues: str = ""
    guessed: bool = False
    """It is in no known shape, so it was taken as the reply's text."""
    unknown: bool = False
    """It is guessed and is JSON, which may be a structured reply or some framework's wrapper."""


def read_reply(value: Any, notes: Notes) -> Reply | None:
    """Return None if no reply was logged."""
    body = _from_stream(decoded(value))
    if body in (None, "", "null", [], {}):
        return None
    while isinstance(body, dict) and (inner := _wrapped(body)):
        body = inner
    facts = snake(body) if isinstance(body, dict) else {}
    if _is_error(facts):
        raise ValueError(FAILED)
    raw, ending = _find(body, facts, notes)
    if raw is None:
        check_not_truncated(body)
        messages = [Message("assistant", text(value))]
        return Reply(messages, guessed=True, unknown=not isinstance(body, str))
    messages = _merged(read_messages(raw, notes))
    if not any(message.role == "assistant" for message in messages):
        return None
    reply = Reply(messages, _call(facts, ending))
    if isinstance(facts.get("output"), list):
        reply.system = plain(facts.get("instructions"), notes)
        reply.tools = read_tools(facts.get("tools"))
        reply.call.response_format = read_response_format(facts)
        reply.continues = text(facts.get("previous_response_id"))
    return reply


def is_cut_off(reason: Any) -> bool:
    return text(reason).lower() in _CUT_OFF


def _wrapped(body: Json) -> Json | None:
    """A response inside one more object, as SDKs and HTTP logs keep it."""
    if "role" in body:
        return None
    for key in _WRAPPERS:
        inner = obj(body.get(key))
        if is_message(inner) or is_message(inner.get("message")) or "choices" in inner:
            return {name: value for name, value in body.items() if name not in _WRAPPERS} | inner
        if inner.get("object") == "response":
            return inner
    return None


def _is_error(facts: Json) -> bool:
    error = facts.get("error")
    from_api = isinstance(error, dict) and "message" in error
    return from_api or (facts.get("object") == "response" and facts.get("status") == "failed")


def _find(body: Any, facts: Json, notes: Notes) -> tuple[list[Any] | None, Json]:
    """The raw messages, and the object that says why they end."""
    if is_message(body):
        return [body], snake(obj(body.get("kwargs"))) or facts
    if are_messages(body):
        return body, obj(body[-1])
    if are_parts(body):
        return [{"role": "assistant", "content": body}], {}
    if isinstance(body, list) and len(body) == 1 and is_message(dig(body[0], "message")):
        return [body[0]["message"]], body[0]
    if are_messages(listed := first(facts, "output", "messages")):
        return listed, facts
    if facts.get("object") == "response" or facts.get("choices") == []:
        return [], facts
    if is_message(facts.get("content")):  # Google's Agent Development Kit
        return [facts["content"]], facts
    for choice in _choices(facts, notes):
        message = first(choice, "message", "content")
        if isinstance(message, dict):
            return [message if is_message(message) else message | {"role": "assistant"}], choice
        if "finish_reason" in choice or "generation_info" in choice:
            return [{"role": "assistant", "content": choice.get("text")}], choice
    if "tool_calls" in facts or ("content" in facts and _about_a_call(facts)):
        return [body | {"role": "assistant"}], facts
    return None, {}


def _choices(facts: Json, notes: Notes) -> list[Json]:
    choices = first(facts, "choices", "candidates", "generations")
    if isinstance(choices, list) and isinstance(choices[0], list):
        choices = choices[0]
    if len(found := objects(choices)) > 1 and first(found[0], "message", "content"):
        notes.add("the reply has several choices, and only the first was kept")
    return [snake(choice) for choice in found[:1]]


def _about_a_call(facts: Json) -> bool:
    return len(facts) == 1 or not facts.keys().isdisjoint(("stop_reason", "finish_reason", "usage"))


def _merged(messages: list[Message]) -> list[Message]:
    merged = []
    for role, group in groupby(messages, lambda message: message.role):
        parts = list(group)
        merged += [joined(parts)] if role == "assistant" and len(parts) > 1 else parts
    return merged


def _call(facts: Json, ending: Json) -> Call:
    message = obj(dig(ending, "message", "kwargs")) or obj(ending.get("message"))
    about = obj(message.get("response_metadata")) | obj(ending.get("response_metadata"))
    known = about | obj(ending.get("generation_info")) | message | facts | ending
    counts = first(known, "usage", "usage_metadata", "token_usage")
    call = Call(
        text(first(facts, "id", "response_id")) if "lc" not in facts else "",
        text(first(known, "model", "model_version", "model_name")) or None,
        read_usage(counts or dig(facts, "llm_output", "token_usage")),
        number(obj(counts).get("cost")),
    )
    reason = first(known, "finish_reason", "stop_reason")
    cut = is_cut_off(reason or dig(facts, "incomplete_details", "reason"))
    return replace(call, stop="token_limit") if cut else call


def read_usage(raw: Any) -> Usage | None:
    counts = snake(obj(raw))
    prompt, completion = number(first(counts, *_PROMPT)), first(counts, *_COMPLETION)
    known = counts | snake(obj(first(counts, *_DETAILS, *_LANGCHAIN_DETAILS)))
    read, written = _count(counts, *_READ_APART), _count(counts, *_WRITTEN_APART)
    if prompt is not None and "prompt_tokens" not in counts and not _count(known, *_READ):
        prompt += read + written
    read = read or _count(known, *_READ, *_READ_OTHER)
    return usage(prompt, completion, read, written or _count(known, *_WRITTEN))


def usage(prompt: Any, completion: Any, read: Any = 0, written: Any = 0) -> Usage | None:
    """`read` and `written` are the prompt's cached tokens. Loggers write 0 for what they lack."""
    sent, got = number(prompt), number(completion)
    cached = [max(0, int(number(count) or 0)) for count in (read, written)]
    if sent is None or got is None or min(sent, got) < 0:
        return None
    if sent < sum(cached):  # so this logger counts them apart
        sent += sum(cached)
    return Usage(int(sent), int(got), *cached) if sent else None


def _count(counts: dict[str, Any], *keys: str) -> float:
    return max(0, next(filter(None, (number(counts.get(key)) for key in keys)), 0))


def _from_stream(value: Any) -> Any:
    """Join a stream's chunks into one response. Return anything else as it is."""
    if isinstance(value, str) and value.startswith(("data: {", "event: ")):
        lines = [line[5:] for line in value.split("\n") if line.startswith("data:")]
        return _from_chunks(objects(lines)) or value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return _from_chunks(objects(value)) or value
    return value


def _from_chunks(chunks: list[Json]) -> Json | None:
    if any("delta" in choice for chunk in chunks[:3] for choice in objects(chunk.get("choices"))):
        return _chat(chunks)
    if chunks and chunks[0].get("type") == "message_start":
        return _anthropic(chunks)
    if chunks and text(chunks[-1].get("type")).startswith("response."):
        return obj(chunks[-1].get("response")) or {"object": "response"}
    return None


def _chat(chunks: list[Json]) -> Json:
    choices = [c for chunk in chunks for c in objects(chunk.get("choices")) if not c.get("index")]
    deltas = [obj(choice.get("delta")) for choice in choices]
    parts: dict[Any, list[Json]] = {}
    for part in (part for delta in deltas for part in objects(delta.get("tool_calls"))):
        parts.setdefault(part.get("index"), []).append(obj(part.get("function")) | part)
    calls = [
        {"id": p[0].get("id"), "name": p[0].get("name"), "arguments": _joined(p, "arguments")}
        for p in parts.values()
    ]
    message = {key: _joined(deltas, key) for key in ("content", "reasoning_content")}
    choice = {"message": {"role": "assistant", "tool_calls": calls} | message}
    finish = next((c["finish_reason"] for c in choices if c.get("finish_reason")), None)
    return chunks[0] | chunks[-1] | {"choices": [choice | {"finish_reason": finish}]}


def _anthropic(events: list[Json]) -> Json:
    message: Json = obj(events[0].get("message")) | {"content": []}
    block: Json = {}
    deltas: list[Json] = []
    for event in events:
        if event.get("type") == "content_block_start":
            block, deltas = obj(event.get("content_block")), []
        elif event.get("type") == "content_block_delta":
            deltas.append(obj(event.get("delta")))
        elif event.get("type") == "content_block_stop":
            texts = {key: _joined(deltas, key) for key in ("text", "thinking")}
            message["content"].append(block | texts | {"input": _joined(deltas, "partial_json")})
        elif event.get("type") == "message_delta":
            message["stop_reason"] = dig(event, "delta", "stop_reason")
            message["usage"] = obj(message.get("usage")) | obj(event.get("usage"))
    return message


def _joined(parts: list[Json], key: str) -> str:
    return "".join(text(part.get(key)) for part in parts)
