"""A model call in a span's attributes: OpenTelemetry GenAI, OpenInference and the AI SDK."""

from collections.abc import Iterator
from typing import Any

from pentagym.core.messages import ToolSpec
from pentagym.traces.records import Call, Json
from pentagym.traces.shapes.replies import is_cut_off, usage
from pentagym.traces.shapes.requests import read_response_format, read_tools
from pentagym.traces.shapes.values import decoded, dig, first, number, obj, objects, text

_INDEXED = ("llm.input_messages", "llm.output_messages", "llm.tools")
_NAMESPACES = {"llm", "llm.token_count", "llm.cost", "input", "output", "session", "tool"}
_NAMESPACES |= {"llm.token_count.prompt_details", "openinference", "openinference.span"}
_OPERATIONS = {"chat", "text_completion", "generate_content"}


def flat(attributes: Json, prefix: str = "") -> Json:
    """Return the attributes with dotted keys throughout. Phoenix's tables nest them."""
    found: Json = {}
    for key, value in attributes.items():
        name = prefix + key
        if name.startswith(_INDEXED) and not name.endswith(("content", "arguments", "json_schema")):
            value = decoded(value)
            value = {str(n): v for n, v in enumerate(value)} if isinstance(value, list) else value
            nested = isinstance(value, dict)
        else:
            nested = name in _NAMESPACES and isinstance(value, dict)
        found |= flat(value, f"{name}.") if nested else {name: value}
    return found


def kind_of(attributes: Json) -> str:
    """Return "call", "tool", "agent" or ""."""
    operation = text(attributes.get("gen_ai.operation.name"))
    keys = ("openinference.span.kind", "langfuse.observation.type", "traceloop.span.kind")
    stated = text(first(attributes, *keys)).lower()
    sdk = text(attributes.get("ai.operationId"))
    if operation == "execute_tool" or stated == "tool" or sdk == "ai.toolCall":
        return "tool"
    if operation == "invoke_agent":
        return "agent"
    if operation in _OPERATIONS or stated in ("llm", "generation"):
        return "call"
    if "embed" in f"{operation} {stated} {sdk} {attributes.get('llm.request.type')}".lower():
        return ""
    signs = ["gen_ai.request.model", "gen_ai.completion.0.role", "gen_ai.output.messages"]
    signs += ["llm.output_messages.0.message.role", "ai.prompt.messages"]
    return "call" if not operation and first(attributes, *signs) else ""


def inputs(attributes: Json) -> Iterator[Any]:
    """Yield each copy of the request that the attributes hold, the most exact first."""
    yield attributes.get("gen_ai.input.messages")
    yield _listed(attributes, "gen_ai.prompt")
    yield list(map(_openinference, _listed(attributes, "llm.input_messages")))
    yield [m for m in objects(attributes.get("events")) if m.get("event.name") != "gen_ai.choice"]
    keys = ("ai.prompt.messages", "gcp.vertex.agent.llm_request", "langfuse.observation.input")
    yield from map(attributes.get, (*keys, "input.value", "gen_ai.prompt", "llm.prompts"))


def outputs(attributes: Json) -> Iterator[Any]:
    yield attributes.get("gen_ai.output.messages")
    yield [{"role": "assistant"} | m for m in _listed(attributes, "gen_ai.completion")[:1]]
    yield list(map(_openinference, _listed(attributes, "llm.output_messages")))
    yield [m for m in objects(attributes.get("events")) if m.get("event.name") == "gen_ai.choice"]
    content = first(attributes, "ai.response.text", "ai.response.object")
    if (calls := attributes.get("ai.response.toolCalls")) or content:
        yield {"role": "assistant", "content": text(content), "tool_calls": calls}
    keys = ("gcp.vertex.agent.llm_response", "langfuse.observation.output", "output.value")
    yield from map(attributes.get, (*keys, "gen_ai.completion"))


def tools_of(attributes: Json) -> tuple[ToolSpec, ...] | None:
    listed = [dig(tool, "tool", "json_schema") for tool in _listed(attributes, "llm.tools")]
    found = (
        first(attributes, "gen_ai.tool.definitions", "ai.prompt.tools"),
        listed,
        _listed(attributes, "llm.request.functions"),
        dig(attributes, "llm.invocation_parameters", "tools"),
        dig(attributes, "model_request_parameters", "function_tools"),
    )
    return next(filter(None, map(read_tools, found)), None)


def call_of(attributes: Json) -> Call:
    def tokens(new: str, old: str) -> Any:
        keys = (f"gen_ai.usage.{new}_tokens", f"gen_ai.usage.{old}_tokens")
        return first(attributes, *keys, f"llm.token_count.{old}", f"ai.usage.{old}Tokens")

    model = ("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "ai.model.id")
    reasons = decoded(first(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason"))
    cut = any(map(is_cut_off, reasons if isinstance(reasons, list) else [reasons]))

    def cached(new: str, old: str) -> Any:
        keys = (f"gen_ai.usage.cache_{new}{mark}input_tokens" for mark in "._")
        others = (
            f"llm.token_count.prompt_details.cache_{old}",
            f"gen_ai.usage.details.cache_{old}_tokens",
        )
        return first(attributes, *keys, *others)

    read = cached("read", "read") or attributes.get("ai.usage.cachedInputTokens")
    written = cached("creation", "write")
    return Call(
        text(attributes.get("gen_ai.response.id")),
        text(first(attributes, *model)) or None,
        usage(tokens("input", "prompt"), tokens("output", "completion"), read, written),
        number(first(attributes, "gen_ai.usage.cost", "llm.cost.total", "operation.cost")),
        "token_limit" if cut else "end",
        text(attributes.get("ai.telemetry.functionId")) or None,
        response_format=_response_format(attributes),
    )


def _response_format(attributes: Json) -> Json | None:
    schema = first(attributes, "gen_ai.request.structured_output_schema", "ai.schema")
    stated = {"type": attributes.get("gen_ai.output.type")}
    stated |= {"schema": schema} if "schema" not in obj(schema) else obj(schema)
    sent = (attributes.get(key) for key in ("llm.invocation_parameters", "input.value"))
    return read_response_format(*sent, {"response_format": stated})


def _listed(attributes: Json, prefix: str) -> list[Json]:
    """The objects that are spread over PREFIX.0.*, PREFIX.1.* and so on."""
    tree: Json = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and key[len(prefix) : len(prefix) + 1] == ".":
            *path, last = key[len(prefix) + 1 :].split(".")
            node = tree
            for step in path:
                node = node.setdefault(step, {})
            node[last] = value
    # A span that is over its limit of attributes loses its oldest ones.
    numbered = {key: value for key, value in tree.items() if key.isdecimal()}
    return objects(_as_lists(numbered)) if "0" in numbered else []


def _as_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(key.isdecimal() for key in node):
        return [_as_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _as_lists(value) for key, value in node.items()}


def _openinference(entry: Json) -> Json:
    raw = obj(entry.get("message"))
    parts = [obj(part.get("message_content")) for part in objects(raw.get("contents"))]
    calls = [call.get("tool_call") for call in objects(raw.get("tool_calls"))]
    if name := raw.get("function_call_name"):
        calls = [{"name": name, "arguments": raw.get("function_call_arguments_json")}]
    parts = [part for part in parts if part.get("type") != "tool_use"]  # they are in `calls` too
    role = "tool" if raw.get("tool_call_id") else raw.get("role")
    return raw | {"role": role, "contents": parts, "tool_calls": calls}
