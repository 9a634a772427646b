"""The Anthropic Messages dialect. Readers raise ValueError naming what is wrong."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from pentagym.core import jsonio
from pentagym.core.dialects import base, chat, parts
from pentagym.core.dialects.base import (
    NO_CONTROLS,
    ApiRequest,
    ApiResponse,
    Controls,
    Event,
    Json,
    Problem,
    Response,
)
from pentagym.core.messages import Message, ToolCall, ToolSpec, provider_data, with_provider_data

NAME = "anthropic"
PATH = "/messages"
COUNT_PATH = "/messages/count_tokens"
KEEP_ALIVE = b'event: ping\ndata: {"type":"ping"}\n\n'
VERSION = "2023-06-01"
DEFAULT_MAX_TOKENS = 8192
"""This API demands a limit."""
SIGNATURE = "unsigned"
"""On the gateway's own thinking blocks. Clients drop one whose signature is empty."""

_HINTS = ("thinking", "top_k", "metadata", "service_tier", "inference_geo", "cache_control")
_FIELDS = {
    *("model", "messages", "system", "tools", "tool_choice", "output_config", "output_format"),
    *("max_tokens", "temperature", "top_p", "stop_sequences", "stream", "context_management"),
    *_HINTS,
}
_FINISH = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "refusal": "content_filter",
}
_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def read_tool(raw: Json) -> ToolSpec:
    if (kind := raw.get("type") or "custom") != "custom":
        raise ValueError(f"tools of type {kind!r} are not supported, only functions")
    function = {name: raw.get(name) for name in ("name", "description")}
    return chat.read_function_tool(function | {"parameters": raw.get("input_schema")})


