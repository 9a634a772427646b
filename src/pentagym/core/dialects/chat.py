"""The OpenAI Chat Completions dialect. Readers raise ValueError naming what is wrong."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from pentagym.core.dialects import base, parts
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
    Part,
    ToolCall,
    ToolSpec,
    media_after_results,
    provider_data,
    with_provider_data,
)

NAME = "chat"
PATH = "/chat/completions"
KEEP_ALIVE = b": keep-alive\n\n"

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}

# Finish reasons with which a server admits that it gave up part of the way through.
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
# Servers also pass on the names that Bedrock, Gemini and Z.ai give their content filters.
_FILTERED = (
    *("content_filter", "content-filter", "guardrail_intervened", "sensitive"),
    *("safety", "recitation", "prohibited_content", "blocklist", "spii", "model_armor"),
)

_HINTS = (
    *("seed", "frequency_penalty", "presence_penalty", "reasoning_effort", "verbosity"),
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("top_k", "min_p", "repetition_penalty", "reasoning", "thinking", "chat_template_kwargs"),
)
# Reasoning state, on a message or a call: OpenRouter's, Gemini's, and two of LiteLLM's.
_STATE = ("reasoning_details", "extra_content", "thinking_blocks", "provider_specific_fields")
_FIELDS = {
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "stop"),
    *("stream", "stream_options", *_HINTS),
}
_ONLY: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
}

_OBJECT = (dict, Mapping)  # dict first, as the test for a Mapping is ten times slower


def read_message(raw: Message | Mapping[str, Any], between: str = "") -> Message:
    """`between` joins neighbouring text parts. It never opens a path or a URL."""
    if isinstance(raw, Message):
        return raw
    if not isinstance(raw, _OBJECT):
        raise ValueError(f"a message must have a role and content, not be {type(raw).__name__}")
    role = raw.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"a message's role is {role!r}; expected one of {', '.join(_ROLES)}")
    calls = raw.get("tool_calls") or ()
    if not isinstance(calls, (list, tuple)):
        raise ValueError("tool_calls must be a list")
    content = raw.get("content") or raw.get("refusal") or raw.get("content")
    if isinstance(content, list):
        return with_content(read_message({**raw, "content": "", "refusal": None}), content, between)
    reasoning = raw.get("reasoning_content") or raw.get("reasoning")
    return Message(
        _ROLES[role],
        content if type(content) is str else read_text(content),
        tuple(map(_read_call, calls, count())) if calls else (),
        raw.get("tool_call_id"),
        "" if reasoning is None else read_text(reasoning),
        name if role != "tool" and isinstance(name := raw.get("name"), str) and name else None,
    )


def with_content(message: Message, content: Any, between: str = "") -> Message:
    """`content` is text, or a list of parts in any dialect."""
    if not isinstance(content, list):
        return replace(message, content=read_text(content))
    read = parts.read_parts(content)
    if len(texts := [part for part in read if isinstance(part, str)]) == len(read):
        return replace(message, content=between.join(texts))
    return message.with_parts(read, between)


def read_text(content: Any, between: str = "") -> str:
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
    return between.join(part["text"] for part in content)


def with_thinking_apart(raw: Json) -> Json:
    """A reply or a stream's delta, with Mistral's thinking parts moved out of its content."""
    if not isinstance(content := raw.get("content"), list):
        return raw
    thoughts = [p for p in content if isinstance(p, dict) and p.get("type") == "thinking"]
    if not thoughts:
        return raw
    reasoning = "".join(read_text(part.get("thinking")) for part in thoughts)
    return raw | {
        "content": [p for p in content if p not in thoughts],
        "reasoning_content": reasoning,
    }


def between_parts(role: Any) -> str:
    """A reply may be split anywhere. Other parts are separate texts, and must not run together."""
    return "" if role == "assistant" else "\n\n"


def write_message(message: Message, write_part: Callable[[Part], Json] = parts.write_chat) -> Json:
    """With media, its content is a list of parts."""
    raw: Json = {"role": message.role, "content": message.content}
    if message.tool_calls:
        raw["content"] = message.content or None
        raw["tool_calls"] = [*map(_write_call, message.tool_calls)]
    if message.media:
        raw["content"] = [write_part(part) for part in message.parts]
    if message.tool_call_id is not None:
        raw["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        raw["reasoning_content"] = message.reasoning
    if message.name:
        raw["name"] = message.name
    return raw


def read_tool(raw: ToolSpec | Mapping[str, Any]) -> ToolSpec:
    if isinstance(raw, ToolSpec):
        return raw
    function = raw.get("function", raw) if isinstance(raw, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a tool needs a name")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return ToolSpec(function["name"], function.get("description") or "", parameters)


def write_tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def write_request(
    model: str,
    messages: Sequence[Message],
    tools: Sequence[ToolSpec] = (),
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    controls: Controls = NO_CONTROLS,
) -> Json:
    """What is unset is left out, as servers refuse nulls and empty tool lists."""
    raw: Json = {"model": model, "messages": _write_sent_messages(messages)}
    if tools:
        raw["tools"] = [write_tool(tool) for tool in tools]
    if max_tokens is not None:
        raw["max_tokens"] = max_tokens
    if temperature is not None:
        raw["temperature"] = temperature
    if controls is not NO_CONTROLS:
        _write_controls(raw, controls)
    return raw


def read_request(body: Any) -> ApiRequest:
    raw = base.check_fields(body, _FIELDS, _ONLY)
    tools = base.objects(raw, "tools")
    specs = tuple(map(read_function_tool, tools))
    controls = Controls(
        stop=base.stop_sequences(raw, "stop"),
        parallel_calls=base.optional(raw, "parallel_tool_calls", bool) is not False,
        strict_tools=base.strict_names(specs, [tool.get("function", tool) for tool in tools]),
        json_format=read_format(base.optional(raw, "response_format", dict)),
        top_p=base.number(raw, "top_p"),
        hints=base.hints(NAME, raw, _HINTS),
    )
    limit = "max_tokens" if raw.get("max_completion_tokens") is None else "max_completion_tokens"
    return ApiRequest(
        base.optional(raw, "model", str) or "",
        tuple(map(_read_sent_message, base.objects(raw, "messages"))),
        specs,
        base.optional(raw, limit, int),
        base.number(raw, "temperature"),
        with_tool_choice(controls, raw.get("tool_choice")),
        bool(base.optional(raw, "stream", bool)),
        bool((base.optional(raw, "stream_options", dict) or {}).get("include_usage")),
    )


def without_own_state(request: Json) -> Json:
    return request


def read_function_tool(raw: Json) -> ToolSpec:
    """A tool in an agent's request, in either of OpenAI's dialects."""
    if (kind := raw.get("type", "function")) != "function":
        raise ValueError(f"tools of type {kind!r} are not supported, only functions")
    tool = read_tool(raw)
    if not isinstance(tool.description, str) or not isinstance(tool.parameters, dict):
        raise ValueError(f"the tool {tool.name!r} needs a text description and a JSON schema")
    return tool


def with_tool_choice(controls: Controls, raw: Any) -> Controls:
    """`raw` is in either of OpenAI's dialects."""
    if raw is None or raw == "auto":
        return controls
    if raw in ("none", "required"):
        return replace(controls, tool_choice=raw)
    kind = raw.get("type") if isinstance(raw, dict) else raw
    if not isinstance(raw, dict) or kind != "function":
        raise ValueError(f"a tool_choice of {kind!r} is not supported")
    name = base.required(base.optional(raw, "function", dict) or raw, "name", str)
    return replace(controls, tool_choice="required", tool_name=name)


