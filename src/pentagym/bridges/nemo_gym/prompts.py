"""A conversation as Gym's `vllm_model` gives it to the model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from pentagym.bridges.nemo_gym.transcript import THINKING
from pentagym.core.dialects import base, chat, responses
from pentagym.core.dialects.base import Controls, Json
from pentagym.core.messages import Message


def read_messages(request: Json) -> list[Message]:
    """A request's `instructions` and `input`. Raises ValueError."""
    if isinstance(text := request.get("input"), str):
        messages = [Message("user", text)]
    else:
        messages = _with_runs_joined(map(_read, base.objects(request, "input")), shortest=1)
    if instructions := base.optional(request, "instructions", str):
        leading = list(takewhile(lambda message: message.role == "system", messages))
        texts = [instructions, *(message.content for message in leading)]
        messages[: len(leading)] = [Message("system", "\n\n".join(texts))]
    return messages


def as_sent(controls: Controls) -> Controls:
    """No tool is strict, which would have a server repair the calls that are to be graded."""
    hints = dict(controls.hints)
    reasoning = base.optional(hints.get(responses.NAME, {}), "reasoning", dict) or {}
    if effort := reasoning.get("effort"):
        hints[chat.NAME] = hints.get(chat.NAME, {}) | {"reasoning_effort": effort}
    return replace(controls, strict_tools=frozenset(), hints=hints)


def with_replies_joined(messages: Sequence[Message]) -> list[Message]:
    """Replies with nothing between them are one message. A lone one is kept, with its tokens."""
    return _with_runs_joined(messages, shortest=2)


def since_last_reply(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Once replies are joined, a turn's inputs may repeat the conversation. These are the new."""
    return tuple(takewhile(lambda message: not _is_reply(message), reversed(messages)))[::-1]


def _read(item: Json) -> Message:
    """In Gym, reasoning is in the summary, and calls may also be written as in the chat API."""
    if item.get("type") == "reasoning":
        texts = (base.required(each, "text", str) for each in base.objects(item, "summary"))
        return Message("assistant", _tagged(texts))
    message = responses.read_item(item)
    if item.get("tool_calls"):
        return replace(message, tool_calls=chat.read_message(item | {"content": ""}).tool_calls)
    return message


def _with_runs_joined(messages: Iterable[Message], shortest: int) -> list[Message]:
    sent: list[Message] = []
    for is_reply, group in groupby(messages, _is_reply):
        run = list(group)
        sent += [_joined(run)] if is_reply and len(run) >= shortest else run
    return sent


def _joined(parts: Sequence[Message]) -> Message:
    """Gym keeps only the first piece of reasoning."""
    if any(part.media for part in parts):
        raise ValueError("an assistant's message can hold only text")
    text = "".join(_tagged([part.reasoning]) + part.content for part in parts)
    calls = tuple(call for part in parts for call in part.tool_calls)
    reasoning = next(filter(None, THINKING.findall(text)), "")
    return Message("assistant", THINKING.sub("", text), calls, reasoning=reasoning)


def _tagged(thoughts: Iterable[str]) -> str:
    return "".join(f"<think>{text}</think>" for text in thoughts if text)


def _is_reply(message: Message) -> bool:
    return message.role == "assistant"
