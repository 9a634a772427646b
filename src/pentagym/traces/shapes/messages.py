"""Read messages, in any API dialect or framework's shape.

That includes the message parts of OpenTelemetry, Gemini, Bedrock, LangChain and the AI SDK, and the
kinds of Responses item that logs hold but a live request may not.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from pentagym.core.dialects import chat as chat_completions
from pentagym.core.messages import MediaText, Message, from_text, join_texts, joined
from pentagym.runs.logs.targets import MEDIA
from pentagym.traces.records import REWRITTEN, Drop, Json, Notes
from pentagym.traces.shapes import frameworks
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.serialised import from_repr
from pentagym.traces.shapes.values import decoded, dig, first, obj, objects, snake, text

PROVIDERS_OWN = "part of a tool that the provider ran itself"
_USERS_OWN = "part of the user's own tool use, which the agent never saw"
_SUMMARY = "a provider's summary of the reasoning, not the reasoning"

_TEXT_PARTS = {"text", "input_text", "output_text", "refusal", "prefill"}
_TEXT_FIELDS = ("text", "content", "refusal", "value")
_REASONING_PARTS = {"thinking", "reasoning", "reasoning_content", "reasoning_text"}
_CALL_PARTS = {"tool_use", "tool_call", "tool-call", "toolCall", "function_call", "function"}
_RESULT_PARTS = {"tool_result", "tool-result", "tool_call_response", "function_response"}
_RESULT_PARTS |= {"tool-error"}
_UNREADABLE = {"", "redacted_thinking", "redacted-reasoning", "cache_point", "step-start"}
_UNREADABLE |= {"tool-approval-request", "tool-approval-response", "source"}
_HOSTED_PART = re.compile(
    r"(server|mcp)_tool|builtin-tool|\w+_tool_result|executable_code|code_execution_result"
)
_MEDIA_WORDS = ["image", "audio", "video", "file", "document", "blob", "uri", "data", "binary"]
_MEDIA_WORDS += ["media", "screenshot"]
_MEDIA_PART = re.compile(
    r"(input_)?(image|audio)([_-](url|data))?|(input_)?file(-data|-url)?|document(-url)?"
    r"|computer_screenshot|media|blob|binary|inline_data"
)
_MEDIA_FIELDS = ("source", "image_url", "image", "data", "input_audio", "file_data", "base64")
_UNTYPED = ("function_call", "function_response", "tool_use", "tool_result")
_ID = ("tool_use_id", "tool_call_id", "call_id", "id")

_CALL_ITEMS = {"function_call", "custom_tool_call", "tool_search_call", "local_shell_call"}
_CALL_ITEMS |= {"shell_call", "apply_patch_call", "computer_call"}
_HOSTED_ITEMS = {"web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"}
_HOSTED_ITEMS |= {"image_generation_call", "mcp_list_tools", "program", "program_output"}
_MORE_TOOLS = "additional_tools"

_ROLE_NAMES = {
    "system": ("developer",),
    "user": ("human", "customer"),
    "assistant": ("ai", "gpt", "model", "bot", "agent", "chatbot", "function_call", "tool-call"),
    "tool": ("function", "observation", "ipython", "function_response", "tool-response"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in (role, *names)}
_ROLES |= {"toolresult": "tool", "tool_result": "tool"}
_PLAIN = {role: {"role", "content", "name"} for role in _ROLE_NAMES}
_PLAIN["assistant"] |= {"tool_calls", "refusal", "annotations"}
_PLAIN["tool"] |= {"tool_call_id"}
_CLASS = re.compile(r"^messagerole\.|message(chunk)?$")
_BODY = ["content", "parts", "value", "text", "contents", "blocks", "tool_calls", "function_call"]
_BODY += ["toolCalls", "toolInvocations"]
_OTHER_BODIES = {"system": ("system_prompt",), "tool": ("output", "result", "response", "error")}
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def is_message(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    raw = _unwrapped(raw)
    has_body = not raw.keys().isdisjoint(_BODY) or isinstance(raw.get("message"), str)
    return (has_body and _role(raw) is not None) or is_item(raw) or frameworks.is_pydantic(raw)


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:3]))


def read_messages(raw: list[Any], notes: Notes) -> list[Message]:
    if any(map(is_item, raw)):
        return read_items(raw, notes)
    messages: list[Message] = []
    for one in without_users_tools(raw, notes):
        messages += read_message(one, notes, messages)
    return messages


def without_users_tools(raw: list[Any], notes: Notes) -> Iterator[Any]:
    """In tau2-bench, the simulated user has tools too."""
    for one in raw:
        if type(one) is not dict:
            yield one
        elif one.get("requestor") == "user" and one.get("role") == "tool":
            notes.add(Drop(one, _USERS_OWN))
        elif one.get("role") == "user" and one.get("tool_calls"):
            notes.add(Drop(one, _USERS_OWN))
            if one.get("content") and not dig(objects(one["tool_calls"])[0], "requestor"):
                yield one
        else:
            yield one


def read_message(raw: Any, notes: Notes, earlier: list[Message] | None = None) -> list[Message]:
    """Read one logged message, which becomes several if it holds several tool results."""
    if _is_plain(raw):
        return [chat_completions.read_message(raw)]
    if isinstance(raw := decoded(raw), list) and len(raw) == 2:  # LangChain's ("human", text)
        raw = {"role": raw[0], "content": raw[1]}
    if not isinstance(raw, dict):
        raise ValueError("a message is not an object")
    raw = _unwrapped(raw)
    if frameworks.is_pydantic(raw):
        rewritten = list(frameworks.pydantic_messages(raw, not earlier))
    elif frameworks.is_ui_message(raw):
        rewritten = list(frameworks.ui_messages(raw, notes)) or [{"role": raw.get("role")}]
    else:
        rewritten = [raw]
    return [message for one in rewritten for message in _read(one, notes, earlier or [])]


def _read(raw: Json, notes: Notes, earlier: list[Message]) -> list[Message]:
    role = _role(raw) or _named_after_tool(raw, earlier)
    content = first(raw, "content", "parts", "value", "text", "contents", "blocks", "refusal")
    if content is None and isinstance(raw.get("message"), str):
        content = raw["message"]
    if content is None and role in _OTHER_BODIES:
        content = first(raw, *_OTHER_BODIES[role])
    calls, written = _calls(raw), content
    if role != "user" and not calls and (calls := _calls_in_text(raw, content)):
        role, content = "assistant", None
    elif "from" in raw and role == "assistant" and not calls and isinstance(content, str):
        content, calls = _tagged_calls(content)
    if role == "assistant" and isinstance(content, str):
        content = _parts_in_repr(content) or content
    if content is not written:
        notes.add(Drop(written, REWRITTEN))
    if attached := objects(raw.get("experimental_attachments")) or raw.get("images"):
        listed = attached if isinstance(attached, list) else [attached]
        files = [{"type": "image", "source": one} for one in listed]
        content = [*(content if isinstance(content, list) else [content]), *files]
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
    in_text = role == "assistant" and (content[:3] == '[{"' or bool(_parts_in_repr(content)))
    return type(calls) is list and all(named) and not in_text


def _from_parts(
    raw: Json, role: str, parts: list[Any], calls: list[Json], notes: Notes
) -> list[Message]:
    """Each result is a message of its own, and ends the reply that comes before it."""
    messages: list[Message] = []
    read = _read_parts(parts, notes, reprs=role == "assistant")
    for are_results, group in groupby(read, lambda part: part[0] == "result"):
        found = list(group)
        if are_results:
            messages += [result for _, result in found]
            continue
        texts = [value for kind, value in found if kind == "text"]
        if role != "assistant":
            messages.append(_message(raw, role, join_texts(texts, "\n\n"), []))
            continue
        texts = [value if isinstance(value, str) else MEDIA for value in texts]
        thoughts = "\n\n".join(value for kind, value in found if kind == "thought" and value)
        own = [value for kind, value in found if kind == "call"]
        # Some log each call both as a part and in the list of calls. Citations split sentences.
        made = own if messages or len(own) > len(calls) else calls
        messages.append(_message(raw, role, "".join(texts), made, thoughts))
    if role == "assistant" and (not messages or messages[0].role == "tool"):
        return [_message(raw, role, "", calls), *messages]
    return messages or [_message(raw, role, "", [])]


def _message(raw: Json, role: str, body: str, calls: list[Json], reasoning: str = "") -> Message:
    chat: Json = {"role": role, "content": body, "name": raw.get("name")}
    if role == "tool":
        chat["tool_call_id"] = text(first(raw, "tool_call_id", "toolCallId", "call_id"))
    elif role == "assistant":
        stated = first(raw, "reasoning_content", "reasoning", "thinking", "tool_plan")
        chat |= {"tool_calls": calls, "reasoning": stated if isinstance(stated, str) else reasoning}
    if isinstance(body, MediaText):
        parts = [p if role != "assistant" or isinstance(p, str) else MEDIA for p in body.parts]
        return chat_completions.read_message(chat).with_parts(parts)
    return chat_completions.read_message(chat)


def merged(messages: list[Message]) -> list[Message]:
    """Neighbouring messages of the assistant are the parts of one reply."""
    found = []
    for role, group in groupby(messages, lambda message: message.role):
        parts = list(group)
        if role == "assistant" and len(parts) > 1:
            parts = [replace(joined(parts), name=parts[0].name)]
        found += parts
    return found


def _unwrapped(raw: Json) -> Json:
    """Unwrap LangChain's two ways of saving a message, and its `additional_kwargs`."""
    if "lc" in raw and isinstance(raw.get("id"), list) and raw["id"]:
        raw = obj(raw.get("kwargs")) | {"type": raw["id"][-1]}
    elif "type" in raw and isinstance(raw.get("data"), dict):
        raw = raw["data"] | {"type": raw["type"]}
    if extra := raw.get("additional_kwargs"):
        raw = raw | {key: value for key, value in obj(extra).items() if not raw.get(key)}
    return raw


