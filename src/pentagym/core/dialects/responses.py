"""The OpenAI Responses dialect, without stored state. Readers raise ValueError on bad input."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from pentagym.core.dialects import base, chat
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
from pentagym.core.messages import Message, ToolCall, ToolSpec, joined

PATH = "/responses"
COUNT_PATH = "/responses/input_tokens"
KEEP_ALIVE = chat.KEEP_ALIVE

read_tool = chat.read_function_tool
write_error = chat.write_error
write_model = chat.write_model
write_models = chat.write_models

_HINTS = (
    *("reasoning", "user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_FIELDS = {
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text"),
    *("max_output_tokens", "temperature", "top_p", "stream", "stream_options", "include"),
    *("client_metadata", *_HINTS),
}
_ONLY: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
_Step = tuple[str, Json]
"""An event's name, without its prefix, and its data."""
_FINISH = {"max_output_tokens": "length", "content_filter": "content_filter"}


def write_tool(tool: ToolSpec, strict: bool = False) -> Json:
    """`strict` is always spelled out, as this API defaults it to true."""
    return {"type": "function", **chat.write_tool(tool)["function"], "strict": strict}


def write_request(
    model: str,
    messages: Sequence[Message],
    tools: Sequence[ToolSpec] = (),
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    controls: Controls = NO_CONTROLS,
) -> Json:
    """This API has no stop sequences, so the caller must apply those."""
    raw: Json = {"model": model, "input": _write_items(messages), "store": False}
    raw |= {"max_output_tokens": max_tokens, "temperature": temperature, "top_p": controls.top_p}
    raw |= controls.hints.get("responses", {})
    if (form := controls.json_format) is not None:
        form = {"type": "json_schema", "name": "response"} | form if form else form
        raw["text"] = raw.get("text", {}) | {"format": form or {"type": "json_object"}}
    if tools:
        raw |= _write_tool_fields(tools, controls)
    return base.present(raw)


def read_request(body: Any) -> ApiRequest:
    if isinstance(body, dict) and (name := _stored_state(body)):
        raise ValueError(f"{name} is not supported: send the whole conversation as input")
    raw = base.check_fields(body, _FIELDS, _ONLY)
    if "message.output_text.logprobs" in (base.optional(raw, "include", list) or ()):
        raise ValueError("logprobs are not supported")
    tools = base.objects(raw, "tools")
    specs = tuple(map(read_tool, tools))
    text = base.optional(raw, "text", dict) or {}
    style = base.present({"verbosity": text.get("verbosity")})
    controls = Controls(
        parallel_calls=base.optional(raw, "parallel_tool_calls", bool) is not False,
        strict_tools=base.strict_names(specs, tools),
        json_format=chat.read_format(base.optional(text, "format", dict)),
        top_p=base.number(raw, "top_p"),
        hints=base.hints("responses", raw | {"text": style or None}, (*_HINTS, "text")),
    )
    return ApiRequest(
        base.optional(raw, "model", str) or "",
        tuple(read_conversation(raw)),
        specs,
        base.optional(raw, "max_output_tokens", int),
        base.number(raw, "temperature"),
        chat.with_tool_choice(controls, raw.get("tool_choice")),
        bool(base.optional(raw, "stream", bool)),
    )


def read_conversation(request: Json) -> list[Message]:
    """A request's `instructions` and `input`, whatever else it holds."""
    instructions = base.optional(request, "instructions", str)
    system = [Message("system", instructions)] if instructions else []
    return system + read_items([] if request.get("input") is None else request["input"])


def write_response(request: ApiRequest, response: ApiResponse) -> Json:
    status = "completed" if response.stop == "end" else "incomplete"
    return {
        "id": base.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": None if response.stop == "end" else {"reason": "max_output_tokens"},
        "output": write_output(response.reply, status),
        "store": False,
        **_write_tool_fields(request.tools, request.controls),
        "usage": {
            "input_tokens": response.prompt_tokens,
            "input_tokens_details": base.cache_details(response),
            "output_tokens": response.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": response.prompt_tokens + response.completion_tokens,
        },
    }


def write_events(request: ApiRequest, response: ApiResponse) -> list[Event]:
    return _stream(write_response(request, response))


def write_error_event(problem: Problem) -> Event:
    """The flat fields are the documented ones. The official client raises only on `error`."""
    flat = {"code": problem.code, "message": problem.message, "param": None}
    return "error", {"type": "error", "sequence_number": 0} | flat | write_error(problem)


def read_response(raw: Any) -> Response:
    """A response that is not streamed, and whose output is one assistant turn."""
    base.check_response(raw)
    if (status := raw.get("status")) not in (None, "completed", "incomplete"):
        raise ValueError(f"the response's status is {status!r}")
    reply, *more = read_items(base.required(raw, "output", list)) or [Message("assistant")]
    if more or reply.role != "assistant":
        raise ValueError("the response's output holds more than the assistant's turn")
    finish = "tool_calls" if reply.tool_calls else "stop"
    if status == "incomplete":
        reason = (base.optional(raw, "incomplete_details", dict) or {}).get("reason")
        if str(reason or "max_output_tokens") not in _FINISH:
            raise ValueError(f"the response is incomplete, because of {reason!r}")
        finish = _FINISH[reason or "max_output_tokens"]
    return Response(reply, finish, read_usage(raw.get("usage")))


