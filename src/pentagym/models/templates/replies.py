"""A reply's text and its parts, and the plain tool format for models without their own."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from pentagym.core.dialects.chat import write_tool
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.templates.chat_template import ChatTemplate, call_and_result
from pentagym.models.templates.reasoning import Reasoning
from pentagym.models.templates.syntax.calls import HERMES, NAMING_ID
from pentagym.models.templates.syntax.markup import without_header
from pentagym.models.templates.syntax.values import dumps, load_object

_OPEN, _CLOSE = HERMES.opening, HERMES.closing
_CALL_TOKEN = re.compile(r"[<\[][^/]*(?:(?:tool|function).?call|python_tag)", re.IGNORECASE)


def reply_body(
    template: ChatTemplate,
    reasoning: Reasoning,
    reply: Sequence[Message],
    tools: Sequence[ToolSpec],
) -> str:
    """How the template writes a reply that has no reasoning, from its text or calls onwards.

    The reply ends at the first stop token.
    """
    # Some templates write calls rightly only once they have been answered.
    _, *results = call_and_result(*reply[-1].tool_calls)
    text, prompt = template.reply_and_prompt([*reply, *results], tools)
    return reasoning.without_empty_block(without_header(text, prompt))


def call_tokens(tokens: Iterable[str]) -> list[str]:
    """Those that belong to some format's calls, and so to no answer."""
    return [_OPEN, *filter(_CALL_TOKEN.match, tokens)]


def give_ids(calls: Sequence[ToolCall], earlier: Sequence[Message]) -> tuple[ToolCall, ...]:
    """Ids that are new to the conversation, of nine letters and digits as Mistral demands.

    A usable id that the model wrote is kept, so that the result cites what the model can see.
    """
    taken = {call.id for message in earlier for call in message.tool_calls}
    fresh = (id_ for n in count(len(taken)) if (id_ := f"call{n:05d}") not in taken)
    named = []
    for call in calls:
        usable = (len(call.id) == 9 and call.id.isalnum()) or NAMING_ID.fullmatch(call.id)
        named.append(call if usable and call.id not in taken else replace(call, id=next(fresh)))
        taken.add(named[-1].id)
    return tuple(named)


def plain_instructions(tools: Sequence[ToolSpec]) -> str:
    """Short, since it is paid for in every prompt, mostly by small models."""
    lines = [
        dumps({"name": tool.name, "description": tool.description, "parameters": tool.parameters})
        for tool in tools
    ]
    usage = f'To call one, write {_OPEN}{{"name": ..., "arguments": {{...}}}}{_CLOSE}'
    return "\n".join(["Tools:", *lines, usage])


def plain_call(call: ToolCall) -> str:
    """Spelled one way, so that a prompt does not depend on how a client or a log wrote its JSON."""
    arguments = load_object(call.arguments or "{}")
    if arguments is None or not call.name:
        return f"{_OPEN}{call.arguments}{_CLOSE}"  # A broken call is all in its arguments.
    return _OPEN + dumps({"name": call.name, "arguments": arguments}) + _CLOSE


def plain_result(result: Message) -> Message:
    parts = "<tool_response>", *result.parts, "</tool_response>"
    return Message("user").with_parts(parts, between="")


def read_declared(tokenizer: Any, text: str, prompt_end: str, tools: Sequence[ToolSpec]) -> Message:
    """Read by the `response_template` that a tokenizer ships with."""
    try:
        parsed = tokenizer.parse_response(
            text, prefix=prompt_end, tools=[write_tool(tool) for tool in tools]
        )
        calls = tuple(_declared_call(call["function"]) for call in parsed.get("tool_calls") or ())
    except Exception:  # One broken call fails the whole reply, with an error of any type.
        if not tools:
            return Message("assistant", text)
        return Message("assistant", tool_calls=(ToolCall("", "", text),))
    if calls and not tools:
        return Message("assistant", text)
    reasoning = parsed.get("reasoning_content") or parsed.get("thinking") or ""
    return Message("assistant", str(parsed.get("content") or ""), calls, reasoning=str(reasoning))


def _declared_call(function: dict[str, Any]) -> ToolCall:
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = dumps(arguments)
    return ToolCall("", str(function.get("name") or ""), arguments)
