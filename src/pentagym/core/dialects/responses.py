"""The OpenAI Responses dialect, without stored state. Readers raise ValueError on bad input."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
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
from pentagym.core.messages import (
    Message,
    ToolCall,
    ToolSpec,
    joined,
    provider_data,
    with_provider_data,
)

NAME = "responses"
PATH = "/responses"
COUNT_PATH = "/responses/input_tokens"
KEEP_ALIVE = chat.KEEP_ALIVE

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
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CALLS = ("function_call", "custom_tool_call")
_FINISH = {"max_output_tokens": "length", "content_filter": "content_filter"}


def read_tool(raw: Json) -> ToolSpec:
    """A custom tool, which takes free text, becomes a function with one argument."""
    if raw.get("type") != "custom":
        return chat.read_function_tool(raw)
    texts = [base.optional(raw, "description", str)]
    form = base.optional(raw, "format", dict) or {}
    if grammar := base.optional(form, "definition", str):
        texts.append(f"The input must match this {form.get('syntax')} grammar:\n{grammar}")
    return ToolSpec(base.required(raw, "name", str), "\n\n".join(filter(None, texts)), _FREE_TEXT)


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
    raw |= controls.hints.get(NAME, {})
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
    tools = list(_flatten(base.objects(raw, "tools")))
    specs = tuple(map(read_tool, tools))
    named = {spec.name: tool for spec, tool in zip(specs, tools, strict=True)}
    namespaces = {name: tool["namespace"] for name, tool in named.items() if "namespace" in tool}
    if len(named) < len(specs) and any("namespace" in tool for tool in tools):
        raise ValueError("tools of one name in several namespaces are not supported")
    text = base.optional(raw, "text", dict) or {}
    style = base.present({"verbosity": text.get("verbosity")})
    controls = Controls(
        parallel_calls=base.optional(raw, "parallel_tool_calls", bool) is not False,
        strict_tools=base.strict_names(specs, tools),
        json_format=chat.read_format(base.optional(text, "format", dict)),
        top_p=base.number(raw, "top_p"),
        hints=base.hints(NAME, raw | {"text": style or None}, (*_HINTS, "text")),
    )
    return ApiRequest(
        base.optional(raw, "model", str) or "",
        tuple(read_conversation(raw)),
        specs,
        base.optional(raw, "max_output_tokens", int),
        base.number(raw, "temperature"),
        chat.with_tool_choice(controls, raw.get("tool_choice")),
        bool(base.optional(raw, "stream", bool)),
        custom_tools=frozenset(name for name in named if named[name].get("type") == "custom"),
        namespaces=namespaces,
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
        "output": [_as_declared(item, request) for item in write_output(response.reply, status)],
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


def write_error_event(problem: Problem) -> Event:
    """The flat fields are the documented ones. The official client raises only on `error`."""
    flat = {"code": problem.code, "message": problem.message, "param": None}
    return "error", {"type": "error", "sequence_number": 0} | flat | write_error(problem)


def read_response(raw: Any) -> Response:
    """A response that is not streamed, and whose output is one assistant turn."""
    base.check_response(raw)
    if (status := raw.get("status")) not in (None, "completed", "incomplete"):
        raise ValueError(f"the response's status is {status!r}")
    output = base.required(raw, "output", list)
    reply, *more = read_items(output) or [Message("assistant")]
    base.check_reply(reply)
    if more or reply.role != "assistant":
        raise ValueError("the response's output holds more than the assistant's turn")
    if any(item.get("encrypted_content") or item.get("phase") for item in output):
        reply = with_provider_data(reply, NAME, output)
    finish = "tool_calls" if reply.tool_calls else "stop"
    if finish == "stop" and any(map(chat.holds_refusal, output)):
        finish = base.REFUSAL
    if status == "incomplete":
        reason = (base.optional(raw, "incomplete_details", dict) or {}).get("reason")
        if str(reason or "max_output_tokens") not in _FINISH:
            raise ValueError(f"the response is incomplete, because of {reason!r}")
        finish = _FINISH[reason or "max_output_tokens"]
    return Response(reply, finish, read_usage(raw.get("usage")))


def without_own_state(request: Json) -> Json:
    """Drop the reasoning and ids that the gateway wrote for another model.

    A provider looks them up, and refuses those that it does not know.
    """
    if not isinstance(items := request.get("input"), list):
        return request
    kept = (item for item in items if not _is_own(item) or item.get("type") != "reasoning")
    return request | {"input": [_without_id(item) if _is_own(item) else item for item in kept]}


def read_usage(usage: Any) -> base.Counts | None:
    return base.token_counts(usage, "input_tokens", "output_tokens")


def read_items(items: Any) -> list[Message]:
    """`input` or `output`. Neighbouring reasoning, assistant text and calls make one message."""
    if isinstance(items, str):
        return [Message("user", items)]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("input and output must be text or a list of objects")
    messages: list[Message] = []
    read = ((read_item(item), item.get("phase")) for item in items)
    for role, group in groupby(read, lambda pair: pair[0].role):
        run = list(group)
        messages += [_join_reply(run)] if role == "assistant" else [part for part, _ in run]
    return messages


def read_item(item: Json) -> Message:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        if (role := item.get("role")) == "tool":
            raise ValueError("a tool's result must be a function_call_output item")
        return _with_content(chat.read_message({"role": role}), item.get("content"))
    if kind in _CALLS:
        return Message("assistant", tool_calls=(_read_call(item),))
    if kind in ("function_call_output", "custom_tool_call_output"):
        call_id = base.required(item, "call_id", str)
        return _with_content(Message("tool", tool_call_id=call_id), item.get("output"))
    if kind == "reasoning":
        # A summary is another model's account of the reasoning, so it must not pass for it.
        return Message("assistant", reasoning=chat.read_text(item.get("content")))
    raise ValueError(f"items of type {kind!r} are not supported")


def _write_items(messages: Sequence[Message]) -> list[Json]:
    """As `input`. A provider takes back only the reasoning that it has encrypted."""
    items: list[Json] = []
    for message in messages:
        if output := provider_data(message, NAME):
            items += _sent_back(output, message.tool_calls)
            continue
        if message.role == "tool":
            call_id = base.short_id(message.tool_call_id or "")
            result = {"call_id": call_id, "output": _write_content(message)}
            items.append({"type": "function_call_output"} | result)
        elif message.content or message.media or not message.tool_calls:
            content = _write_content(message)
            items.append({"type": "message", "role": message.role, "content": content})
        for call in message.tool_calls:
            items.append(_write_call(call) | {"call_id": base.short_id(call.id)})
    return items


def _write_content(message: Message) -> str | list[Json]:
    if not message.media:
        return base.text_with_name(message)
    if message.role == "assistant":
        base.refuse_media(message, "the Responses API")
    return list(map(parts.write_responses, base.parts_with_name(message)))


def _sent_back(output: list[Json], calls: Sequence[ToolCall]) -> list[Json]:
    """Nothing is stored, so unencrypted reasoning is left out, with the ids tied to it."""
    ids = (base.short_id(call.id) for call in calls)
    items = [i | {"call_id": next(ids)} if i.get("type") in _CALLS else i for i in output]
    kept = [i for i in items if i.get("type") != "reasoning" or i.get("encrypted_content")]
    if len(kept) == len(items):
        return kept
    return [item if item.get("type") == "reasoning" else _without_id(item) for item in kept]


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


def _as_declared(item: Json, request: ApiRequest) -> Json:
    """A call in the form of the agent's tool: with its namespace, or with free text."""
    if item["type"] != "function_call":
        return item
    item = item | base.present({"namespace": request.namespaces.get(item["name"])})
    if item["name"] not in request.custom_tools:
        return item
    text = item.pop("arguments")
    with suppress(ValueError):
        if isinstance(arguments := jsonio.loads(text), dict):
            text = base.required(arguments, "input", str)
    return item | _head("ctc_") | {"type": "custom_tool_call", "input": text}


