"""Lists of messages, in any dialect or framework's shape."""

import re
from typing import Any

from pentagym.core import anthropic_messages, chat_completions
from pentagym.core.messages import Message
from pentagym.traces.found import Json, Notes
from pentagym.traces.shapes import items
from pentagym.traces.shapes.parts import are_parts, chat_call, plain, read_parts
from pentagym.traces.values import decoded, first, obj, objects, text

_NAMES = {
    "system": ("developer",),
    "user": ("human", "customer"),
    "assistant": ("ai", "gpt", "model", "bot", "agent", "chatbot", "function_call", "tool-call"),
    "tool": ("function", "observation", "ipython", "function_response", "tool-response"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in (role, *names)}
_ROLES |= {"toolresult": "tool", "tool_result": "tool"}
_PLAIN = {role: {"role", "content", "name"} for role in _NAMES}
_PLAIN["assistant"] |= {"tool_calls", "refusal", "annotations"}
_PLAIN["tool"] |= {"tool_call_id"}
_CLASS = re.compile(r"^messagerole\.|message(chunk)?$")
_BODY = ("content", "parts", "value", "text", "contents", "blocks", "tool_calls", "function_call")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def is_message(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    raw = _unwrapped(raw)
    return (_role(raw) is not None and any(key in raw for key in _BODY)) or items.is_item(raw)


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:3]))


def read_messages(raw: list[Any], notes: Notes) -> list[Message]:
    if any(map(items.is_item, raw)):
        return items.read_items(raw, notes)
    messages: list[Message] = []
    for one in raw:
        messages += read_message(one, notes, messages)
    return messages


def read_message(raw: Any, notes: Notes, earlier: list[Message] | None = None) -> list[Message]:
    """Several, where one message holds several tools' results."""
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
    blocks, inner_calls = read_parts(parts, notes)
    results = [block for block in blocks if block["type"] == "tool_result"]
    if role == "assistant":
        reply = anthropic_messages.read_reply([b for b in blocks if b["type"] != "tool_result"])
        # Some log each call both as a part and in the list of calls.
        said = _message(raw, role, reply.content, calls or inner_calls, reply.reasoning)
        return [said, *(anthropic_messages.read_blocks("user", results) if results else ())]
    blocks = [block for block in blocks if block["type"] != "thinking"]
    if results:
        return anthropic_messages.read_blocks("user", blocks)
    return [_message(raw, role, anthropic_messages.read_text(blocks), [])]


def _message(raw: Json, role: str, said: str, calls: list[Json], thought: str = "") -> Message:
    chat: Json = {"role": role, "content": said}
    if role == "tool":
        chat["tool_call_id"] = text(first(raw, "tool_call_id", "toolCallId", "call_id"))
    elif role == "assistant":
        stated = first(raw, "reasoning_content", "reasoning")
        chat |= {"tool_calls": calls, "reasoning": stated if isinstance(stated, str) else thought}
    return chat_completions.read_message(chat)


def _unwrapped(raw: Json) -> Json:
    """LangChain's two ways of saving a message, and the fields that it keeps to one side."""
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
    asked = next((message for message in reversed(earlier) if message.role != "tool"), None)
    name = first(raw, "role", "from", "type")
    if raw.get("tool_call_id") or (asked and any(call.name == name for call in asked.tool_calls)):
        return "tool"
    if name is None and "parts" in raw:  # Gemini's default
        return "user"
    raise ValueError("a message has no role" if name is None else "a message has an unknown role")


def _calls(raw: Json) -> list[Json]:
    if not (listed := decoded(first(raw, "tool_calls", "toolCalls", "function_call"))):
        listed = []
    elif not isinstance(listed, list):
        listed = [listed]
    calls = [chat_call(call) for call in listed]
    known = {call["id"] for call in calls}
    broken = (call for call in objects(raw.get("invalid_tool_calls")) if call.get("name"))
    return calls + [chat_call(call) for call in broken if call.get("id") not in known]


def _calls_in_text(raw: Json, content: Any) -> list[Json]:
    """ShareGPT and Koog write calls as the JSON text of a message."""
    if raw.get("from") == "function_call":
        value = decoded(content)
        return list(map(chat_call, value if isinstance(value, list) else [value]))
    if raw.get("tool_call_id") or not isinstance(content, str) or content[:12] != '[{"function"':
        return []
    listed = objects(content)
    are_calls = all(call.get("id") and "arguments" in obj(call.get("function")) for call in listed)
    return list(map(chat_call, listed)) if are_calls else []


def _tagged_calls(said: str) -> tuple[str, list[Json]]:
    """Hermes data sets keep them between tags. If one is broken, all stay text."""
    found = [obj(body) for body in _TAGGED_CALL.findall(said)]
    if not found or not all(call.get("name") for call in found):
        return said, []
    return _TAGGED_CALL.sub("", said).strip(), list(map(chat_call, found))
