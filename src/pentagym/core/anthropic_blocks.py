"""Messages as the content blocks of Anthropic's Messages dialect, and back."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from pentagym.core import dialect, jsonio
from pentagym.core.dialect import Json
from pentagym.core.messages import Message, ToolCall

_SIGNATURE = "unsigned"  # Clients drop a thinking block whose signature is empty.


def read_messages(raw: Any) -> list[Message]:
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
            messages.append(Message("user", read_text(list(blocks))))
    return messages or [Message("user")]


def read_reply(content: Any) -> Message:
    texts, thoughts, calls = [], [], []
    for block in _blocks(content):
        kind = block.get("type")
        if kind == "tool_use":
            calls.append(_read_call(block))
        elif kind == "thinking":
            thoughts.append(dialect.optional(block, "thinking", str))
        elif kind != "redacted_thinking":  # which holds nothing that can be read
            texts.append(_text(block))
    # Citations cut a reply into blocks in the middle of its sentences.
    reasoning = "\n\n".join(filter(None, thoughts))
    return Message("assistant", "".join(texts), tuple(calls), reasoning=reasoning)


def read_text(content: Any) -> str:
    """Content that may hold only text, such as `system`."""
    return "\n\n".join(map(_text, _blocks(content)))


def write_messages(messages: Sequence[Message]) -> list[Json]:
    """For a request. Reasoning stays out: the provider takes back only what it has signed."""
    written: list[Json] = []
    for message in messages:
        role = "user" if message.role == "tool" else message.role
        blocks = _write_blocks(message)
        if written and written[-1]["role"] == role:
            written[-1]["content"] += blocks
        elif blocks:
            written.append({"role": role, "content": blocks})
    return written


def write_reply(reply: Message) -> list[Json]:
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
    if reply.content or not reply.tool_calls:
        blocks.append({"type": "text", "text": reply.content})
    return blocks + [_write_call(call, call.id) for call in reply.tool_calls]


def _write_blocks(message: Message) -> list[Json]:
    if message.role == "tool":
        call_id = dialect.short_id(message.tool_call_id or "")
        return [{"type": "tool_result", "tool_use_id": call_id, "content": message.content}]
    # The API refuses a text block that is blank.
    text = [{"type": "text", "text": message.content}] if message.content.strip() else []
    return text + [_write_call(call, dialect.short_id(call.id)) for call in message.tool_calls]


def _write_call(call: ToolCall, id_: str) -> Json:
    return {"type": "tool_use", "id": id_, "name": call.name, "input": _as_object(call.arguments)}


def _as_object(arguments: str) -> Json:
    """This dialect has no way to carry broken arguments, so they are wrapped."""
    with suppress(ValueError):
        if isinstance(value := jsonio.loads(arguments.strip() or "{}"), dict):
            return value
    return {"INVALID_JSON": arguments}


def _read_call(block: Json) -> ToolCall:
    arguments = jsonio.dumps(dialect.optional(block, "input", dict) or {}).decode()
    name = dialect.required(block, "name", str)
    return ToolCall(dialect.required(block, "id", str), name, arguments)


def _read_result(block: Json) -> Message:
    text = read_text(block.get("content")) or ("Error" if block.get("is_error") else "")
    return Message("tool", text, tool_call_id=dialect.required(block, "tool_use_id", str))


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return dialect.objects({"content": content}, "content")


def _text(block: Json) -> str:
    if (kind := block.get("type")) != "text":
        raise ValueError(f"content of type {kind!r} is not supported, only text")
    return dialect.required(block, "text", str)
