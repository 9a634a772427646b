"""A model call in a span's attributes: OpenTelemetry GenAI, OpenInference and the AI SDK."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pentagym.core import jsonio
from pentagym.core.messages import ToolSpec
from pentagym.traces.records import Call, Drop, Json, Notes
from pentagym.traces.shapes.replies import is_cut_off, usage
from pentagym.traces.shapes.requests import read_response_format, read_tools
from pentagym.traces.shapes.values import decoded, dig, first, number, obj, objects, text

_INDEXED = ("llm.input_messages", "llm.output_messages", "llm.tools")
_NAMESPACES = {"llm", "llm.token_count", "llm.cost", "input", "output", "session", "tool"}
_NAMESPACES |= {"llm.token_count.prompt_details", "openinference", "openinference.span"}
_OPERATIONS = {"chat", "text_completion", "generate_content"}
_SDK_RUNS = {"ai.generateText", "ai.streamText"}  # each step is a span inside
_BLOCKS = {"text", "toolUse", "toolResult", "reasoningContent", "citationsContent", "cachePoint"}
_BLOCKS |= {"image", "document", "video", "guardContent"}
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "input_file", "document")

CHOICE = "gen_ai.choice"
ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
"""The events that each hold a message of a request."""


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
    if operation == "invoke_agent" or stated == "agent" or sdk in _SDK_RUNS:
        return "agent"
    if operation in _OPERATIONS or stated in ("llm", "generation"):
        return "call"
    if "embed" in f"{operation} {stated} {sdk} {attributes.get('llm.request.type')}".lower():
        return ""
    signs = ["gen_ai.request.model", "gen_ai.completion.0.role", "gen_ai.output.messages"]
    signs += ["llm.output_messages.0.message.role", "ai.prompt.messages"]
    events = (event.get("event.name") for event in objects(attributes.get("events")))
    is_call = first(attributes, *signs) or any(name in (CHOICE, *ROLES) for name in events)
    return "call" if is_call and not operation else ""


def inputs(attributes: Json) -> Iterator[Any]:
    """Yield each copy of the request that the attributes hold, the most exact first."""
    yield attributes.get("gen_ai.input.messages")
    yield list(map(_with_parts, _listed(attributes, "gen_ai.prompt")))
    yield list(map(_openinference, _listed(attributes, "llm.input_messages")))
    yield event_inputs(objects(attributes.get("events")))
    keys = ("ai.prompt.messages", "gcp.vertex.agent.llm_request", "langfuse.observation.input")
    yield from map(attributes.get, (*keys, "input.value", "gen_ai.prompt", "llm.prompts"))


def outputs(attributes: Json, notes: Notes) -> Iterator[Any]:
    yield _first_choice(attributes.get("gen_ai.output.messages"), attributes, notes)
    yield [{"role": "assistant"} | m for m in _listed(attributes, "gen_ai.completion")[:1]]
    yield _first_choice(_openinference_outputs(attributes), attributes, notes)
    yield event_output(objects(attributes.get("events")))
    content = first(attributes, "ai.response.text", "ai.response.object", "ai.result.text")
    if (calls := first(attributes, "ai.response.toolCalls", "ai.result.toolCalls")) or content:
        reasoning = attributes.get("ai.response.reasoning")
        message = {"content": text(content), "tool_calls": calls, "reasoning": reasoning}
        yield {"role": "assistant"} | message
    keys = ("gcp.vertex.agent.llm_response", "langfuse.observation.output", "output.value")
    yield from map(attributes.get, (*keys, "gen_ai.completion"))


def listed_outputs(attributes: Json) -> list[Json]:
    """The output's messages, unless there may be only one because an agent logs just its last."""
    listed = objects(attributes.get("gen_ai.output.messages"))
    return listed if len(listed) > 1 else _openinference_outputs(attributes)


def tool_result(attributes: Json) -> Any:
    keys = ("gen_ai.tool.call.result", "output.value", "gcp.vertex.agent.tool_response")
    if (result := first(attributes, *keys, "tool_response")) is not None:
        return result
    choices = (e for e in objects(attributes.get("events")) if e.get("event.name") == CHOICE)
    return next(choices, None) or unquoted(attributes.get("ai.toolCall.result"))