def write_tool(tool: ToolSpec, strict: bool = False) -> Json:
    raw = {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
    return raw | {"strict": True} if strict else raw


def write_request(
    model: str,
    messages: Sequence[Message],
    tools: Sequence[ToolSpec] = (),
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    controls: Controls = NO_CONTROLS,
) -> Json:
    """Raises ValueError for what this API lacks, such as audio, or JSON mode with no schema."""
    system = [message.content for message in takewhile(lambda m: m.role == "system", messages)]
    for message in messages:
        if message.media and message.role in ("system", "assistant"):
            base.refuse_media(message, "Anthropic's API")
    raw: Json = {
        "model": model,
        "max_tokens": max_tokens or DEFAULT_MAX_TOKENS,
        "system": "\n\n".join(system) or None,
        "messages": _write_messages(messages[len(system) :]),
        "temperature": temperature,
        "top_p": controls.top_p,
        "stop_sequences": list(controls.stop) or None,
        **controls.hints.get(NAME, {}),
    }
    if controls.json_format == {}:
        raise ValueError("this model's API has no JSON mode: give the response format a schema")
    if controls.json_format:
        form = {"type": "json_schema", "schema": controls.json_format["schema"]}
        raw["output_config"] = raw.get("output_config", {}) | {"format": form}
    if tools:
        raw["tools"] = [write_tool(tool, tool.name in controls.strict_tools) for tool in tools]
        raw["tool_choice"] = _write_tool_choice(controls)
    return base.present(raw)


def read_request(body: Any) -> ApiRequest:
    raw = base.check_fields(body, _FIELDS, {"speed": ("standard",), "mcp_servers": ([],)})
    for edit in base.objects(base.optional(raw, "context_management", dict) or {}, "edits"):
        if not str(kind := edit.get("type")).startswith("clear_thinking"):
            raise ValueError(f"context_management of type {kind!r} is not supported")
    messages, tools = read_conversation(raw), base.objects(raw, "tools")
    specs = tuple(map(read_tool, tools))
    if any(tool.get("input_examples") for tool in tools):
        raise ValueError("a tool's input_examples are not supported: put them in its description")
    output = base.optional(raw, "output_config", dict) or {}
    form = base.optional(output, "format", dict) or base.optional(raw, "output_format", dict)
    controls = Controls(
        stop=base.stop_sequences(raw, "stop_sequences"),
        strict_tools=base.strict_names(specs, tools),
        json_format=chat.read_format(form),
        top_p=base.number(raw, "top_p"),
        hints=_read_hints(raw, output),
    )
    return ApiRequest(
        base.optional(raw, "model", str) or "",
        tuple(messages),
        specs,
        base.optional(raw, "max_tokens", int),
        base.number(raw, "temperature"),
        _with_tool_choice(controls, base.optional(raw, "tool_choice", dict) or {}),
        bool(base.optional(raw, "stream", bool)),
    )


def read_conversation(request: Json) -> list[Message]:
    """A request's `system` and `messages`, whatever else it holds."""
    system = read_text(request.get("system"))
    messages = _read_messages(base.required(request, "messages", list))
    return [Message("system", system), *messages] if system else messages


def write_response(request: ApiRequest, response: ApiResponse) -> Json:
    return {
        "id": base.new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": _write_reply(response.reply),
        "stop_reason": _stop_reason(response),
        "stop_sequence": response.stop_sequence,
        "usage": {
            "input_tokens": response.prompt_tokens
            - response.cached_tokens
            - response.cache_write_tokens,
            "cache_read_input_tokens": response.cached_tokens,
            "cache_creation_input_tokens": response.cache_write_tokens,
            "output_tokens": response.completion_tokens,
        },
    }


def write_error(problem: Problem) -> Json:
    other = "api_error" if problem.status >= 500 else "invalid_request_error"
    error = {"type": _ERRORS.get(problem.status, other), "message": problem.message}
    return {"type": "error", "error": error}


def write_error_event(problem: Problem) -> Event:
    return "error", write_error(problem)


def write_model(name: str) -> Json:
    facts = {"created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"type": "model", "id": name, "display_name": name} | facts


def write_models(name: str) -> Json:
    return {"data": [write_model(name)], "has_more": False, "first_id": name, "last_id": name}


def read_response(raw: Any) -> Response:
    """A response that is not streamed."""
    base.check_response(raw)
    if raw.get("content") is None:
        raise ValueError("the response has no content")
    reason = base.optional(raw, "stop_reason", str)
    finish = _FINISH.get(reason or "", reason)
    reply, blocks = read_reply(raw["content"]), _blocks(raw["content"])
    if any(map(_is_signed, blocks)):
        reply = with_provider_data(reply, NAME, blocks)
    return Response(reply, finish, read_usage(raw.get("usage")))


def without_own_state(request: Json) -> Json:
    """Drop the thinking blocks that the gateway wrote, as their signatures are not real."""

    def cleaned(message: Any) -> Any:
        blocks = message.get("content") if isinstance(message, dict) else None
        if not isinstance(blocks, list):
            return message
        kept = [b for b in blocks if not isinstance(b, dict) or b.get("signature") != SIGNATURE]
        return message | {"content": kept}

    messages = request.get("messages")
    return (
        request | {"messages": [*map(cleaned, messages)]} if isinstance(messages, list) else request
    )


def read_usage(usage: Any) -> base.Counts | None:
    """The prompt's count includes cached tokens, which `input_tokens` leaves out."""
    if (counts := base.token_counts(usage, "input_tokens", "output_tokens")) is None:
        return None
    cached = base.first_count(usage, "cache_read_input_tokens")
    written = base.first_count(usage, "cache_creation_input_tokens")
    return counts[0] + cached + written, counts[1], cached, written


def _read_messages(raw: Any) -> list[Message]:
    """A request's `messages`."""
    if not isinstance(raw, list) or not all(isinstance(message, dict) for message in raw):
        raise ValueError("messages must be a list of objects")
    return [message for one in raw for message in read_blocks(one.get("role"), one.get("content"))]


def read_blocks(role: Any, content: Any) -> list[Message]:
    """One message's content. Each tool result in a user's message becomes a message of its own."""
    if role == "assistant":
        return [read_reply(content)]
    if role == "system":
        return [Message("system", read_text(content))]
    if role != "user":
        raise ValueError(f"a message's role is {role!r}; expected user, assistant or system")
    messages: list[Message] = []
    for results, blocks in groupby(_blocks(content), lambda b: b.get("type") == "tool_result"):
        if results:
            messages += map(_read_result, blocks)
        else:
            messages.append(_with_blocks(Message("user"), list(blocks)))
    return messages or [Message("user")]


def read_reply(content: Any) -> Message:
    texts, thoughts, calls = [], [], []
    for block in _blocks(content):
        kind = block.get("type")
        if kind == "tool_use":
            calls.append(_read_call(block))
        elif kind == "thinking":
            thoughts.append(base.optional(block, "thinking", str))
        elif kind != "redacted_thinking":  # which holds nothing that can be read
            texts.append(_text(block))
    # Citations cut a reply into blocks in the middle of its sentences.
    reasoning = "\n\n".join(filter(None, thoughts))
    return Message("assistant", "".join(texts), tuple(calls), reasoning=reasoning)


def read_text(content: Any) -> str:
    """Content that may hold only text, such as `system`."""
    return "\n\n".join(map(_text, _blocks(content)))


def _write_messages(messages: Sequence[Message]) -> list[Json]:
    """For a request. The provider takes back only the reasoning that it has signed."""
    written: list[Json] = []
    for message in messages:
        role = "user" if message.role == "tool" else message.role
        blocks = _write_blocks(message)
        if written and written[-1]["role"] == role:
            written[-1]["content"] += blocks
        elif blocks:
            written.append({"role": role, "content": blocks})
    return written


def _write_reply(reply: Message) -> list[Json]:
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE})
    if reply.content or not reply.tool_calls:
        blocks.append({"type": "text", "text": reply.content})
    return blocks + [_write_call(call, call.id) for call in reply.tool_calls]


