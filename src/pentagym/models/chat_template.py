"""Runs a model's chat template, and makes sure that it leaves nothing out."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pentagym.core.chat_completions import write_tool
from pentagym.core.errors import Failure, InputError, describe
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.token_text import GUARD
from pentagym.models.tool_formats import load_object

MARK = f"mark{GUARD}"
"""Stands in for a reply, to find where the template puts it. Quoted text cannot contain it."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.model: str = tokenizer.name_or_path or "This model"
        source = getattr(tokenizer, "chat_template", None)
        if not source:
            raise InputError(
                f"{self.model} has no chat template. Use an instruction-tuned model, or save a "
                "chat_template.jinja in the model's folder."
            )
        self.source: str = source if isinstance(source, str) else "".join(source.values())
        # Mistral refuses other ids. Where ids are not shown, changing them does no harm.
        self._nine_character_ids = False
        exchange = [Message("user", "?"), *call_and_result(ToolCall("c", "f", "{}"))]
        self._nine_character_ids = not self.attempt(exchange)

    def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), *, prompt: bool = True
    ) -> str:
        """The conversation as text, ending with the generation prompt if `prompt` is set."""
        try:
            text = self._tokenizer.apply_chat_template(
                self._write(messages),
                tools=[write_tool(tool) for tool in tools] or None,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is code, and can raise anything.
            raise Failure(
                f"The chat template of {self.model} refuses this conversation: {describe(error)}"
            ) from error
        return str(text)

    def attempt(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), *, prompt: bool = True
    ) -> str:
        """As `render`, but a refusal gives no text."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except Failure:
            return ""

    def shows(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> bool:
        labelled, specs, labels = label(messages, tools)
        text = self.attempt(labelled, specs)
        return all(key in text for key in labels)

    def _write(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        written = []
        unanswered: list[ToolCall] = []
        for message in messages:
            raw: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.reasoning:
                raw["reasoning_content"] = raw["thinking"] = message.reasoning
            if message.tool_calls:
                raw["tool_calls"] = [self._write_call(call) for call in message.tool_calls]
                unanswered += message.tool_calls
            if message.role == "tool":
                call = _take_call(unanswered, message.tool_call_id)
                raw |= {"tool_call_id": self._id(call.id), "name": call.name or "unknown"}
            written.append(raw)
        return written

    def _write_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = load_object(call.arguments or "{}")
        if arguments is None:  # Templates iterate over the arguments, so they must be an object.
            arguments = {"invalid_json": call.arguments}
        function = {"name": call.name or "unknown", "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, id_: str) -> str:
        if not self._nine_character_ids or (len(id_) == 9 and id_.isalnum()):
            return id_
        return hashlib.sha256(id_.encode(errors="replace")).hexdigest()[:9]


def call_and_result(*calls: ToolCall, content: str = "") -> list[Message]:
    results = [Message("tool", "result", tool_call_id=call.id) for call in calls]
    return [Message("assistant", content, calls), *results]


def label(
    messages: Sequence[Message], tools: Sequence[ToolSpec] = ()
) -> tuple[list[Message], list[ToolSpec], dict[str, str]]:
    """The conversation with a label in place of each text, and what each label stands for.

    Templates trim and escape text, so looking for the text itself would not show what is missing.
    """
    labels: dict[str, str] = {}

    def new(what: str) -> str:
        labels[key := f"Qx4label{len(labels)}e"] = what
        return key

    labelled = [
        replace(
            message,
            content=message.content and new(f"the text of a message with role {message.role}"),
            tool_calls=tuple(
                replace(call, arguments=f'{{"x": "{new("a tool call")}"}}')
                for call in message.tool_calls
            ),
        )
        for message in messages
    ]
    specs = [replace(tool, description=new(f"the tool {tool.name}")) for tool in tools]
    return labelled, specs, labels


def _take_call(unanswered: list[ToolCall], id_: str | None) -> ToolCall:
    """The call that a result answers: the latest with its id, or without one the next in line."""
    matches = [i for i, call in enumerate(unanswered) if call.id == id_]
    if matches or (unanswered and id_ is None):
        return unanswered.pop(matches[-1] if matches else 0)
    return ToolCall(id_ or "", "", "")