def _role(raw: Json) -> str | None:
    name = raw.get("role") or raw.get("from") or raw.get("speaker") or raw.get("sender")
    name = name or raw.get("type")
    if not isinstance(name, str):
        return None
    return _ROLES.get(name) or _ROLES.get(_CLASS.sub("", name.lower()))


def _named_after_tool(raw: Json, earlier: list[Message]) -> str:
    """Langfuse's handler for LangChain.js gives a result its tool's name for a role."""
    reply = next((message for message in reversed(earlier) if message.role != "tool"), None)
    name = first(raw, "role", "from", "type")
    if raw.get("tool_call_id") or (reply and any(call.name == name for call in reply.tool_calls)):
        return "tool"
    if name is None and "parts" in raw:  # Gemini's default
        return "user"
    raise ValueError("a message has no role" if name is None else "a message has an unknown role")


def _calls(raw: Json) -> list[Json]:
    if not (listed := decoded(first(raw, "tool_calls", "toolCalls", "function_call"))):
        listed = []
    elif not isinstance(listed, list):
        listed = [listed]
    calls = [_chat_call(call) for call in listed]
    known = {call["id"] for call in calls}
    broken = (call for call in objects(raw.get("invalid_tool_calls")) if call.get("name"))
    return calls + [_chat_call(call) for call in broken if call.get("id") not in known]


