"""Read messages, in any API dialect or framework's shape.

That includes the message parts of OpenTelemetry, Gemini, Bedrock, LangChain and the AI SDK, and the
kinds of Responses item that logs hold but a live request may not.
"""

import re
from typing import Any

from pentagym.core.dialects import anthropic, responses
from pentagym.core.dialects import chat as chat_completions
from pentagym.core.messages import Message
from pentagym.runs.logs.targets import MEDIA
from pentagym.traces.records import Json, Notes
from pentagym.traces.shapes.values import decoded, first, obj, objects, snake, text

_TEXT_PARTS = {"text", "input_text", "output_text", "refusal"}
_REASONING_PARTS = {"thinking", "reasoning", "reasoning_content"}
_CALL_PARTS = {"tool_use", "tool_call", "tool-call", "toolCall", "function_call", "function"}
_RESULT_PARTS = {"tool_result", "tool-result", "tool_call_response", "function_response"}
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "blob", "uri", "data", "binary")
_UNTYPED = ("function_call", "function_response", "tool_use", "tool_result")
_ID = ("tool_use_id", "tool_call_id", "call_id", "id")

_CALL_ITEMS = {"function_call", "custom_tool_call", "tool_search_call", "local_shell_call"}
_CALL_ITEMS |= {"shell_call", "apply_patch_call", "computer_call"}
_HOSTED_ITEMS = {"web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"}

_ROLE_NAMES = {
    "system": ("developer",),
    "user": ("human", "customer"),
    "assistant": ("ai", "gpt", "model", "bot", "agent", "chatbot", "function_call", "tool-call"),
    "tool": ("function", "observation", "ipython", "function_response", "tool-response"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in (role, *names)}
_ROLES |= {"toolresult": "tool", "tool_result": "tool"}
_PLAIN = {role: {"role", "content", "name"} for role in _ROLE_NAMES}
_PLAIN["assistant"] |= {"tool_calls", "refusal", "annotations"}
_PLAIN["tool"] |= {"tool_call_id"}
_CLASS = re.compile(r"^messagerole\.|message(chunk)?$")
_BODY = ("content", "parts", "value", "text", "contents", "blocks", "tool_calls", "function_call")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def is_message(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    raw = _unwrapped(raw)
    return (_role(raw) is not None and any(key in raw for key in _BODY)) or is_item(raw)


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:3]))


def read_messages(raw: list[Any], notes: Notes) -> list[Message]:
    if any(map(is_item, raw)):
        return read_items(raw, notes)
    messages: list[Message] = []
    for one in raw:
        messages += read_message(one, notes, messages)
    return messages


def read_message(raw: Any, notes: Notes, earlier: list[Message] | None = None) -> list[Message]:
    """Read one logged message, which becomes several if it holds several tool results."""
    if _is_plain(raw):
        return [chat_completions.read_message(raw)]
    if isinstance(raw := decoded(raw), list) and len(raw) == 2:  # LangChain's ("human", text)
        raw = {"role": raw[0], "content": raw[1]}
    if not isinstance(raw, dict):
        raise ValueError("a message is not an object")
    raw = _unwrapped(raw)
    role = _role(raw) or _named_after_tool(raw, earlier or [])
    content = first(raw, "content", "parts", "value", "text", "contents", "blocks", "refusal")
    calls = _calls(raw)
    if role != "user" and not calls and (calls := _calls_in_text(raw, content)):
        role, content = "assistant", None
    elif "from" in raw and role == "assistant" and not calls and isinstance(content, str):
        content, calls = _tagged_calls(content)
    if isinstance(content, dict) and are_parts([content]):
        content = [content]
    if isinstance(content, list) and (role != "tool" or are_parts(content)):
        return _from_parts(raw, role, content, calls, notes)
    return [_message(raw, role, plain(content, notes), calls)]


def _is_plain(raw: Any) -> bool:
    """Most messages are in the chat dialect already, and this saves most of their time."""
    if type(raw) is not dict or type(role := raw.get("role")) is not str or role not in _PLAIN:
        return False
    content = "" if raw.get("content") is None else raw["content"]
    if not raw.keys() <= _PLAIN[role] or type(content) is not str or raw.get("refusal"):
        return False
    if role == "tool":
        return type(raw.get("tool_call_id")) is str
    calls = raw.get("tool_calls") or []
    named = (
        type(c) is dict and type(f := c.get("function")) is dict and f.get("name") for c in calls
    )
    return type(calls) is list and all(named) and content[:3] != '[{"'


