"""Tool schemas."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pentagym.core import chat_completions, jsonio
from pentagym.core.messages import ToolSpec
from pentagym.tasks.limits import check_depth
from pentagym.traces.found import Json
from pentagym.traces.values import decoded, first, obj, objects, snake, text

_SCHEMA = ("parameters", "input_schema", "parameters_json_schema", "args_schema")


def read_tools(value: Any) -> tuple[ToolSpec, ...] | None:
    """None unless it is a list. A provider's own tools have no schema, and are passed over."""
    if not isinstance(value := decoded(value), list):
        return None
    return _read_listed(jsonio.dumps(value))


@lru_cache(16)  # every call repeats them
def _read_listed(listed: bytes) -> tuple[ToolSpec, ...] | None:
    value = jsonio.loads(listed)
    tools = tuple(_tool(raw) for raw in _functions(value) if isinstance(raw.get("name"), str))
    return tools if tools or not value else None


def is_tool(value: Any) -> bool:
    """Whether a message's content is really a schema, as Langfuse logs LangChain's."""
    if not isinstance(value, dict):
        return False
    return any("name" in raw and first(raw, "description", *_SCHEMA) for raw in _functions([value]))


def _functions(tools: list[Any]) -> Iterator[Json]:
    for tool in map(snake, objects(tools)):
        if "function_declarations" in tool:
            yield from map(snake, objects(tool["function_declarations"]))
        else:
            yield snake(obj(first(tool, "function", "tool_spec"))) or tool


def _tool(raw: Json) -> ToolSpec:
    schema = obj(first(raw, *_SCHEMA))
    check_depth(schema)
    schema = obj(schema.get("json")) or schema  # Bedrock
    if schema.get("type") == "OBJECT":
        schema = _lower_types(schema)
    described = {"description": text(raw.get("description")), "parameters": schema}
    return chat_completions.read_tool({"name": raw["name"]} | described)


def _lower_types(schema: Any) -> Any:
    """Gemini writes them in capitals, which JSON Schema does not know."""
    if isinstance(schema, list):
        return list(map(_lower_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _lower_types(value)
        for key, value in schema.items()
        if value is not None
    }