def _calls_in_text(raw: Json, content: Any) -> list[Json]:
    """ShareGPT and Koog write calls as the JSON text of a message."""
    if raw.get("from") == "function_call":
        value = decoded(content)
        return list(map(_chat_call, value if isinstance(value, list) else [value]))
    if raw.get("tool_call_id") or not isinstance(content, str) or content[:12] != '[{"function"':
        return []
    listed = objects(content)
    are_calls = all(call.get("id") and "arguments" in obj(call.get("function")) for call in listed)
    return list(map(_chat_call, listed)) if are_calls else []


def _tagged_calls(body: str) -> tuple[str, list[Json]]:
    """Hermes data sets keep tool calls between tags. If one is broken, all stay text."""
    found = [obj(body) for body in _TAGGED_CALL.findall(body)]
    if not found or not all(call.get("name") for call in found):
        return body, []
    return _TAGGED_CALL.sub("", body).strip(), list(map(_chat_call, found))


def _parts_in_repr(body: str) -> list[Json]:
    """Some instrumentation logs a reply's tool calls as the `str` of an SDK's objects."""
    if not body.endswith((")", ")]")) or (value := from_repr(body)) is None:
        return []
    parts = objects(value if isinstance(value, list) else [value])
    return parts if all(map(_is_part, parts)) else []