def _write_blocks(message: Message) -> list[Json]:
    if message.role == "tool":
        call_id = base.short_id(message.tool_call_id or "")
        content = _write_parts(message) if message.media else message.content
        return [{"type": "tool_result", "tool_use_id": call_id, "content": content}]
    if message.media:
        return _write_parts(message)
    calls = [_write_call(call, base.short_id(call.id)) for call in message.tool_calls]
    if signed := provider_data(message, NAME):  # in their order, which the provider checks
        blocks = [calls.pop(0) if block["type"] == "tool_use" else block for block in signed]
    else:
        blocks = [{"type": "text", "text": base.text_with_name(message)}, *calls]
    # The API refuses a text block that is blank.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _write_parts(message: Message) -> list[Json]:
    kept = (p for p in base.parts_with_name(message) if not isinstance(p, str) or p.strip())
    return list(map(parts.write_anthropic, kept))


def _is_signed(block: Json) -> bool:
    return block["type"] == "redacted_thinking" or block.get("signature") not in (
        None,
        "",
        SIGNATURE,
    )


def _write_call(call: ToolCall, id_: str) -> Json:
    return {"type": "tool_use", "id": id_, "name": call.name, "input": as_object(call.arguments)}


def as_object(arguments: str) -> Json:
    """This dialect has no way to hold broken arguments, so they are wrapped."""
    with suppress(ValueError):
        if isinstance(value := jsonio.loads(arguments.strip() or "{}"), dict):
            return value
    return {"INVALID_JSON": arguments}


def _read_call(block: Json) -> ToolCall:
    arguments = jsonio.dumps(base.optional(block, "input", dict) or {}).decode()
    name = base.required(block, "name", str)
    return ToolCall(base.required(block, "id", str), name, arguments)


def _read_result(block: Json) -> Message:
    empty = Message("tool", tool_call_id=base.required(block, "tool_use_id", str))
    result = _with_blocks(empty, _blocks(block.get("content")))
    if block.get("is_error") and not result.content:
        return result.with_parts(["Error", *result.parts])
    return result


def _with_blocks(message: Message, blocks: list[Json]) -> Message:
    read = [parts.read_media(block) or _text(block) for block in blocks]
    if len(texts := [part for part in read if isinstance(part, str)]) == len(read):
        return Message(message.role, "\n\n".join(texts), tool_call_id=message.tool_call_id)
    return message.with_parts(read)


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return base.objects({"content": content}, "content")


def _text(block: Json) -> str:
    if (kind := block.get("type")) != "text":
        raise ValueError(f"content of type {kind!r} is not supported here")
    return base.required(block, "text", str)


def _read_hints(raw: Json, output: Json) -> dict[str, Json]:
    effort = base.present({"effort": output.get("effort")})
    # Messages keep no cache marks. Without one for the whole prompt, the bill would multiply.
    contents = [raw.get("system"), raw.get("tools"), *(m.get("content") for m in raw["messages"])]
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    mark = next(filter(None, (part.get("cache_control") for part in (raw, *blocks))), None)
    found = raw | {"output_config": effort or None, "cache_control": mark}
    return base.hints(NAME, found, (*_HINTS, "output_config"))


def _with_tool_choice(controls: Controls, raw: Json) -> Controls:
    if base.optional(raw, "disable_parallel_tool_use", bool):
        controls = replace(controls, parallel_calls=False)
    kind = raw.get("type", "auto")
    if kind == "tool":
        name = base.required(raw, "name", str)
        return replace(controls, tool_choice="required", tool_name=name)
    if kind not in ("auto", "any", "none"):
        raise ValueError(f"a tool_choice of {kind!r} is not supported")
    return chat.with_tool_choice(controls, "required" if kind == "any" else kind)


def _write_tool_choice(controls: Controls) -> Json:
    choice: Json = {"type": "any" if controls.tool_choice == "required" else controls.tool_choice}
    if controls.tool_name is not None:
        choice = {"type": "tool", "name": controls.tool_name}
    if not controls.parallel_calls and controls.tool_choice != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _stop_reason(response: ApiResponse) -> str:
    if response.stop != "end":
        return "max_tokens" if response.stop == "token_limit" else "model_context_window_exceeded"
    if response.stop_sequence is not None:
        return "stop_sequence"
    return "tool_use" if response.reply.tool_calls else "end_turn"
