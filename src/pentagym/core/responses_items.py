"""Messages as the items of OpenAI's Responses dialect, and back."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pentagym.core import chat_completions, dialect
from pentagym.core.dialect import Json
from pentagym.core.messages import Message, ToolCall, joined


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
        return chat_completions.read_message(
            {"role": role, "content": _read_text(item.get("content"), role)}
        )
    if kind == "function_call":
        return Message("assistant", tool_calls=(_read_call(item),))
    if kind == "function_call_output":
        call_id = dialect.required(item, "call_id", str)
        return Message("tool", _read_text(item.get("output"), "tool"), tool_call_id=call_id)
    if kind == "reasoning":
        # A summary is another model's account of the reasoning, so it must not pass for it.
        return Message("assistant", reasoning=_read_text(item.get("content"), "assistant"))
    raise ValueError(f"items of type {kind!r} are not supported")


def write_items(messages: Sequence[Message]) -> list[Json]:
    """As `input`. Reasoning stays out: a provider takes back only items that it has stored."""
    items: list[Json] = []
    for message in messages:
        if message.role == "tool":
            call_id = dialect.short_id(message.tool_call_id or "")
            result = {"call_id": call_id, "output": message.content}
            items.append({"type": "function_call_output"} | result)
        elif message.content or not message.tool_calls:
            items.append({"type": "message", "role": message.role, "content": message.content})
        for call in message.tool_calls:
            items.append(_write_call(call) | {"call_id": dialect.short_id(call.id)})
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


def _head(prefix: str) -> Json:
    return {"id": dialect.new_id(prefix), "status": "completed"}


def _write_call(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }


def _read_call(item: Json) -> ToolCall:
    arguments = dialect.arguments_text(item.get("arguments"))
    name = dialect.required(item, "name", str)
    return ToolCall(dialect.required(item, "call_id", str), name, arguments)


def _read_text(content: Any, role: Any) -> str:
    if isinstance(content, list):
        content = [{"text": p.get("refusal")} if _is_refusal(p) else p for p in content]
    return chat_completions.read_text(content, chat_completions.between_parts(role))


def _is_refusal(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "refusal"