def _flatten(tools: list[Json]) -> Iterator[Json]:
    for tool in tools:
        if tool.get("type") == "namespace":
            where = {"namespace": base.required(tool, "name", str)}
            yield from (inner | where for inner in base.objects(tool, "tools"))
        else:
            yield tool


def _join_reply(parts: list[tuple[Message, Any]]) -> Message:
    """Each part has its phase. Commentary on the way to a final answer is no part of the answer."""
    if all(phase != "final_answer" for _, phase in parts):
        return joined([part for part, _ in parts])
    return joined(
        [
            replace(part, content="", reasoning=part.content) if phase == "commentary" else part
            for part, phase in parts
        ]
    )


def _is_own(item: Any) -> bool:
    return isinstance(item, dict) and str(item.get("id")).partition("_")[2].startswith(base.OWN_ID)


def _without_id(item: Json) -> Json:
    return {name: value for name, value in item.items() if name != "id"}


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
    free_text = item["type"] == "custom_tool_call"
    given = {"input": base.required(item, "input", str)} if free_text else item.get("arguments")
    arguments = base.arguments_text(given)
    name = base.required(item, "name", str)
    return ToolCall(base.required(item, "call_id", str), name, arguments)


def _with_content(message: Message, content: Any) -> Message:
    if isinstance(content, list):
        content = [{"text": p.get("refusal")} if chat.is_refusal(p) else p for p in content]
    return chat.with_content(message, content, chat.between_parts(message.role))
