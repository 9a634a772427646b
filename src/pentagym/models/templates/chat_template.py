"""Run a model's chat template."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pentagym.core.dialects.chat import write_tool
from pentagym.core.errors import Failure, InputError, describe
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.templates import preludes
from pentagym.models.templates.syntax.values import load_object
from pentagym.models.templates.token_text import GUARD
from pentagym.models.templates.trained import trained_as_plain, trained_without_record

MARK = f"mark{GUARD}"
"""Stands in for a reply, to find where the template puts it. Quoted text cannot contain it."""

OWN_START = "{#- The model's own template begins. #}{{- '' }}"
OWN_END = "{{ '' }}{#- The model's own template ends. #}"
"""Around the model's own template, in the one that `serving` saves with a trained model."""

USER = Message("user", "Qx4question")
_ARGUMENT = {"type": "string", "description": "Any text."}
_SCHEMA = {"type": "object", "properties": {"x": _ARGUMENT}, "required": ["x"]}
TOOLS = (ToolSpec("probe", "A tool.", _SCHEMA),)
CALL = ToolCall("call00000", "probe", json.dumps({"x": MARK}))


def own_template(tokenizer: Any) -> Any:
    """The template that the model had before any training here: text, or a dict of them."""
    source = getattr(tokenizer, "chat_template", None)
    if isinstance(source, str) and OWN_START in source and OWN_END in source:
        own = source.partition(OWN_START)[2].rpartition(OWN_END)[0]
        return own + "\n" if own.endswith("\n") else own  # Jinja drops a last newline
    return source


class ChatTemplate:
    def __init__(self, tokenizer: Any, *, as_saved: bool = False) -> None:
        """Runs the model's own template, or with `as_saved` the one that a server would."""
        self.tokenizer = tokenizer
        self.model: str = tokenizer.name_or_path or "This model"
        source = tokenizer.chat_template if as_saved else own_template(tokenizer)
        if not source:
            raise InputError(
                f"{self.model} has no chat template. Use an instruction-tuned model, or save a "
                "chat_template.jinja in the model's folder."
            )
        self.source: str = source if isinstance(source, str) else "".join(source.values())
        self._sources: dict[str, str] = {"default": source} if isinstance(source, str) else source
        self.prelude = ""
        """Jinja that runs first."""
        # Mistral refuses other ids. Where ids are not shown, changing them does no harm.
        self._nine_character_ids = False
        if not as_saved and not (trained_as_plain(tokenizer) or trained_without_record(tokenizer)):
            self._choose_prelude()
        exchange = [Message("user", "?"), *call_and_result(ToolCall("c", "f", "{}"))]
        self._nine_character_ids = not self.attempt(exchange)

    def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), *, prompt: bool = True
    ) -> str:
        """The conversation as text, ending with the generation prompt if `prompt` is set."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        try:
            text = self.tokenizer.apply_chat_template(
                self._write(messages),
                tools=[write_tool(tool) for tool in tools] or None,
                chat_template=self.prelude + self._sources[name],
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
        """As `render`, but return no text if the template refuses."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except Failure:
            return ""

    def reply_and_prompt(
        self, reply: Sequence[Message], tools: Sequence[ToolSpec] = ()
    ) -> tuple[str, str]:
        """What follows a question's text: with this reply, and with the generation prompt."""
        answered = self.render([USER, *reply], tools, prompt=False)
        asked = self.render([USER], tools)
        return answered.partition(USER.content)[2], asked.partition(USER.content)[2]

    def shows(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> bool:
        """Whether the template renders every message, call and tool."""
        labelled, specs, labels = label(messages, tools)
        text = self.attempt(labelled, specs)
        return all(key in text for key in labels)

    def _choose_prelude(self) -> None:
        tokens = {token.content for token in self.tokenizer.added_tokens_decoder.values()}
        for prelude in preludes.candidates(self.source, tokens):
            self.prelude = prelude
            if MARK in self.attempt([USER, *call_and_result(CALL)], TOOLS):
                return
        self.prelude = ""

    def _write(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        written = []
        unanswered: list[ToolCall] = []
        for message in messages:
            raw: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.media:
                raw["content"] = [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
                    for part in message.parts
                ]
            if message.reasoning:
                raw["reasoning_content"] = raw["thinking"] = raw["reasoning"] = message.reasoning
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

    def with_labels(message: Message) -> Message:
        what = f"the text of a message with role {message.role}"
        return message.map_text(lambda text: text and new(what))

    labelled = [
        replace(
            with_labels(message),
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
