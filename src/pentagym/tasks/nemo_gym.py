"""The prompt of a NeMo Gym row, which holds a request in the OpenAI Responses dialect."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pentagym.core.chat_completions import read_message
from pentagym.core.messages import Message


def read_prompt(request: Any) -> str | list[Message]:
    items = request.get("input") if isinstance(request, Mapping) else None
    if not isinstance(items, str | list):
        raise ValueError("responses_create_params needs an 'input': text or a list of messages")
    instructions = request.get("instructions")
    if not items or (isinstance(items, str) and not instructions):
        return items
    messages = [read_message({"role": "system", "content": instructions})] if instructions else []
    for item in [Message("user", items)] if isinstance(items, str) else items:
        message = _read_item(item)
        if message.tool_calls and messages and messages[-1].role == "assistant":
            # One assistant turn is listed as its text and then each of its calls.
            calls = messages[-1].tool_calls + message.tool_calls
            messages[-1] = replace(messages[-1], tool_calls=calls)
        else:
            messages.append(message)
    return messages


def _read_item(item: Any) -> Message:
    kind = item.get("type") if isinstance(item, Mapping) else None
    if kind == "function_call":
        call = {"id": item.get("call_id"), "function": item}
        item = {"role": "assistant", "tool_calls": [call]}
    elif kind == "function_call_output":
        item = {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    elif kind not in (None, "message"):
        raise ValueError(f"input items of type {kind!r} are not supported")
    return read_message(item)