def read_format(raw: Json | None) -> Json | None:
    """A response format in either of OpenAI's dialects."""
    if not raw or (kind := raw.get("type")) == "text":
        return None
    if kind == "json_object":
        return {}
    if kind != "json_schema":
        raise ValueError(f"a response format of type {kind!r} is not supported")
    spec = base.optional(raw, "json_schema", dict) or raw
    labels = base.present({name: spec.get(name) for name in ("name", "description", "strict")})
    return labels | {"schema": base.required(spec, "schema", dict)}


def write_response(request: ApiRequest, response: ApiResponse) -> Json:
    message = write_message(response.reply) | {"refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish(response)}
    return {
        "id": base.new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [choice],
        "usage": _write_usage(response),
    }


def write_error(problem: Problem) -> Json:
    kind = "server_error" if problem.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": problem.message, "type": kind, "param": None, "code": problem.code}
    }


def write_error_event(problem: Problem) -> Event:
    return None, write_error(problem)


def write_model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "pentagym"}


def write_models(name: str) -> Json:
    return {"object": "list", "data": [write_model(name)]}


def read_response(raw: Any) -> Response:
    """The first choice of a response that is not streamed."""
    base.check_response(raw)
    choices = raw.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else {}
    if not isinstance(choice, dict):
        raise ValueError("the response's choice is not an object")
    if choice.get("error"):
        raise ValueError("the response holds an error")
    if not choice:
        raise ValueError("the response has no choices")
    finish = choice.get("finish_reason")
    if finish in _BROKEN_OFF:
        raise ValueError(f"the response's finish_reason is {finish!r}")
    if isinstance(finish, str) and finish.casefold().startswith(_FILTERED):
        finish = "content_filter"
    reply = _read_reply(message := choice.get("message"), finish)
    if finish in ("stop", None) and holds_refusal(message):
        finish = base.REFUSAL
    usage = base.token_counts(raw.get("usage"), "prompt_tokens", "completion_tokens")
    return Response(reply, finish if isinstance(finish, str) else None, usage)


