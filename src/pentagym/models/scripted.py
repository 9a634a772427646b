"""A model that does what it is told, for testing an environment without a real one."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pentagym.core import jsonio, threads
from pentagym.core.errors import ModelFailure
from pentagym.core.messages import Message, ToolCall
from pentagym.models.protocols import Completion, Request

Call = Mapping[str, Any]
Reply = str | Call | Sequence[Call] | Message


class ScriptedModel:
    """
    `script` is a list of replies, one for each turn of a conversation, or a function that takes
    the messages so far and returns the next reply. A reply is text, a tool call such as
    `{"name": "add", "arguments": {"a": 1, "b": 2}}`, or a list of such calls.
    """

    def __init__(self, script: Sequence[Reply] | Callable[[list[Message]], Any]) -> None:
        self._script = [script] if isinstance(script, str) else script

    def describe(self) -> dict[str, str]:
        return {"model": "scripted"}

    async def complete(self, request: Request) -> Completion:
        messages = list(request.messages)
        turn = sum(message.role == "assistant" for message in messages)
        if callable(self._script):
            return Completion(_message(await threads.call(self._script, messages), turn))
        if turn >= len(self._script):
            raise ModelFailure(f"The script has no reply for turn {turn + 1}.")
        await asyncio.sleep(0)  # as any real model does, let other rollouts and time limits run
        return Completion(_message(self._script[turn], turn))

    async def close(self) -> None:
        """There is nothing to release."""


def _message(reply: Reply, turn: int) -> Message:
    if isinstance(reply, Message):
        return reply
    if isinstance(reply, str):
        return Message("assistant", reply)
    calls = [reply] if isinstance(reply, Mapping) else reply
    return Message(
        "assistant",
        tool_calls=tuple(
            ToolCall(f"call_{turn}_{index}", call["name"], _json(call.get("arguments", {})))
            for index, call in enumerate(calls)
        ),
    )


def _json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else jsonio.dumps(arguments).decode()