def event_inputs(events: list[Json]) -> list[Json]:
    """Each event has its name under `event.name`. Those after a choice are copies of it."""
    sent = []
    for event in takewhile(lambda event: event.get("event.name") != CHOICE, events):
        role = event.get("role") or ROLES.get(text(event.get("event.name")))
        if role and first(event, "content", "tool_calls", "id"):
            message = {key: event.get(key) for key in ("content", "tool_calls")}
            sent.append(_with_parts(message) | {"role": role, "tool_call_id": event.get("id")})
    return sent


def event_output(events: list[Json]) -> Json | None:
    choice = next((event for event in events if event.get("event.name") == CHOICE), None)
    if choice is None or _blocks(choice.get("message")):
        return choice
    logged = choice.get("message")
    message = {"content": None, "tool_calls": choice.get("tool_calls")}
    message |= obj(logged) or {"content": logged}
    return {"choices": [choice | {"message": message | {"role": "assistant"}}]}


def with_blocks(logged: Any) -> Any:
    """Strands logs each message's Bedrock blocks as JSON text. Return all else as it is."""
    if isinstance(logged, str) and "[{\\" not in logged:  # which saves parsing it twice
        return logged
    value = decoded(logged)
    if isinstance(value, dict) and (blocks := _blocks(value.get("message"))):
        reply = {"role": "assistant", "content": blocks}
        is_reply = "finish_reason" in value
        return {"choices": [value | {"message": reply}]} if is_reply else blocks
    # One such text alone could be something that a user or a model wrote.
    if not isinstance(value, list) or not all(_blocks(dig(m, "content")) for m in value):
        return logged
    contents = ((obj(m).get("role"), _blocks(dig(m, "content"))) for m in value)
    return [{"role": "user" if role == "tool" else role, "content": c} for role, c in contents]


def unquoted(value: Any) -> Any:
    """Plain text is stored as a JSON string by some SDKs, and as it is by others."""
    if isinstance(value, str) and (value[:1] == '"' or value == "null"):
        with suppress(ValueError):
            return jsonio.loads(value)
    return value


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
        sdk = (f"ai.usage.{name}Tokens" for name in (new, old))
        return first(attributes, *keys, f"llm.token_count.{old}", *sdk)

    model = ("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "ai.model.id")
    endings = ("gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason")
    reasons = decoded(first(attributes, *endings, "gen_ai.completion.0.finish_reason"))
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


def _with_parts(message: Json) -> Json:
    """An attribute cannot nest, so the parts of a message with media are logged as JSON text."""
    parts = objects(message.get("content"))
    if any(part.get("type") in _MEDIA_PARTS for part in parts):
        return message | {"content": parts}
    return message


def _blocks(value: Any) -> list[Json]:
    blocks = objects(value) if isinstance(value, str) and value.startswith('[{"') else []
    return blocks if all(len(block) == 1 and block.keys() <= _BLOCKS for block in blocks) else []


def _first_choice(listed: Any, attributes: Json, notes: Notes) -> Any:
    """Several messages are the parts of one reply, unless several replies were asked for."""
    wanted = attributes.get("gen_ai.request.choice.count")
    if (number(wanted or dig(attributes, "llm.invocation_parameters", "n")) or 1) <= 1:
        return listed
    notes.add(Drop(objects(listed)[1:], "only the first of several choices was kept"))
    return objects(listed)[:1]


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


def _openinference_outputs(attributes: Json) -> list[Json]:
    return list(map(_openinference, _listed(attributes, "llm.output_messages")))


def _openinference(entry: Json) -> Json:
    raw = obj(entry.get("message"))
    parts = [obj(part.get("message_content")) for part in objects(raw.get("contents"))]
    holders = objects(raw.get("tool_calls")) or objects(raw.get("contents"))
    calls = [holder["tool_call"] for holder in holders if "tool_call" in holder]
    if name := raw.get("function_call_name"):
        calls = [{"name": name, "arguments": raw.get("function_call_arguments_json")}]
    parts = [part for part in parts if part.get("type") != "tool_use"]  # they are in `calls`
    role = "tool" if raw.get("tool_call_id") else raw.get("role")
    role = "user" if role == "tool-response" else role  # as smolagents sends it
    return raw | {"role": role, "contents": parts, "tool_calls": calls}
