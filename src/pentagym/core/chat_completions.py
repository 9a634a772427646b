"""The OpenAI Chat Completions dialect. Readers raise ValueError naming what is wrong."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pentagym.core import jsonio
from pentagym.core.messages import Message, ToolCall, ToolSpec

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}

# Finish reasons with which a server admits that it gave up part of the way through.
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")


class Response(NamedTuple):
    reply: Message
    finish_reason: str | None
    usage: tuple[int, int] | None
    """Prompt and completion tokens, if the server counted both."""


def read_message(raw: Message | Mapping[str, Any]) -> Message:
    if isinstance(raw, Message):
        return raw
    if not isinstance(raw, Mapping):
        raise ValueError(f"a message must have a role and content, not be {type(raw).__name__}")
    role = raw.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"a message's role is {role!r}; expected one of {', '.join(_ROLES)}")
    calls = raw.get("tool_calls") or ()
    if not isinstance(calls, list | tuple):
        raise ValueError("tool_calls must be a list")
    return Message(
        _ROLES[role],
        _read_text(raw.get("content") or raw.get("refusal") or raw.get("content")),
        tuple(_read_call(call, index) for index, call in enumerate(calls)),
        raw.get("tool_call_id"),
        _read_text(raw.get("reasoning_content") or raw.get("reasoning")),
    )


def write_message(message: Message) -> dict[str, Any]:
    raw: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        raw["content"] = message.content or None
        raw["tool_calls"] = [_write_call(call) for call in message.tool_calls]
    if message.tool_call_id is not None:
        raw["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        raw["reasoning_content"] = message.reasoning
    return raw


def read_tool(raw: ToolSpec | Mapping[str, Any]) -> ToolSpec:
    if isinstance(raw, ToolSpec):
        return raw
    function = raw.get("function", raw) if isinstance(raw, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a tool needs a name")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return ToolSpec(function["name"], function.get("description") or "", parameters)


def write_tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def write_request(
    model: str,
    messages: Sequence[Message],
    tools: Sequence[ToolSpec] = (),
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
) -> dict[str, Any]:
    """What is unset is left out, as servers refuse nulls and empty tool lists."""
    raw: dict[str, Any] = {"model": model, "messages": [write_message(m) for m in messages]}
    if tools:
        raw["tools"] = [write_tool(tool) for tool in tools]
    if max_tokens is not None:
        raw["max_tokens"] = max_tokens
    if temperature is not None:
        raw["temperature"] = temperature
    return raw


def read_response(raw: Any) -> Response:
    """The first choice of a response that is not streamed."""
    if not isinstance(raw, dict):
        raise ValueError("the response is not a JSON object")
    choices = raw.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else {}
    if not isinstance(choice, dict):
        raise ValueError("the response's choice is not an object")
    if raw.get("error") or choice.get("error"):
        raise ValueError("the response holds an error")
    if not choice:
        raise ValueError("the response has no choices")
    finish = choice.get("finish_reason")
    if finish in _BROKEN_OFF:
        raise ValueError(f"the response's finish_reason is {finish!r}")
    reply = _read_reply(choice.get("message"), finish)
    return Response(reply, finish if isinstance(finish, str) else None, _read_usage(raw))


def _read_reply(message: Any, finish: Any) -> Message:
    if not message and finish == "content_filter":
        return Message("assistant")
    if not message or not isinstance(message, dict):
        raise ValueError("the response's choice has no message")
    if message.get("role") != "assistant" or "tool_call_id" in message:
        message = message | {"role": "assistant", "tool_call_id": None}
    return read_message(message)


def _read_usage(raw: dict[str, Any]) -> tuple[int, int] | None:
    usage = raw.get("usage")
    if not isinstance(usage, dict):
        return None
    prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if type(prompt) is int and type(completion) is int and prompt >= 0 and completion >= 0:
        return prompt, completion
    return None


def _read_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list):
        raise ValueError(f"a message's content must be text, not {type(content).__name__}")
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise ValueError(f"content of type {kind!r} is not supported, only text")
    return "".join(part["text"] for part in content)


def _read_call(raw: Any, index: int) -> ToolCall:
    function = raw.get("function") if isinstance(raw, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError("a tool call must hold a function object")
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else jsonio.dumps(arguments).decode()
    return ToolCall(
        str(raw.get("id") or f"call_{index}"), str(function.get("name") or ""), arguments
    )


def _write_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