def _read_parts(parts: list[Any], notes: Notes, reprs: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield each text (or media), thought, call and result. The audit counts any other part."""
    for raw in parts:
        kind, part = _typed(raw)
        if _HOSTED_PART.match(kind):
            notes.add(Drop(raw, PROVIDERS_OWN, seen=True))
        elif kind in _CALL_PARTS:
            yield "call", _chat_call(obj(part.get("value")) or part)
        elif kind in _RESULT_PARTS:
            yield "result", _result(part, notes)
        elif kind in _REASONING_PARTS:
            yield "thought", _thought(part, notes)
        elif kind in _TEXT_PARTS:
            body = _text_of(part)
            if reprs and (inner := _parts_in_repr(body)):
                notes.add(Drop(body, REWRITTEN))
                yield from _read_parts(inner, notes)
            else:
                yield "text", body
        elif kind == "json" and "json" in part:  # Bedrock's, as are the next two
            yield "text", text(part["json"])
        elif kind == "citations_content":
            yield from _read_parts(objects(dig(part, kind, "content")), notes)
        elif kind == "guard_content":
            yield "text", text(dig(part, kind, "text", "text")) or MEDIA
        elif any(word in kind for word in _MEDIA_WORDS):
            yield "text", read_media(part)
        elif kind not in _UNREADABLE:
            notes.add(_left_out(kind))


def _text_of(part: Json) -> str:
    body = first(part, *_TEXT_FIELDS)
    # The Assistants API nests it.
    return text(body["value"] if isinstance(body, dict) and "value" in body else body)


def _thought(part: Json, notes: Notes) -> str:
    if part.get("summary"):
        notes.add(Drop(part["summary"], _SUMMARY))
    bedrock = obj(part.get("reasoning_content"))
    inner = snake(obj(bedrock.get("reasoningText")) or bedrock) or part
    thought = first(inner, "thinking", "text", "content", "reasoning", "value")
    return "".join(map(_text_of, objects(thought))) if isinstance(thought, list) else text(thought)


def are_parts(value: Any) -> bool:
    """Whether a list is a message's parts, and not data that a tool or a model gave."""
    return isinstance(value, list) and any(map(_is_part, value))


def _chat_call(raw: Any) -> Json:
    call = snake(obj(raw))
    function = obj(first(call, "function", "custom")) or call
    name = first(function, "name", "tool_name", "function_name")
    if not (name := name or (isinstance(call.get("function"), str) and call["function"])):
        raise ValueError("a tool call has no name")
    given = (function.get(key) for key in ("arguments", "args", "input", "parameters"))
    arguments: Any = next((value for value in given if value is not None), {})
    if type(arguments) is dict and arguments.keys() == {"type", "value"}:  # Braintrust's wrapper
        arguments = arguments["value"] if arguments["type"] == "valid" else arguments
    if obj(call.get("custom")):
        arguments = {"input": arguments}
    return {"id": text(first(call, *_ID)), "function": {"name": name, "arguments": arguments}}


def plain(content: Any, notes: Notes) -> str:
    """Read content that has no calls, such as a tool's result. With media, it is a `MediaText`."""
    if not are_parts(content):
        return text(content)
    return join_texts([p for kind, p in _read_parts(content, notes) if kind == "text"], "\n\n")


def _left_out(kind: str) -> str:
    return f"content of type {kind[:40]!r} was left out"


def _is_part(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    kind, part = _typed(raw)
    if kind in _TEXT_PARTS:
        body = first(part, *_TEXT_FIELDS)
        return isinstance(body or "", str) and ("type" in raw or len(raw) == 1)
    if kind in _CALL_PARTS:
        return bool(first(part, "name", "tool_name", "function"))
    if raw.keys() == {"json"}:
        return True
    return kind in _RESULT_PARTS or kind in _REASONING_PARTS or _is_media(kind, part)


def _is_media(kind: str, part: Json) -> bool:
    """A tool's data may list files too, so those count only with their bytes or their type."""
    if not _MEDIA_PART.fullmatch(kind):
        return False
    if kind.startswith(("file", "media", "b")):
        labelled = first(part, "media_type", "mime_type") and first(part, "data", "base64", "url")
        return bool(labelled or dig(part, "file", "file_data") or part.get("modality"))
    is_reference = kind == "computer_screenshot" or "-" in kind or first(part, "file_id")
    return bool(is_reference or first(part, *_MEDIA_FIELDS, "inline_data"))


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
    if _MEDIA_PART.fullmatch(kind := text(first(part, "kind", "block_type"))):
        return kind, part  # Pydantic AI's and LlamaIndex's
    return next((k for k, v in part.items() if v and k != "thought_signature"), ""), part


def _result(part: Json, notes: Notes) -> Message:
    keys = ("content", "response", "result", "output", "error", "error_text", "value")
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    inner = decoded(value) if "response" in part else value
    # The AI SDK and Microsoft's Agent Framework log a wrapper round what the model saw.
    if isinstance(inner, dict):
        if inner.keys() - {"providerOptions"} == {"type", "value"}:
            value = inner["value"]
        elif inner.get("type") == "function_result":
            value = inner.get("result")
        elif inner.get("type") == "execution-denied":
            value = inner.get("reason") or "Tool execution denied."
    body = plain(value, notes) or ("Error" if part.get("is_error") else "")
    if files := objects(part.get("parts")):  # Gemini's
        body = join_texts([body, *map(read_media, files)], "\n\n")
    return from_text("tool", body, text(first(part, *_ID)))


def is_item(raw: Any) -> bool:
    """Whether it is an item that only the Responses dialect has."""
    if not isinstance(raw, dict) or not isinstance(kind := raw.get("type"), str):
        return False
    if kind == "reasoning":
        return "summary" in raw or "encrypted_content" in raw
    return kind in _CALL_ITEMS or kind in _HOSTED_ITEMS or _is_output(raw) or kind == _MORE_TOOLS


def _is_output(raw: Json) -> bool:
    """OpenAI's Agents SDK for JavaScript has its own names."""
    named = "call_id" in raw or "callId" in raw
    return named and text(raw.get("type")).endswith(("_output", "_call_result"))


def read_items(items: list[Any], notes: Notes) -> list[Message]:
    """As at the gateway, commentary on the way to a final answer is no part of the answer."""
    read = ((m, raw.get("phase")) for raw in items for m in _read_item(raw, notes))
    messages: list[Message] = []
    for _, group in groupby(read, lambda pair: pair[0].role):
        parts = list(group)
        answered = any(phase == "final_answer" for _, phase in parts)
        for part, phase in parts:
            aside = answered and phase == "commentary"
            messages.append(replace(part, content="", reasoning=part.content) if aside else part)
    return merged(messages)


def _read_item(raw: Json, notes: Notes) -> list[Message]:
    kind, call_id = text(raw.get("type")), text(first(raw, "call_id", "callId", "id"))
    if kind == "reasoning":
        return [Message("assistant", reasoning=_thought(raw, notes))]
    if kind in _CALL_ITEMS:
        name = raw.get("name") or kind.removesuffix("_call")
        arguments = first(raw, "arguments", "action", "operation")
        if raw.get("actions"):  # a computer call may be a batch
            arguments = {"actions": raw["actions"]}
        # A function takes an object, so a tool that takes free text gets one with one field.
        arguments = {"input": raw.get("input")} if kind == "custom_tool_call" else arguments
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        return [_message({}, "assistant", "", [call])]
    if kind not in _HOSTED_ITEMS and (kind.endswith("_output") or _is_output(raw)):
        output = raw["output"] if "output" in raw else raw.get("tools")
        if kind == "tool_search_output":  # its tools are data, not parts
            return [Message("tool", text(output), tool_call_id=call_id)]
        output = [output] if _is_part(output) else output
        return [from_text("tool", plain(output, notes), call_id)]
    if kind == "image_generation_call":
        notes.add(Drop(raw, REWRITTEN))
        return [Message("assistant", MEDIA)]
    if kind in _HOSTED_ITEMS:
        notes.add(Drop(raw, PROVIDERS_OWN, seen=True))
    elif kind != _MORE_TOOLS and (kind in ("", "message") or is_message(raw)):
        return read_message(raw, notes)
    elif kind != _MORE_TOOLS:
        notes.add(_left_out(kind))
    return []


def added_tools(items: list[Any]) -> list[Any]:
    """The tools that a Responses request lists among its items."""
    listing = (raw for raw in items if type(raw) is dict and "tools" in raw)
    kinds = (_MORE_TOOLS, "tool_search_output")
    return [tool for raw in listing if raw.get("type") in kinds for tool in objects(raw["tools"])]