def read_usage(usage: Any) -> base.Counts | None:
    return base.token_counts(usage, "input_tokens", "output_tokens")


def read_items(items: Any) -> list[Message]:
    """`input` or `output`. Neighbouring reasoning, assistant text and calls make one message."""
    if isinstance(items, str):
        return [Message("user", items)]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("input and output must be text or a list of objects")
    messages: list[Message] = []
    for role, group in groupby(map(read_item, items), lambda message: message.role):
        parts = list(group)
        messages += [joined(parts)] if role == "assistant" else parts
    return messages


def read_item(item: Json) -> Message:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        if (role := item.get("role")) == "tool":
            raise ValueError("a tool's result must be a function_call_output item")
        return chat.read_message({"role": role, "content": _read_text(item.get("content"), role)})
    if kind == "function_call":
        return Message("assistant", tool_calls=(_read_call(item),))
    if kind == "function_call_output":
        call_id = base.required(item, "call_id", str)
        return Message("tool", _read_text(item.get("output"), "tool"), tool_call_id=call_id)
    if kind == "reasoning":
        # A summary is another model's account of the reasoning, so it must not pass for it.
        return Message("assistant", reasoning=_read_text(item.get("content"), "assistant"))
    raise ValueError(f"items of type {kind!r} are not supported")


def _write_items(messages: Sequence[Message]) -> list[Json]:
    """As `input`. Reasoning stays out: a provider takes back only items that it has stored."""
    items: list[Json] = []
    for message in messages:
        if message.role == "tool":
            call_id = base.short_id(message.tool_call_id or "")
            result = {"call_id": call_id, "output": message.content}
            items.append({"type": "function_call_output"} | result)
        elif message.content or not message.tool_calls:
            items.append({"type": "message", "role": message.role, "content": message.content})
        for call in message.tool_calls:
            items.append(_write_call(call) | {"call_id": base.short_id(call.id)})
    return items


def write_output(reply: Message, status: str = "completed") -> list[Json]:
    """As `output`. Even an empty reply has an item, so that an agent's history shows the turn."""
    items: list[Json] = []
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        items.append(_head("rs_") | {"type": "reasoning", "summary": [], "content": content})
    if reply.content or not reply.tool_calls:
        text = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
        items.append(_head("msg_") | {"type": "message", "role": "assistant", "content": [text]})
    items += [_head("fc_") | _write_call(call) for call in reply.tool_calls]
    items[-1]["status"] = status
    return items


def _stored_state(request: Json) -> str | None:
    return next((n for n in ("previous_response_id", "conversation") if request.get(n)), None)


def _write_tool_fields(tools: Sequence[ToolSpec], controls: Controls) -> Json:
    named = {"type": "function", "name": controls.tool_name}
    return {
        "tools": [write_tool(tool, tool.name in controls.strict_tools) for tool in tools],
        "tool_choice": controls.tool_choice if controls.tool_name is None else named,
        "parallel_tool_calls": controls.parallel_calls,
    }


def _head(prefix: str) -> Json:
    return {"id": base.new_id(prefix), "status": "completed"}


def _write_call(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }


def _read_call(item: Json) -> ToolCall:
    arguments = base.arguments_text(item.get("arguments"))
    name = base.required(item, "name", str)
    return ToolCall(base.required(item, "call_id", str), name, arguments)


def _read_text(content: Any, role: Any) -> str:
    if isinstance(content, list):
        content = [{"text": p.get("refusal")} if _is_refusal(p) else p for p in content]
    return chat.read_text(content, chat.between_parts(role))


def _is_refusal(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "refusal"


def _stream(response: Json) -> list[Event]:
    """The events that would have built a finished response."""
    empty: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps: list[_Step] = [
        (name, {"response": response | empty}) for name in ("created", "in_progress")
    ]
    for index, item in enumerate(response["output"]):
        steps += [(name, data | {"output_index": index}) for name, data in _item_steps(item)]
    steps.append((response["status"], {"response": response}))
    return [
        (f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data)
        for number, (name, data) in enumerate(steps)
    ]


def _item_steps(item: Json) -> Iterator[_Step]:
    is_call, where = item["type"] == "function_call", {"item_id": item["id"]}
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if is_call:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | whole
    else:
        yield from _part_steps(item["content"][0], where | {"content_index": 0})
    yield "output_item.done", {"item": item}


def _part_steps(part: Json, where: Json) -> Iterator[_Step]:
    kind = part["type"]
    logprobs: Json = {"logprobs": []} if kind == "output_text" else {}
    yield "content_part.added", where | {"part": part | {"text": ""}}
    yield f"{kind}.delta", where | logprobs | {"delta": part["text"]}
    yield f"{kind}.done", where | logprobs | {"text": part["text"]}
    yield "content_part.done", where | {"part": part}
