"""A model with scripted replies, for testing an environment without a real one."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pentagym.core.dialects.base import arguments_text
from pentagym.core.errors import InputError, ModelFailure
from pentagym.core.media import KINDS
from pentagym.core.messages import Message, ToolCall
from pentagym.models.controls import emulate_controls
from pentagym.models.protocols import ChatModel, Completion, Request
from pentagym.system import threads

Call = Mapping[str, Any]
Reply = str | Call | Sequence[Call] | Message


class ScriptedModel(ChatModel):
    """Stands in for a real model in tests.

    `script` is a list of replies, one for each turn of a conversation, or a function that takes
    the messages so far and returns the next reply. A reply is text, a tool call such as
    `{"name": "add", "arguments": {"a": 1, "b": 2}}`, or a list of such calls.
    Assistant messages in a task's prompt count as turns.
    """

    script: Sequence[Reply] | Callable[[list[Message]], Any] = ()

    def __init__(self, script: str | Sequence[Reply] | Callable[[list[Message]], Any]) -> None:
        self.script = [script] if isinstance(script, str) else script
        if not callable(self.script):
            _check(self.script)

    def describe(self) -> dict[str, str]:
        return {"model": "scripted"}

    async def complete(self, request: Request) -> Completion:
        return await emulate_controls(request, self._sample, media=KINDS, remote=True)

    async def close(self) -> None:
        """There is nothing to release."""

    async def _sample(self, request: Request) -> Completion:
        messages = list(request.messages)
        turn = sum(message.role == "assistant" for message in messages)
        if callable(self.script):
            reply = await threads.call(self.script, messages)
        elif turn < len(self.script):
            await asyncio.sleep(0)  # as a real model does, let other rollouts and time limits run
            reply = self.script[turn]
        else:
            raise ModelFailure(
                f"The script has no reply for turn {turn + 1}. Every assistant message so far "
                "counts as a turn, those in the prompt too."
            )
        return Completion(_message(reply, turn), model="scripted")


def _check(script: object) -> None:
    if not isinstance(script, Sequence):
        raise InputError(f"A script must be a list of replies or a function, not {script!r:.80}.")
    for turn, reply in enumerate(script):
        try:
            _message(reply, turn)
        except ModelFailure as error:
            raise InputError(str(error)) from None


def _message(reply: Any, turn: int) -> Message:
    if isinstance(reply, str):
        return Message("assistant", reply)
    if isinstance(reply, Message):
        return reply
    calls = reply if isinstance(reply, list | tuple) else [reply]
    if not all(map(_is_call, calls)):
        raise ModelFailure(
            f"The script's reply for turn {turn + 1} is {reply!r:.80}. A reply is text, a call "
            'such as {"name": "add", "arguments": {"a": 1}}, or a list of calls.'
        )
    tool_calls = (
        ToolCall(f"call_{turn}_{index}", call["name"], arguments_text(call.get("arguments", {})))
        for index, call in enumerate(calls)
    )
    return Message("assistant", tool_calls=tuple(tool_calls))


def _is_call(call: object) -> bool:
    """Arguments under another key, such as `args`, would be dropped silently."""
    return isinstance(call, Mapping) and "name" in call and ("arguments" in call or len(call) == 1)