def holds_refusal(message: Any) -> bool:
    """Whether a message that has been read has a refusal, as a field or as a part."""
    content = message.get("content")
    return bool(message.get("refusal")) or (
        isinstance(content, list) and any(map(is_refusal, content))
    )


def is_refusal(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "refusal"


def _write_controls(raw: Json, controls: Controls) -> None:
    raw |= controls.hints.get(NAME, {})
    raw |= base.present({"stop": list(controls.stop) or None, "top_p": controls.top_p})
    if (form := controls.json_format) is not None:
        schema = {"type": "json_schema", "json_schema": {"name": "response"} | form}
        raw["response_format"] = schema if form else {"type": "json_object"}
    if "tools" not in raw:
        return
    for tool in raw["tools"]:
        if tool["function"]["name"] in controls.strict_tools:
            tool["function"]["strict"] = True
    if controls.tool_name is not None:
        raw["tool_choice"] = {"type": "function", "function": {"name": controls.tool_name}}
    elif controls.tool_choice != "auto":
        raw["tool_choice"] = controls.tool_choice
    if not controls.parallel_calls:
        raw["parallel_tool_calls"] = False


def _write_sent_messages(messages: Sequence[Message]) -> list[Json]:
    written = []
    for message in messages:
        if message.media and message.role == "tool":
            return _write_sent_messages(media_after_results(messages))
        raw = write_message(message, parts.write_chat_sent)
        written.append(raw if message.provider_data is None else _with_state(raw, message))
    return written


def _with_state(raw: Json, message: Message) -> Json:
    if not (state := provider_data(message, NAME)):
        return raw
    own: Json = state[0]
    for call, fields in zip(raw.get("tool_calls", ()), state[1], strict=True):
        call |= fields
    if "content" in own:  # which holds the reasoning
        raw.pop("reasoning_content", None)
    return raw | own


def _read_sent_message(raw: Json) -> Message:
    raw = with_thinking_apart(raw)
    for name in ("audio", "images", "function_call"):
        if raw.get(name):
            raise ValueError(f"a message's {name} is not supported")
    for call in base.objects(raw, "tool_calls"):
        if (kind := call.get("type") or "function") != "function":
            raise ValueError(f"tool calls of type {kind!r} are not supported, only functions")
    message = read_message(raw, between_parts(raw.get("role")))
    if message.tool_calls and message.role != "assistant":
        raise ValueError("only an assistant's message may hold tool_calls")
    if message.role == "tool":
        base.required(raw, "tool_call_id", str)
    elif message.tool_call_id is not None:
        raise ValueError("only a tool's message may hold a tool_call_id")
    return message


def _finish(response: ApiResponse) -> str:
    if response.stop != "end":
        return "length"
    return "tool_calls" if response.reply.tool_calls else "stop"


def _write_usage(response: ApiResponse) -> Json:
    return {
        "prompt_tokens": response.prompt_tokens,
        "prompt_tokens_details": base.cache_details(response),
        "completion_tokens": response.completion_tokens,
        "total_tokens": response.prompt_tokens + response.completion_tokens,
    }


def _read_reply(message: Any, finish: Any) -> Message:
    if not message and finish == "content_filter":
        return Message("assistant")
    if not message or not isinstance(message, dict):
        raise ValueError("the response's choice has no message")
    if message.get("role") != "assistant" or "tool_call_id" in message:
        message = message | {"role": "assistant", "tool_call_id": None}
    if message.get("images") or message.get("audio"):
        raise ValueError("the reply holds images or audio, which is not supported")
    apart = with_thinking_apart(message)
    reply = base.check_reply(read_message(apart))
    own = _state(message) | ({} if apart is message else {"content": message["content"]})
    of_calls = [_state(call) for call in message.get("tool_calls") or ()]
    return with_provider_data(reply, NAME, (own, of_calls)) if own or any(of_calls) else reply


def _state(raw: Json) -> Json:
    if raw.keys().isdisjoint(_STATE):
        return {}
    return {name: raw[name] for name in _STATE if raw.get(name)}


def _read_call(raw: Any, index: int) -> ToolCall:
    function = raw.get("function") if isinstance(raw, _OBJECT) else None
    if not isinstance(function, _OBJECT):
        raise ValueError("a tool call must hold a function object")
    return ToolCall(
        str(raw.get("id") or f"call_{index}"),
        str(function.get("name") or ""),
        base.arguments_text(function.get("arguments")),
    )


def _write_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