def _from_parts(
    raw: Json, role: str, parts: list[Any], calls: list[Json], notes: Notes
) -> list[Message]:
    blocks, inner_calls = _read_parts(parts, notes)
    results = [block for block in blocks if block["type"] == "tool_result"]
    if role == "assistant":
        reply = anthropic.read_reply([b for b in blocks if b["type"] != "tool_result"])
        # Some log each call both as a part and in the list of calls.
        message = _message(raw, role, reply.content, calls or inner_calls, reply.reasoning)
        return [message, *(anthropic.read_blocks("user", results) if results else ())]
    blocks = [block for block in blocks if block["type"] != "thinking"]
    if results:
        return anthropic.read_blocks("user", blocks)
    return [_message(raw, role, anthropic.read_text(blocks), [])]


def _message(raw: Json, role: str, body: str, calls: list[Json], reasoning: str = "") -> Message:
    chat: Json = {"role": role, "content": body}
    if role == "tool":
        chat["tool_call_id"] = text(first(raw, "tool_call_id", "toolCallId", "call_id"))
    elif role == "assistant":
        stated = first(raw, "reasoning_content", "reasoning")
        chat |= {"tool_calls": calls, "reasoning": stated if isinstance(stated, str) else reasoning}
    return chat_completions.read_message(chat)


def _unwrapped(raw: Json) -> Json:
    """Unwrap LangChain's two ways of saving a message, and its `additional_kwargs`."""
    if "lc" in raw and isinstance(raw.get("id"), list) and raw["id"]:
        raw = obj(raw.get("kwargs")) | {"type": raw["id"][-1]}
    elif "type" in raw and isinstance(raw.get("data"), dict):
        raw = raw["data"] | {"type": raw["type"]}
    if extra := raw.get("additional_kwargs"):
        raw = raw | {key: value for key, value in obj(extra).items() if not raw.get(key)}
    return raw


def _role(raw: Json) -> str | None:
    name = raw.get("role") or raw.get("from") or raw.get("speaker") or raw.get("type")
    if not isinstance(name, str):
        return None
    return _ROLES.get(name) or _ROLES.get(_CLASS.sub("", name.lower()))


def _named_after_tool(raw: Json, earlier: list[Message]) -> str:
    """Langfuse's handler for LangChain.js gives a result its tool's name for a role."""
    reply = next((message for message in reversed(earlier) if message.role != "tool"), None)
    name = first(raw, "role", "from", "type")
    if raw.get("tool_call_id") or (reply and any(call.name == name for call in reply.tool_calls)):
        return "tool"
    if name is None and "parts" in raw:  # Gemini's default
        return "user"
    raise ValueError("a message has no role" if name is None else "a message has an unknown role")


def _calls(raw: Json) -> list[Json]:
    if not (listed := decoded(first(raw, "tool_calls", "toolCalls", "function_call"))):
        listed = []
    elif not isinstance(listed, list):
        listed = [listed]
    calls = [_chat_call(call) for call in listed]
    known = {call["id"] for call in calls}
    broken = (call for call in objects(raw.get("invalid_tool_calls")) if call.get("name"))
    return calls + [_chat_call(call) for call in broken if call.get("id") not in known]


def _calls_in_text(raw: Json, content: Any) -> list[Json]:
    """ShareGPT and Koog write calls as the JSON text of a message."""
    if raw.get("from") == "function_call":
        value = decoded(content)
        return list(map(_chat_call, value if isinstance(value, list) else [value]))
    if raw.get("tool_call_id") or not isinstance(content, str) or content[:12] != '[{"function"':
        return []
    listed = objects(content)
    are_calls = all(call.get("id") and "arguments" in obj(call.get("function")) for call in listed)
    return list(map(_chat_call, listed)) if are_calls else []


def _tagged_calls(body: str) -> tuple[str, list[Json]]:
    """Hermes data sets keep tool calls between tags. If one is broken, all stay text."""
    found = [obj(body) for body in _TAGGED_CALL.findall(body)]
    if not found or not all(call.get("name") for call in found):
        return body, []
    return _TAGGED_CALL.sub("", body).strip(), list(map(_chat_call, found))


def _read_parts(parts: list[Any], notes: Notes) -> tuple[list[Json], list[Json]]:
    """Return Anthropic blocks, and tool calls in the chat form, which keeps their exact text."""
    blocks, calls = [], []
    for raw in parts:
        kind, part = _typed(raw)
        if kind in _CALL_PARTS:
            calls.append(_chat_call(part))
        elif kind in _RESULT_PARTS:
            blocks.append(_result(part, notes))
        elif kind in _REASONING_PARTS:
            reasoning = first(part, "thinking", "text", "content", "reasoning")
            blocks.append({"type": "thinking", "thinking": text(reasoning)})
        elif kind in _TEXT_PARTS:
            blocks.append(_text_block(text(first(part, "text", "content", "refusal"))))
        elif any(word in kind for word in _MEDIA_WORDS):
            blocks.append(_text_block(MEDIA))
        elif kind and kind != "redacted_thinking":
            notes.add(_left_out(kind))
    return blocks, calls


