"""Reads sampled text as a reply: its reasoning, its words and its tool calls."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from pentagym.core.chat_completions import write_tool
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.tool_formats import READERS, Reader

ReplyReader = Callable[[str, str, Sequence[ToolSpec]], Message]
"""Takes the sampled text, the end of the prompt and the tools on offer."""

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def reply_readers(tokenizer: Any) -> dict[str, ReplyReader]:
    """By tool format, best first: our own readers can tell one broken call from its neighbours."""
    readers: dict[str, ReplyReader] = {
        name: partial(_read_reply, read=read) for name, read in READERS.items()
    }
    if getattr(tokenizer, "response_template", None):
        readers["declared"] = partial(_read_declared, tokenizer=tokenizer)
    return readers


def give_ids(calls: Sequence[ToolCall], earlier: Sequence[Message]) -> tuple[ToolCall, ...]:
    """Ids that are new to the conversation, of nine letters and digits as Mistral demands.

    A usable id that the model wrote is kept, so that the result cites what the model can see.
    """
    taken = {call.id for message in earlier for call in message.tool_calls}
    fresh = (id_ for n in count(len(taken)) if (id_ := f"call{n:05d}") not in taken)
    named = []
    for call in calls:
        usable = len(call.id) == 9 and call.id.isalnum() and call.id not in taken
        named.append(call if usable else replace(call, id=next(fresh)))
        taken.add(named[-1].id)
    return tuple(named)


def rest_of_reasoning(reasoning: str, prompt_end: str) -> str:
    """What a reply has to begin with, if its prompt ends on a tag that opens reasoning."""
    closings = (end for start, end in _REASONING_TAGS if prompt_end.rstrip().endswith(start))
    return next((f"{reasoning}\n{closing}\n\n" for closing in closings), "")


def _read_reply(text: str, prompt_end: str, tools: Sequence[ToolSpec], read: Reader) -> Message:
    """With no tools on offer, nothing is a call."""
    reasoning, content = _split_reasoning(text, prompt_end)
    content, calls = read(content, tools) if tools else (content, [])
    return Message("assistant", content, tuple(calls), reasoning=reasoning)


def _read_declared(
    text: str, prompt_end: str, tools: Sequence[ToolSpec], tokenizer: Any
) -> Message:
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
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall("", str(function.get("name") or ""), arguments)


def _split_reasoning(text: str, prompt_end: str) -> tuple[str, str]:
    """The reasoning that opens a reply, and the rest. The prompt may hold the opening tag."""
    for opening, closing in _REASONING_TAGS:
        if text.lstrip().startswith(opening) or prompt_end.rstrip().endswith(opening):
            reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
            return reasoning.strip(), rest.lstrip()
    return "", text
