"""Items of the Responses dialect, with the kinds that logs hold and a live request may not."""

from typing import Any

from pentagym.core import responses
from pentagym.core.messages import Message
from pentagym.traces.found import Json, Notes
from pentagym.traces.shapes.parts import left_out, plain
from pentagym.traces.values import first, text

_CALLS = {"function_call", "custom_tool_call", "tool_search_call", "local_shell_call"}
_CALLS |= {"shell_call", "apply_patch_call", "computer_call"}
_HOSTED = {"web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"}


def is_item(raw: Any) -> bool:
    """Whether it is one that only this dialect has."""
    if not isinstance(raw, dict) or not isinstance(kind := raw.get("type"), str):
        return False
    if kind == "reasoning":
        return "summary" in raw or "encrypted_content" in raw
    return kind in _CALLS or kind in _HOSTED or (kind.endswith("_output") and "call_id" in raw)


def read_items(items: list[Any], notes: Notes) -> list[Message]:
    return responses.read_items([item for raw in items if (item := _supported(raw, notes))])


def _supported(raw: Json, notes: Notes) -> Json | None:
    kind = text(raw.get("type") or "message")
    call = {"call_id": text(first(raw, "call_id", "id"))}
    if kind == "message":
        content = raw.get("content")
        whole = isinstance(content, list) and all("text" in part for part in content)
        said = content if whole and raw.get("role") == "assistant" else plain(content or "", notes)
        return {"role": raw.get("role"), "content": said}
    if kind == "reasoning":
        return raw
    if kind in _CALLS:
        name = raw.get("name") or kind.removesuffix("_call")
        arguments = first(raw, "arguments", "action", "operation")
        # A function takes an object, so a tool that takes free text gets one with one field.
        arguments = {"input": raw.get("input")} if kind == "custom_tool_call" else arguments
        return {"type": "function_call", "name": name, "arguments": arguments} | call
    if kind.endswith("_output"):
        output = plain(raw["output"] if "output" in raw else raw.get("tools"), notes)
        return {"type": "function_call_output", "output": output} | call
    notes.add(left_out(kind))
    return None