def are_parts(value: Any) -> bool:
    """Whether a list is a message's parts, and not data that a tool or a model gave."""
    return isinstance(value, list) and any(map(_is_part, value))


def _chat_call(raw: Any) -> Json:
    call = snake(obj(raw))
    function = obj(first(call, "function", "custom")) or call
    if not (name := first(function, "name", "tool_name", "function_name")):
        raise ValueError("a tool call has no name")
    given = (function.get(key) for key in ("arguments", "args", "input", "parameters"))
    arguments: Any = next((value for value in given if value is not None), {})
    if "custom" in call:
        arguments = {"input": arguments}
    return {"id": text(first(call, *_ID)), "function": {"name": name, "arguments": arguments}}


def plain(content: Any, notes: Notes) -> str:
    """Read content that can be only text, such as a tool's result."""
    if not are_parts(content):
        return text(content)
    blocks, _ = _read_parts(content, notes)
    return "\n\n".join(block["text"] for block in blocks if block["type"] == "text")


def _left_out(kind: str) -> str:
    return f"content of type {kind[:40]!r} was left out"


def _is_part(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    kind, part = _typed(raw)
    if kind in _TEXT_PARTS:
        body = first(part, "text", "content", "refusal")
        return isinstance(body or "", str) and ("type" in raw or len(raw) == 1)
    if kind in _CALL_PARTS:
        return bool(first(part, "name", "tool_name", "function"))
    media = kind in ("image", "image_url", "input_image", "input_audio", "input_file", "document")
    return kind in _RESULT_PARTS or kind in _REASONING_PARTS or (media and _holds_media(part))


def _holds_media(part: Json) -> bool:
    return bool(first(part, "source", "image_url", "image", "data", "input_audio", "file_data"))


def _typed(raw: Any) -> tuple[str, Json]:
    if not isinstance(raw, dict):
        return "text", {"text": raw}
    part = snake(raw)
    if kind := part.get("type"):
        return text(kind), part
    for key in _UNTYPED:
        if isinstance(part.get(key), dict):
            return key, snake(part[key])
    if part.get("text") is not None:
        return "thinking" if part.get("thought") else "text", part
    if "tool_name" in part:
        return "tool-call", part
    return next((k for k, v in part.items() if v and k != "thought_signature"), ""), part


def _result(part: Json, notes: Notes) -> Json:
    keys = ("content", "response", "result", "output")
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    inner = decoded(value) if "response" in part else value
    # The AI SDK and Microsoft's Agent Framework log a wrapper round what the model saw.
    if isinstance(inner, dict) and inner.keys() == {"type", "value"}:
        value = inner["value"]
    elif isinstance(inner, dict) and inner.get("type") == "function_result":
        value = inner.get("result")
    block = {"tool_use_id": text(first(part, *_ID)), "content": plain(value, notes)}
    return {"type": "tool_result", "is_error": part.get("is_error")} | block


def _text_block(body: str) -> Json:
    return {"type": "text", "text": body}


def is_item(raw: Any) -> bool:
    """Whether it is an item that only the Responses dialect has."""
    if not isinstance(raw, dict) or not isinstance(kind := raw.get("type"), str):
        return False
    if kind == "reasoning":
        return "summary" in raw or "encrypted_content" in raw
    return (
        kind in _CALL_ITEMS
        or kind in _HOSTED_ITEMS
        or (kind.endswith("_output") and "call_id" in raw)
    )


def read_items(items: list[Any], notes: Notes) -> list[Message]:
    return responses.read_items([item for raw in items if (item := _supported(raw, notes))])


def _supported(raw: Json, notes: Notes) -> Json | None:
    kind = text(raw.get("type") or "message")
    call = {"call_id": text(first(raw, "call_id", "id"))}
    if kind == "message":
        content = raw.get("content")
        all_text = isinstance(content, list) and all("text" in part for part in content)
        body = (
            content if all_text and raw.get("role") == "assistant" else plain(content or "", notes)
        )
        return {"role": raw.get("role"), "content": body}
    if kind == "reasoning":
        return raw
    if kind in _CALL_ITEMS:
        name = raw.get("name") or kind.removesuffix("_call")
        arguments = first(raw, "arguments", "action", "operation")
        # A function takes an object, so a tool that takes free text gets one with one field.
        arguments = {"input": raw.get("input")} if kind == "custom_tool_call" else arguments
        return {"type": "function_call", "name": name, "arguments": arguments} | call
    if kind.endswith("_output"):
        output = plain(raw["output"] if "output" in raw else raw.get("tools"), notes)
        return {"type": "function_call_output", "output": output} | call
    notes.add(_left_out(kind))
    return None
