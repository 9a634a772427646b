"""The OpenAI Responses dialect, without stored state. Readers raise ValueError naming the fault."""

import time
from collections.abc import Sequence
from typing import Any

from pentagym.core import chat_completions, dialect, responses_events
from pentagym.core.dialect import NO_CONTROLS, Answer, Ask, Controls, Event, Json, Problem, Response
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.responses_items import read_item as read_item
from pentagym.core.responses_items import read_items as read_items
from pentagym.core.responses_items import write_items
from pentagym.core.responses_items import write_output as write_output

PATH = "/responses"
COUNT_PATH = "/responses/input_tokens"
KEEP_ALIVE = chat_completions.KEEP_ALIVE

read_tool = chat_completions.read_function_tool
write_error = chat_completions.write_error
write_model = chat_completions.write_model
write_models = chat_completions.write_models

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
_FINISH = {"max_output_tokens": "length", "content_filter": "content_filter"}


def write_tool(tool: ToolSpec, strict: bool = False) -> Json:
    """`strict` is always spelled out, as this API takes silence for a yes."""
    return {"type": "function", **chat_completions.write_tool(tool)["function"], "strict": strict}


def write_request(
    model: str,
    messages: Sequence[Message],
    tools: Sequence[ToolSpec] = (),
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    controls: Controls = NO_CONTROLS,
) -> Json:
    """This API has no stop sequences, so the caller must see to those."""
    raw: Json = {"model": model, "input": write_items(messages), "store": False}
    raw |= {"max_output_tokens": max_tokens, "temperature": temperature, "top_p": controls.top_p}
    raw |= controls.hints.get("responses", {})
    if (form := controls.json_format) is not None:
        form = {"type": "json_schema", "name": "response"} | form if form else form
        raw["text"] = raw.get("text", {}) | {"format": form or {"type": "json_object"}}
    if tools:
        raw |= _write_tool_fields(tools, controls)
    return dialect.present(raw)


def read_request(body: Any) -> Ask:
    if isinstance(body, dict) and (name := _stored_state(body)):
        raise ValueError(f"{name} is not supported: send the whole conversation as input")
    raw = dialect.check_fields(body, _FIELDS, _ONLY)
    if "message.output_text.logprobs" in (dialect.optional(raw, "include", list) or ()):
        raise ValueError("logprobs are not supported")
    tools = dialect.objects(raw, "tools")
    specs = tuple(map(read_tool, tools))
    text = dialect.optional(raw, "text", dict) or {}
    style = dialect.present({"verbosity": text.get("verbosity")})
    controls = Controls(
        parallel_calls=dialect.optional(raw, "parallel_tool_calls", bool) is not False,
        strict_tools=dialect.strict_names(specs, tools),
        json_format=chat_completions.read_format(dialect.optional(text, "format", dict)),
        top_p=dialect.number(raw, "top_p"),
        hints=dialect.hints("responses", raw | {"text": style or None}, (*_HINTS, "text")),
    )
    return Ask(
        dialect.optional(raw, "model", str) or "",
        tuple(read_conversation(raw)),
        specs,
        dialect.optional(raw, "max_output_tokens", int),
        dialect.number(raw, "temperature"),
        chat_completions.with_tool_choice(controls, raw.get("tool_choice")),
        bool(dialect.optional(raw, "stream", bool)),
    )


def read_conversation(request: Json) -> list[Message]:
    """A request's `instructions` and `input`, whatever else it holds."""
    instructions = dialect.optional(request, "instructions", str)
    system = [Message("system", instructions)] if instructions else []
    return system + read_items([] if request.get("input") is None else request["input"])


def write_response(ask: Ask, answer: Answer) -> Json:
    status = "completed" if answer.stop == "end" else "incomplete"
    return {
        "id": dialect.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": ask.model,
        "status": status,
        "error": None,
        "incomplete_details": None if answer.stop == "end" else {"reason": "max_output_tokens"},
        "output": write_output(answer.reply, status),
        "store": False,
        **_write_tool_fields(ask.tools, ask.controls),
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": dialect.cache_details(answer),
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        },
    }


def write_events(ask: Ask, answer: Answer) -> list[Event]:
    return responses_events.stream(write_response(ask, answer))


def write_error_event(problem: Problem) -> Event:
    """The flat fields are the documented ones. The official client raises only on `error`."""
    flat = {"code": problem.code, "message": problem.message, "param": None}
    return "error", {"type": "error", "sequence_number": 0} | flat | write_error(problem)


def read_response(raw: Any) -> Response:
    """A response that is not streamed, and whose output is one assistant turn."""
    dialect.check_response(raw)
    if (status := raw.get("status")) not in (None, "completed", "incomplete"):
        raise ValueError(f"the response's status is {status!r}")
    reply, *more = read_items(dialect.required(raw, "output", list)) or [Message("assistant")]
    if more or reply.role != "assistant":
        raise ValueError("the response's output holds more than the assistant's turn")
    finish = "tool_calls" if reply.tool_calls else "stop"
    if status == "incomplete":
        reason = (dialect.optional(raw, "incomplete_details", dict) or {}).get("reason")
        if str(reason or "max_output_tokens") not in _FINISH:
            raise ValueError(f"the response is incomplete, because of {reason!r}")
        finish = _FINISH[reason or "max_output_tokens"]
    return Response(reply, finish, read_usage(raw.get("usage")))


def read_usage(usage: Any) -> dialect.Counts | None:
    return dialect.token_counts(usage, "input_tokens", "output_tokens")


def _stored_state(request: Json) -> str | None:
    return next((n for n in ("previous_response_id", "conversation") if request.get(n)), None)


def _write_tool_fields(tools: Sequence[ToolSpec], controls: Controls) -> Json:
    named = {"type": "function", "name": controls.tool_name}
    return {
        "tools": [write_tool(tool, tool.name in controls.strict_tools) for tool in tools],
        "tool_choice": controls.tool_choice if controls.tool_name is None else named,
        "parallel_tool_calls": controls.parallel_calls,
    }
