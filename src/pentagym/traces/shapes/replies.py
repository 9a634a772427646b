"""What a model answered."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from pentagym.core.messages import Message, ToolSpec, joined
from pentagym.traces.found import Call, Json, Notes
from pentagym.traces.shapes import streams
from pentagym.traces.shapes.messages import are_messages, is_message, read_messages
from pentagym.traces.shapes.parts import are_parts, plain
from pentagym.traces.shapes.requests import read_response_format
from pentagym.traces.shapes.tools import read_tools
from pentagym.traces.shapes.usage import read_usage
from pentagym.traces.values import (
    check_not_torn,
    decoded,
    dig,
    first,
    number,
    obj,
    objects,
    snake,
    text,
)

FAILED = "the model call failed"

_CUT_OFF = {"length", "max_tokens", "max_output_tokens"}
_WRAPPERS = ("output", "response", "result", "body", "message", "completion")


@dataclass(slots=True)
class Reply:
    messages: list[Message]
    """Several where the provider, or the logger, ran tools in between."""
    call: Call = field(default_factory=Call)
    system: str = ""
    """The Responses API repeats this and the tools, which may be the only record of them."""
    tools: tuple[ToolSpec, ...] | None = None
    continues: str = ""
    guessed: bool = False
    """It is in no known shape, so it was taken as the reply's text."""
    unknown: bool = False
    """And it is JSON, which may be a structured reply or some framework's wrapper."""


def read_reply(value: Any, notes: Notes) -> Reply | None:
    """None where nothing was logged."""
    body = streams.whole(decoded(value))
    if body in (None, "", "null", [], {}):
        return None
    while isinstance(body, dict) and (inner := _wrapped(body)):
        body = inner
    facts = snake(body) if isinstance(body, dict) else {}
    if _is_error(facts):
        raise ValueError(FAILED)
    raw, ending = _find(body, facts, notes)
    if raw is None:
        check_not_torn(body)
        said = [Message("assistant", text(value))]
        return Reply(said, guessed=True, unknown=not isinstance(body, str))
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
        said = first(choice, "message", "content")
        if isinstance(said, dict):
            return [said if is_message(said) else said | {"role": "assistant"}], choice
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
    said = obj(dig(ending, "message", "kwargs")) or obj(ending.get("message"))
    about = obj(said.get("response_metadata")) | obj(ending.get("response_metadata"))
    known = about | obj(ending.get("generation_info")) | said | facts | ending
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
