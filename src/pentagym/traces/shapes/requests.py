"""Read what a model was sent: messages, system prompt, tool schemas and response format."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from pentagym.core import jsonio
from pentagym.core.dialects import chat, responses
from pentagym.core.messages import Message, ToolSpec, from_text
from pentagym.system.readers import check_depth
from pentagym.traces.records import REWRITTEN, Drop, Json, Notes
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.messages import (
    added_tools,
    are_messages,
    is_message,
    plain,
    read_messages,
)
from pentagym.traces.shapes.values import (
    check_not_truncated,
    decoded,
    dig,
    first,
    obj,
    objects,
    snake,
    text,
)

_SCHEMA = ("parameters", "input_schema", "parameters_json_schema", "args_schema")
_MESSAGES = ("messages", "contents", "input", "prompt")
_TEXTS = (*_MESSAGES, "prompts", "args", "query", "question")
_SYSTEM = ("system", "instructions", "system_instruction", "system_prompt")
_PASSAGE = re.compile(r"(?<= )[\w ]{20,}")
_GEMINI_TYPE = re.compile(r'"type":"(?:OBJECT|ARRAY|STRING|NUMBER|INTEGER|BOOLEAN)"')
_SPEAKER = re.compile(r"^(system|developer|user|assistant|tool): ", re.MULTILINE)


@dataclass(slots=True)
class Request:
    messages: list[Message]
    tools: tuple[ToolSpec, ...] | None = None
    model: str | None = None
    continues: str = ""
    guessed: bool = False
    """It was logged as plain text, so any other copy of it is better."""
    response_format: Json | None = None
    incomplete: bool = False
    """The provider added something to these messages."""


def read_request(value: Any, notes: Notes) -> Request | None:
    """Return None if it holds no messages."""
    value = decoded(value)
    if not isinstance(value, dict) or is_message(value):
        return _from_messages(value, notes)
    body = snake(obj(value.get("kwargs")) | value)  # a decorated function logs its arguments
    settings = snake(obj(body.get("config"))) | body
    if prompt := settings.get("user_prompt"):  # Pydantic AI
        asked = {"role": "user", "content": prompt}
        settings["messages"] = settings.get("messages") or [
            *objects(settings.get("message_history")),
            asked,
        ]
    found = (_from_messages(settings.get(key), notes) for key in _TEXTS)
    if (request := next(filter(None, found), None)) is None:
        return None
    if request.guessed and isinstance(images := body.get("images"), list):  # Ollama's /api/generate
        last = request.messages[-1]
        request.messages[-1] = last.with_parts([*map(read_media, images), *last.parts])
    request.messages = with_system(request.messages, read_system(settings, notes))
    tools = read_tools_of(settings)
    if tools is not None:
        request.tools = tuple(
            {tool.name: tool for tool in (*(request.tools or ()), *tools)}.values()
        )
    request.model = text(dig(body, "model", "modelId") or first(body, "model", "model_id")) or None
    # In these two APIs, text is a proper way to send one user's message.
    request.guessed &= not (request.model and ("input" in body or "contents" in body))
    request.response_format = read_response_format(settings)
    request.continues = text(body.get("previous_response_id"))
    request.incomplete = _has_more_context(settings, request.messages)
    return request


def _has_more_context(body: Json, messages: list[Message]) -> bool:
    """A stored prompt, conversation or cache; or documents that the messages do not quote."""
    stored = (dig(body, "prompt", "id"), dig(body, "conversation", "id"), body.get("conversation"))
    if "messages" not in body and any(text(name).startswith(("pmpt_", "conv_")) for name in stored):
        return True
    passage = max(_PASSAGE.findall(text(body.get("documents"))), key=len, default="")
    return bool(body.get("cached_content")) or not any(passage in m.content for m in messages)


def read_system(body: Json, notes: Notes) -> str:
    system = first(body, *_SYSTEM)
    if isinstance(system, dict):
        system = first(system, "parts", "content", "text")
    if isinstance(system, list):
        system = [{"type": "text", "text": p} if isinstance(p, str) else p for p in system]
    return plain(system, notes)


def read_tools_of(body: Json) -> tuple[ToolSpec, ...] | None:
    holders = (body, obj(body.get("tool_config")))
    found = (read_tools(_listed(h.get(key))) for h in holders for key in ("tools", "functions"))
    return next((tools for tools in found if tools is not None), None)


def _listed(tools: Any) -> Any:
    """The AI SDK keys its tools by their names."""
    if not isinstance(tools, dict) or not tools or not all(map(obj, tools.values())):
        return tools
    return [{"name": name} | obj(tool) for name, tool in tools.items()]


def read_response_format(*holders: Any) -> Json | None:
    """Return the first response format in these settings, in the form of Chat Completions."""
    for body in (snake(obj(holder)) for holder in holders):
        nested = dig(body, "text", "format") or dig(body, "output_config", "format")
        wanted = obj(first(body, "response_format", "output_format") or nested)
        gemini = snake(obj(body.get("generation_config"))) | body
        schema = obj(
            wanted.get("schema") or first(gemini, "response_json_schema", "response_schema")
        )
        if obj(wanted.get("json_schema")):
            return {"type": "json_schema", "json_schema": _from_gemini(obj(wanted["json_schema"]))}
        if schema:
            schema = _from_gemini(schema)
            about = {key: wanted[key] for key in ("name", "description", "strict") if key in wanted}
            named = {"name": "response"} | about | {"schema": schema}
            return {"type": "json_schema", "json_schema": named}
        as_json = gemini.get("response_mime_type") == "application/json"
        if as_json or wanted.get("type") in ("json_object", "json"):
            return {"type": "json_object"}
    return None


def with_system(messages: list[Message], system: str) -> list[Message]:
    if not system or any(message.role == "system" for message in messages[:1]):
        return messages
    return [from_text("system", system), *messages]


def _from_messages(value: Any, notes: Notes) -> Request | None:
    value = decoded(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list | str):
        value = decoded(value[0])  # a batch of one
    if isinstance(value, str):
        check_not_truncated(value)
        return Request(_from_text(value), guessed=True) if value.strip() else None
    value = [value] if is_message(value) else value
    if not are_messages(value):
        return None
    schemas = [raw["content"] for raw in value if _is_schema(raw)]
    if schemas:
        notes.add(Drop(schemas, REWRITTEN))
    messages = read_messages([raw for raw in value if not _is_schema(raw)], notes)
    return Request(messages, read_tools(schemas + added_tools(value)) or None) if messages else None


def _is_schema(raw: Any) -> bool:
    if not isinstance(raw, dict) or raw.get("role") != "tool" or raw.get("tool_call_id"):
        return False
    return _is_tool(raw.get("content"))


def _from_text(prompt: str) -> list[Message]:
    """OpenLIT writes a whole request as lines that begin with a role."""
    before, *rest = _SPEAKER.split(prompt)
    if before:
        return [Message("user", prompt)]
    pairs = zip(rest[::2], rest[1::2], strict=True)
    return read_messages([{"role": r, "content": t.removesuffix("\n")} for r, t in pairs], set())


def read_tools(value: Any) -> tuple[ToolSpec, ...] | None:
    """Return None unless it is a list. A provider's built-in tools have no schema: skip them."""
    if not isinstance(value := decoded(value), list):
        return None
    return _read_listed(jsonio.dumps(value))


