"""The parts of a message, from OpenTelemetry, Gemini, Bedrock, LangChain and the AI SDK."""

from typing import Any

from pentagym.rollout.targets import MEDIA
from pentagym.traces.found import Json, Notes
from pentagym.traces.values import decoded, first, obj, snake, text

_TEXT = {"text", "input_text", "output_text", "refusal"}
_THOUGHT = {"thinking", "reasoning", "reasoning_content"}
_CALL = {"tool_use", "tool_call", "tool-call", "toolCall", "function_call", "function"}
_RESULT = {"tool_result", "tool-result", "tool_call_response", "function_response"}
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "blob", "uri", "data", "binary")
_UNTYPED = ("function_call", "function_response", "tool_use", "tool_result")
_ID = ("tool_use_id", "tool_call_id", "call_id", "id")


def read_parts(parts: list[Any], notes: Notes) -> tuple[list[Json], list[Json]]:
    """Anthropic's blocks, and apart from them calls in the chat form, which keeps their text."""
    blocks, calls = [], []
    for raw in parts:
        kind, part = _typed(raw)
        if kind in _CALL:
            calls.append(chat_call(part))
        elif kind in _RESULT:
            blocks.append(_result(part, notes))
        elif kind in _THOUGHT:
            thought = first(part, "thinking", "text", "content", "reasoning")
            blocks.append({"type": "thinking", "thinking": text(thought)})
        elif kind in _TEXT:
            blocks.append(_text_block(text(first(part, "text", "content", "refusal"))))
        elif any(word in kind for word in _MEDIA_WORDS):
            blocks.append(_text_block(MEDIA))
        elif kind and kind != "redacted_thinking":
            notes.add(left_out(kind))
    return blocks, calls


def are_parts(value: Any) -> bool:
    """Whether a list is a message's parts, and not data that a tool or a model gave."""
    return isinstance(value, list) and any(map(_is_part, value))


def chat_call(raw: Any) -> Json:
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
    """Content that can be only text, such as a tool's result."""
    if not are_parts(content):
        return text(content)
    blocks, _ = read_parts(content, notes)
    return "\n\n".join(block["text"] for block in blocks if block["type"] == "text")


def left_out(kind: str) -> str:
    return f"content of type {kind[:40]!r} was left out"


def _is_part(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    kind, part = _typed(raw)
    if kind in _TEXT:
        said = first(part, "text", "content", "refusal")
        return isinstance(said or "", str) and ("type" in raw or len(raw) == 1)
    if kind in _CALL:
        return bool(first(part, "name", "tool_name", "function"))
    media = kind in ("image", "image_url", "input_image", "input_audio", "input_file", "document")
    return kind in _RESULT or kind in _THOUGHT or (media and _holds_media(part))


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


def _text_block(said: str) -> Json:
    return {"type": "text", "text": said}
