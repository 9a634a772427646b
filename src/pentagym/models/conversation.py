"""Rewrites a conversation into one that a given chat template can show."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.template_traits import Traits
from pentagym.models.token_text import TokenText
from pentagym.models.tool_formats import load_object, plain_call, plain_instructions, plain_result


def quote_message(message: Message, text: TokenText) -> Message:
    # The system prompt and the model may mean a tag such as <think>. Users and tools only cite it.
    quote = partial(text.quote, keep_tags=message.role in ("system", "assistant"))
    return Message(
        message.role,
        quote(message.content),
        tuple(_quote_call(call, text) for call in message.tool_calls),
        message.tool_call_id and text.quote(message.tool_call_id),
        quote(message.reasoning),
    )


def quote_tool(tool: ToolSpec, text: TokenText) -> ToolSpec:
    return ToolSpec(*_map_strings([tool.name, tool.description, tool.parameters], text.quote))


def add_instructions(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
    """Describe the plain tool format in the system message."""
    instructions = plain_instructions(tools)
    if messages and messages[0].role == "system":
        return [Message("system", _join(messages[0].content, instructions)), *messages[1:]]
    return [Message("system", instructions), *messages]


def fit(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """Say in roles that the template has what it has no role or field for."""
    fitted: list[Message] = []
    previous = Message("")
    for message in messages:
        parts = list(_fit_message(message, traits))
        recast = parts[0].role != message.role or (fitted and fitted[-1].role != previous.role)
        # Many templates insist that roles alternate, so what became a user message joins one.
        if recast and fitted and fitted[-1].role == parts[0].role == "user":
            gap = "\n" if previous.role == message.role == "tool" else "\n\n"
            fitted[-1] = Message("user", _join(fitted[-1].content, parts[0].content, gap=gap))
        else:
            fitted += parts
        previous = message
    return fitted


def _fit_message(message: Message, traits: Traits) -> Iterator[Message]:
    calls = message.tool_calls
    if message.role == "system" and not traits.system_role:
        yield Message("user", message.content)
    elif message.role == "tool" and traits.tool_format is None:
        yield Message("user", plain_result(message.content))
    elif message.role == "assistant" and not (message.content or calls or traits.empty_replies):
        yield replace(message, content=" ")
    elif not calls:
        yield message
    elif traits.tool_format is None:
        content = _join(message.content, *map(plain_call, calls), gap="\n")
        yield replace(message, content=content, tool_calls=())
    else:
        if message.content and not traits.text_beside_calls:
            yield replace(message, tool_calls=())
            message = Message("assistant")
        together = len(calls) if traits.parallel_calls else 1
        yield replace(message, tool_calls=calls[:together])
        yield from (Message("assistant", tool_calls=(call,)) for call in calls[together:])


def _quote_call(call: ToolCall, text: TokenText) -> ToolCall:
    arguments = text.quote(call.arguments)
    # Templates get the arguments parsed, which turns an escape such as \u003c back into "<".
    if "\\" in call.arguments and (parsed := load_object(call.arguments)) is not None:
        unescaped = json.dumps(parsed, ensure_ascii=False)
        if (quoted := text.quote(unescaped)) != unescaped:
            arguments = quoted
    return ToolCall(text.quote(call.id), text.quote(call.name), arguments)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _join(*parts: str, gap: str = "\n\n") -> str:
    return gap.join(filter(None, parts))