@lru_cache(16)  # every call repeats them
def _read_listed(listed: bytes) -> tuple[ToolSpec, ...] | None:
    value = jsonio.loads(listed)
    tools = tuple(_tool(raw) for raw in _functions(value) if isinstance(raw.get("name"), str))
    return tools if tools or not value else None


def _is_tool(value: Any) -> bool:
    """Whether a message's content is really a schema, as Langfuse logs LangChain's."""
    if not isinstance(value, dict):
        return False
    return any("name" in raw and first(raw, "description", *_SCHEMA) for raw in _functions([value]))


def _functions(tools: list[Any]) -> Iterator[Json]:
    for tool in map(snake, objects(tools)):
        if "function_declarations" in tool:
            yield from map(snake, objects(tool["function_declarations"]))
        elif tool.get("type") == "namespace":
            yield from _functions(objects(tool.get("tools")))
        elif tool.get("type") == "custom" and not first(tool, *_SCHEMA):
            custom = tool | obj(tool.get("custom"))
            custom["format"] = dig(custom, "format", "grammar") or custom.get("format")
            yield asdict(responses.read_tool(custom))
        else:
            yield snake(obj(first(tool, "function", "tool_spec"))) or tool


def _tool(raw: Json) -> ToolSpec:
    schema = obj(first(raw, *_SCHEMA))
    check_depth(schema)
    schema = obj(first(schema, "json", "jsonSchema")) or schema  # Bedrock, the AI SDK
    schema = _from_gemini(schema)
    described = {"description": text(raw.get("description")), "parameters": schema}
    return chat.read_tool({"name": raw["name"]} | described)


def _from_gemini(schema: Json) -> Json:
    """Gemini writes types in capitals, which JSON Schema does not know."""
    return dict(_as_json_schema(schema)) if _GEMINI_TYPE.search(text(schema)) else schema


def _as_json_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_as_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    found = {key: _as_json_schema(value) for key, value in schema.items() if value is not None}
    if isinstance(kind := found.get("type"), str):
        found["type"] = [kind.lower(), "null"] if found.pop("nullable", False) else kind.lower()
        found.pop("propertyOrdering", None)
        # Its REST API writes 64-bit integers as text.
        limits = (k for k in found if k.startswith(("min", "max")) and text(found[k]).isdecimal())
        found |= {key: int(found[key]) for key in limits}
    return found
