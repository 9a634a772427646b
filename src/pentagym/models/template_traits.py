"""What a chat template can do, found by rendering small conversations with it."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pentagym.core.errors import Failure, InputError
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.chat_template import MARK, ChatTemplate, call_and_result
from pentagym.models.replies import ReplyReader
from pentagym.models.token_text import TokenText
from pentagym.models.tool_formats import load_object

_USER = Message("user", "Qx4question")
_SYSTEM = Message("system", "Be brief.")
_ARGUMENT = {"type": "string", "description": "Any text."}
_SCHEMA = {"type": "object", "properties": {"x": _ARGUMENT}, "required": ["x"]}
_TOOLS = (ToolSpec("probe", "A tool.", _SCHEMA),)
_CALL = ToolCall("call00000", "probe", json.dumps({"x": MARK}))
_SECOND_CALL = ToolCall("call00001", "probe", "{}")


@dataclass(frozen=True, slots=True)
class Traits:
    stop_ids: frozenset[int]
    end_id: int
    """The one that ends an ordinary reply."""
    closing: str
    """What follows a reply's text, up to and including the end-of-turn token if there is one."""
    tool_format: str | None
    """None where the template has no format that can be read back."""
    shows_tools: bool
    system_role: bool
    parallel_calls: bool
    text_beside_calls: bool
    empty_replies: bool


def find_traits(
    template: ChatTemplate,
    text: TokenText,
    eos_ids: Collection[int],
    readers: Mapping[str, ReplyReader],
) -> Traits:
    end_ids, closing = _find_turn_end(template, text, eos_ids)
    stop_ids = frozenset([*eos_ids, *end_ids])
    if not stop_ids:
        raise InputError(f"{template.model} has no token that ends a turn.")
    shows_tools = template.shows([_USER], _TOOLS)
    stops = [text.controls[id_] for id_ in stop_ids if id_ in text.controls]
    tool_format = _find_tool_format(template, stops, readers) if shows_tools else None
    # Mistral's template shows the system message only while a user message is last.
    system_role = template.shows([_SYSTEM, _USER]) and (
        tool_format is None or template.shows([_SYSTEM, _USER, *call_and_result(_CALL)], _TOOLS)
    )
    return Traits(
        stop_ids,
        end_ids[0] if end_ids else min(stop_ids),
        closing,
        tool_format,
        shows_tools,
        system_role,
        parallel_calls=template.shows([_USER, *call_and_result(_CALL, _SECOND_CALL)], _TOOLS),
        text_beside_calls=template.shows([_USER, *call_and_result(_CALL, content="Hm.")], _TOOLS),
        empty_replies=template.shows([_USER, Message("assistant"), _USER]),
    )


def find_first(text: str, parts: Collection[str], start: int = 0) -> int | None:
    return min((at for part in parts if (at := text.find(part, start)) >= 0), default=None)


def _find_turn_end(
    template: ChatTemplate, text: TokenText, eos_ids: Collection[int]
) -> tuple[list[int], str]:
    chat = [_USER, Message("assistant", MARK)]
    try:
        continued = template.render([*chat, _USER])
    except Failure as error:
        raise InputError(str(error)) from error
    between, question, _ = continued.partition(MARK)[2].partition(_USER.content)
    if not question:
        raise InputError(f"The chat template of {template.model} leaves out plain text messages.")
    final = template.attempt(chat, prompt=False).partition(MARK)[2]
    after_last, after_earlier = (
        [id_ for id_ in text.encode(part) if id_ in text.controls] for part in (final, between)
    )
    if not after_last or not after_earlier:
        # With nothing to close it, a reply ends where the next turn opens, as with GLM.
        return (after_last or after_earlier)[:1], ""
    shared = [id_ for id_ in after_last if id_ in after_earlier]
    end = next((id_ for id_ in shared if id_ in eos_ids), after_last[0])
    token = text.controls[end if end in shared else after_earlier[0]]
    return [end], between.partition(token)[0] + token


def _find_tool_format(
    template: ChatTemplate, stops: Collection[str], readers: Mapping[str, ReplyReader]
) -> str | None:
    """The reader that gets back a call that the template wrote."""
    exchange = [_USER, *call_and_result(_CALL)]
    if not template.shows(exchange, _TOOLS):
        return None
    whole = template.render(exchange, _TOOLS)
    end = find_first(whole, stops, whole.find(MARK))
    if end is None or exchange[-1].content not in whole[end:]:
        return None
    prompt = template.render([_USER], _TOOLS)
    reply, _ = drop_shared_start(whole[:end], prompt)
    for name, read in readers.items():
        calls = [
            (call.name, load_object(call.arguments)) for call in read(reply, "", _TOOLS).tool_calls
        ]
        if calls == [(_CALL.name, {"x": MARK})]:
            return name
    return None


def drop_shared_start(text: str, prompt: str, question: str = _USER.content) -> tuple[str, str]:
    """What each has left after the question and as much of the generation prompt as they share."""
    text, prompt = (part.rpartition(question)[2] for part in (text, prompt))
    shared = prompt
    while not text.startswith(shared):
        shared = shared[: max(shared.rfind("<"), 0)]  # Whole tags: <think> is not <tool_call>.
    return text[len(shared) :], prompt[len(shared) :]
