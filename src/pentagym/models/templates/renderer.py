"""Messages to prompt ids, and sampled ids to a reply, for any chat template."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

from pentagym.core.errors import Failure, InputError
from pentagym.core.media import Image
from pentagym.core.messages import Message, ToolCall, ToolSpec, unsupported_media
from pentagym.models.controls import Unsupported
from pentagym.models.templates.chat_template import (
    MARK,
    TOOLS,
    USER,
    ChatTemplate,
    call_and_result,
    label,
)
from pentagym.models.templates.dropped_system import dropped_system, without_system
from pentagym.models.templates.images import ImageLayouts, PromptImage, marked
from pentagym.models.templates.replies import (
    call_tokens,
    give_ids,
    plain_call,
    plain_instructions,
    plain_result,
    read_declared,
    reply_body,
)
from pentagym.models.templates.syntax.calls import HERMES
from pentagym.models.templates.syntax.markup import find_first
from pentagym.models.templates.syntax.values import load_object
from pentagym.models.templates.token_text import TokenText
from pentagym.models.templates.traits import Traits, find_traits

PROMPT_END_IDS = 64
"""More than any generation prompt takes. It may open the reply, as with <think>."""

_RECENT_MESSAGES = 8
IDS_ONLY = "an inference server, Tinker or another trainer's sampler is sent only token ids"


class Renderer:
    """Raises InputError if the tokenizer's chat template can never be used.

    `images` is the model's image processor, or says why the model takes no images.
    """

    def __init__(
        self,
        tokenizer: Any,
        extra_stop_ids: Iterable[int] = (),
        images: ImageLayouts | str = IDS_ONLY,
    ) -> None:
        self.tokenizer, self.images = tokenizer, images
        self._template = ChatTemplate(tokenizer)
        self._text = TokenText(tokenizer, self._template.prelude + self._template.source)
        self.eos_ids = {id_ for id_ in (tokenizer.eos_token_id, *extra_stop_ids) if id_ is not None}
        self.dropped_system = dropped_system(tokenizer)
        self.traits = find_traits(self._template, self._text, self.eos_ids)
        self.stop_ids: frozenset[int] = self.traits.stop_ids
        self._stops = self._text.spellings(self.stop_ids)
        self._call_tokens = call_tokens(t.content for t in tokenizer.added_tokens_decoder.values())
        # The samples of one task arrive close together, so a small cache is enough.
        self._cached_prompt = lru_cache(maxsize=64)(self._prompt)

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> list[int]:
        """A whole conversation and the generation prompt. Raises Failure rather than omit any."""
        specs = json.dumps([(t.name, t.description, t.parameters) for t in tools], default=str)
        return list(self._cached_prompt(tuple(messages), specs))

    def continuation_ids(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], known: int, last_id: int
    ) -> list[int]:
        """What follows the ids of the first `known` messages: a reply that ended on `last_id`.

        The template renders the new messages after a stand-in for that reply, and what comes up to
        the stand-in is thrown away. So it does not matter how the template rewrites the past.
        """
        past = messages[:known]
        self.check_media(added := messages[known:])
        numbered = any(message.media for message in added)  # a template may count earlier images
        if known > 2 * _RECENT_MESSAGES and not numbered and self._ignores_distant_past:
            past = _without_middle(past)
        text = self._continuation(past, added, tools)
        return self._encode(text, added, partial(self._close_turn, last_id=last_id))

    def check_media(self, messages: Sequence[Message]) -> None:
        """Raises Unsupported for what the model cannot be shown. It decodes the new images."""
        model, text_only = self._template.model, isinstance(self.images, str)
        if what := unsupported_media(messages, () if text_only else ("image",)):
            why = f": {self.images}" if text_only and what == Image.noun else ""
            raise Unsupported(f"{model} cannot take {what}{why}")
        self._shown(messages)

    def reply_ids(
        self, reply: Message, tools: Sequence[ToolSpec] = (), prompt_ids: Sequence[int] = ()
    ) -> list[int]:
        """What the model would have to sample to give this reply, its stop id included.

        Only the end of `prompt_ids` matters, which may open or close the reasoning. Without them,
        the reply is to a user's message.
        """
        if reply.media:
            raise Unsupported(f"a model's reply cannot hold {reply.media[0].item.noun}")
        _, specs = self._prepare([], tools)
        prompt_end = self.prompt_end(prompt_ids)
        reply = _quote_message(reply, self._text)
        if not self.traits.thinks or self.traits.reasoning.is_closed(prompt_end):
            reply = replace(reply, reasoning="")
        text = self._as_template_writes(reply, specs, prompt_end)
        if text is None:
            text = self.traits.reasoning.block(reply.reasoning, prompt_end)
            text += self._body(replace(reply, reasoning=""), specs)
        ids = self._encode_midway(text)
        ends = (at for at, id_ in enumerate(ids) if id_ in self.stop_ids)
        end = next(ends, len(ids))
        if reply.tool_calls and self.traits.tool_format:
            return [*ids[:end], self.traits.call_end_id]
        return [*ids, self.traits.end_id][: end + 1]  # Some templates leave the last reply open.

    def prompt_end(self, prompt_ids: Sequence[int] = ()) -> str:
        """The last of a prompt's text. By default, the prompt ends with a user's message."""
        return self._text.decode(prompt_ids[-PROMPT_END_IDS:]) if prompt_ids else self._usual_prompt

    def parse(
        self,
        ids: Sequence[int],
        prompt_ids: Sequence[int],
        messages: Sequence[Message] = (),
        tools: Sequence[ToolSpec] = (),
        *,
        cut: bool = False,
    ) -> Message:
        """The reply to `messages` that sampled ids spell. `cut` says that a limit ended it."""
        awaits_result = bool(tools and ids) and not cut and self._ends_only_calls(ids[-1])
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        prompt_end = self._text.decode(prompt_ids[-PROMPT_END_IDS:])
        reply = self._read(self._text.decode(ids), prompt_end, () if cut else tools)
        if awaits_result and not reply.tool_calls:
            reply = replace(reply, content="", tool_calls=(ToolCall("", "", reply.content),))
        if not reply.tool_calls:
            return reply
        return replace(reply, tool_calls=give_ids(reply.tool_calls, messages))

    def decode(self, ids: Sequence[int]) -> str:
        return self._text.decode(ids)

    @cached_property
    def _usual_prompt(self) -> str:
        return self._template.render([USER]).partition(USER.content)[2]

    def _ends_only_calls(self, id_: int) -> bool:
        """As gpt-oss's <|call|> and GLM's <|observation|> do."""
        if id_ != self.traits.call_end_id or id_ == self.traits.end_id:
            return False
        return self._text.controls.get(id_, "") not in self.traits.closing

    def _read(self, text: str, prompt_end: str, tools: Sequence[ToolSpec]) -> Message:
        """With no tools on offer, nothing is a call."""
        if self.traits.tool_format == "declared":
            return read_declared(self.tokenizer, text, prompt_end, tools)
        markup = self.traits.reasoning
        if self.traits.thinks:
            text = markup.with_opening(text, prompt_end)
        reasoning, content = markup.split(text, prompt_end)
        calls: list[ToolCall] = []
        if tools:
            content, calls = (self.traits.calls or HERMES).read(content, tools)
            unclosed = markup.closing.strip() not in text
            if reasoning and unclosed and self.traits.calls and not (content or calls):
                # Models may go from reasoning straight to a call.
                reasoning, calls = self.traits.calls.read(reasoning, tools)
            if not calls and (start := find_first(content, self._call_tokens)) is not None:
                content, calls = content[:start].strip(), [ToolCall("", "", content[start:])]
        return Message("assistant", content, tuple(calls), reasoning=reasoning)

    def _as_template_writes(
        self, reply: Message, tools: Sequence[ToolSpec], prompt_end: str
    ) -> str | None:
        """None where that cannot follow this prompt, or has lost a part of the reply."""
        markup = self.traits.reasoning
        if markup.unwritten or (reply.content and reply.tool_calls and self.traits.moves_text):
            return None
        whole, prompt = self._template.reply_and_prompt(_fit([reply], self.traits), tools)
        if not whole.startswith(prompt) or markup.is_open(prompt) != markup.is_open(prompt_end):
            return None
        text = whole[len(prompt) :]
        if not markup.opening and not self.traits.calls:
            return text
        read = self._read(text[: find_first(text, self._stops)], prompt_end, TOOLS)
        closed = not markup.is_open(prompt) or markup.closing.strip() in text
        shapes = [(bool(each.reasoning), len(each.tool_calls)) for each in (read, reply)]
        return text if closed and shapes[0] == shapes[1] else None

    def _body(self, reply: Message, tools: Sequence[ToolSpec]) -> str:
        markup, before = self.traits.reasoning, ""
        if reply.content and reply.tool_calls and self.traits.moves_text:
            before, reply = markup.before_calls(reply.content), replace(reply, content="")
        body = before + reply_body(self._template, markup, _fit([reply], self.traits), tools)
        if markup.unwritten:
            return markup.text_opening + body[: find_first(body, self._stops)] + markup.text_closing
        return body

    def _continuation(
        self, known: Sequence[Message], added: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> str:
        reply = self._stand_in(known[-1])
        past, tools = self._prepare([_elide(m) for m in known[:-1]], tools)
        new = _fit([_quote_message(m, self._text) for m in added], self.traits)
        labelled, _, labels = label(new)
        self._check(self._after(past, reply, labelled, tools), labels)
        return self._after(past, reply, new, tools)

    @cached_property
    def _ignores_distant_past(self) -> bool:
        """Most templates do, so a turn costs the same however late it comes. Some number calls."""
        tools, chat = [ToolSpec("f", "Do.", {"type": "object", "properties": {}})], []
        for at in range(_RECENT_MESSAGES):
            call = call_and_result(ToolCall(f"call{at:05d}", "f", "{}"))
            chat += [Message("user", "?"), *call, Message("assistant", "!")]
        try:
            return all(
                self._continuation(chat[:known], chat[known : known + 1], tools)
                == self._continuation(_without_middle(chat[:known]), chat[known : known + 1], tools)
                for known in (len(chat) - 4, len(chat) - 2)
            )
        except Failure:
            return False

    def _prompt(self, messages: tuple[Message, ...], specs: str) -> list[int]:
        self.check_media(messages)
        fitted, tools = self._prepare(messages, [ToolSpec(*spec) for spec in json.loads(specs)])
        labelled, labelled_tools, labels = label(fitted, tools)
        self._check(self._template.render(labelled, labelled_tools), labels)
        return self._encode(self._template.render(fitted, tools), messages, self._text.encode)

    def _shown(self, messages: Sequence[Message]) -> list[PromptImage]:
        if isinstance(self.images, str):
            return []
        try:
            return [self.images.show(image) for message in messages for image in message.images]
        except ValueError as error:
            raise Unsupported(f"{self._template.model} cannot be shown this: {error}") from None

    def _encode(
        self, text: str, messages: Sequence[Message], encode: Callable[[str], list[int]]
    ) -> list[int]:
        """The template wrote one placeholder for each image, and the processor expands it."""
        if isinstance(self.images, str) or not any(message.media for message in messages):
            return encode(text)
        shown = self._shown(_fit(messages, self.traits))  # which may reorder results
        first, *rest = text.split(self.decode([placeholder := self.images.placeholder]))
        pairs = zip(shown, rest, strict=False)
        ids = encode(first + "".join(each.layout.text + after for each, after in pairs))
        positions = sum(each.layout.positions for each in shown)
        if len(rest) != len(shown) or ids.count(placeholder) != positions:
            raise Unsupported(
                f"the chat template of {self._template.model} does not show each image of this "
                "conversation"
            )
        return marked(ids, placeholder, shown)

    def _prepare(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> tuple[list[Message], list[ToolSpec]]:
        messages = without_system(messages, self.dropped_system)
        quoted = [_quote_message(message, self._text) for message in messages]
        specs = [_quote_tool(tool, self._text) for tool in tools]
        if not specs or self.traits.tool_format:
            return _fit(quoted, self.traits), specs
        if self.traits.unreadable_tools:
            raise InputError(
                f"{self._template.model} has a tool format that Pentagym cannot read, so it cannot "
                "be given tools here. Use another model, or evaluate this one through its "
                "server's chat API."
            )
        return _fit(_add_instructions(quoted, specs), self.traits), []

    def _check(self, text: str, labels: dict[str, str]) -> None:
        for key, what in labels.items():
            if key not in text:
                raise Failure(
                    f"The chat template of {self._template.model} would leave {what} out of this "
                    "conversation's prompt."
                )

    def _stand_in(self, reply: Message) -> Message:
        if not reply.tool_calls or self.traits.tool_format is None:
            return Message("assistant", MARK)
        # Results are rendered with the names and ids of their calls, so those have to be real.
        *others, last = _quote_message(_elide(reply), self._text).tool_calls
        marked = replace(last, arguments=json.dumps({"x": MARK}))
        return Message("assistant", tool_calls=(*others, marked))

    def _after(
        self, past: list[Message], reply: Message, new: list[Message], tools: Sequence[ToolSpec]
    ) -> str:
        """The template's text from the end of the reply's own text."""
        whole = self._template.render([*past, *_fit([reply], self.traits), *new], tools)
        _, found, after = whole.partition(MARK)
        start = find_first(after, self._stops) if reply.tool_calls else 0
        if not found or start is None:
            raise Failure(
                f"The chat template of {self._template.model} does not show where the last reply "
                "ends, so this conversation cannot be continued."
            )
        return after[start:]

    def _encode_midway(self, text: str) -> list[int]:
        anchor = min(self.stop_ids & self._text.controls.keys(), default=None)
        return self._text.encode(text) if anchor is None else self._text.encode_after(anchor, text)

    def _close_turn(self, after: str, last_id: int) -> list[int]:
        """Encode `after`, without the end of turn if the model has written that itself."""
        controls, closing = self._text.controls, self.traits.closing
        if last_id not in self.stop_ids or last_id not in controls:
            return self._encode_midway(after)
        stop = controls[last_id]
        # Llama's <|eom_id|> ends a turn as well as <|eot_id|> does. A bare end of text does not.
        ends_turn = last_id == self.traits.end_id or stop in closing + self._template.source
        written = closing if ends_turn and closing and after.startswith(closing) else stop
        return self._text.encode_after(last_id, after.removeprefix(written))


def _without_middle(messages: Sequence[Message]) -> list[Message]:
    """The opening and the latest messages. The cut is between replies, so roles still alternate."""
    replies = (at for at, message in enumerate(messages) if message.role == "assistant")
    first = next(replies)
    recent = range(len(messages) - _RECENT_MESSAGES, first, -1)
    resumed = next((at for at in recent if messages[at].role == "assistant"), first)
    return [*messages[:first], *messages[resumed:]]


def _elide(message: Message) -> Message:
    """Keep only the shape of the past, so that nothing a model wrote can upset the template."""
    if message.role == "system":  # Some templates repeat it beside the latest question.
        return message
    calls = tuple(replace(call, arguments="{}") for call in message.tool_calls)
    elided = Message(message.role, "" if calls else "...", calls, message.tool_call_id)
    return elided.with_parts([*message.images, elided.content]) if message.media else elided


def _quote_message(message: Message, text: TokenText) -> Message:
    # The system prompt and the model may mean a tag such as <think>. Users and tools only cite it.
    quote = partial(text.quote, keep_tags=message.role in ("system", "assistant"))
    quoted = Message(
        message.role,
        quote(message.content),
        tuple(_quote_call(call, text) for call in message.tool_calls),
        message.tool_call_id and text.quote(message.tool_call_id),
        quote(message.reasoning),
    )
    return quoted.with_parts(message.map_text(quote).parts) if message.media else quoted


def _quote_tool(tool: ToolSpec, text: TokenText) -> ToolSpec:
    return ToolSpec(*_map_strings([tool.name, tool.description, tool.parameters], text.quote))


def _add_instructions(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
    """Describe the plain tool format in the system message."""
    instructions = plain_instructions(tools)
    if messages and messages[0].role == "system":
        return [_joined("system", messages[0], Message("", instructions)), *messages[1:]]
    return [Message("system", instructions), *messages]


def _fit(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """Rewrite the messages to use only the roles and fields that the template has."""
    fitted: list[Message] = []
    previous = Message("")
    for message in messages:
        parts = list(_fit_message(message, traits))
        recast = parts[0].role != message.role or (fitted and fitted[-1].role != previous.role)
        # Many templates insist that roles alternate, so what became a user message joins one.
        if recast and fitted and fitted[-1].role == parts[0].role == "user":
            separator = "\n" if previous.role == message.role == "tool" else "\n\n"
            fitted[-1] = _joined("user", fitted[-1], parts[0], separator)
        else:
            fitted += parts
        previous = message
    return _results_after_calls(fitted) if traits.results_follow_calls else fitted


def _results_after_calls(messages: Sequence[Message]) -> list[Message]:
    ordered: list[Message] = []
    for message in messages:
        ids = ([call.id for call in earlier.tool_calls] for earlier in ordered)
        after = [at for at, made in enumerate(ids, 1) if message.tool_call_id in made]
        ordered.insert(after[-1] if after else len(ordered), message)
    return ordered


def _fit_message(message: Message, traits: Traits) -> Iterator[Message]:
    calls = message.tool_calls
    if message.role == "system" and not traits.system_role:
        yield Message("user", message.content, media=message.media)
    elif message.role == "tool" and traits.tool_format is None:
        yield plain_result(message)
    elif message.role == "assistant" and not (message.parts or calls or traits.empty_replies):
        yield replace(message, content=" ")
    elif not calls:
        yield message
    elif traits.tool_format is None:
        content = _join(message.content, *map(plain_call, calls), separator="\n")
        yield replace(message, content=content, tool_calls=())
    else:
        if message.parts and not traits.text_beside_calls:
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


def _joined(role: str, first: Message, second: Message, separator: str = "\n\n") -> Message:
    between = separator if first.parts and second.parts else ""
    return Message(role).with_parts([*first.parts, between, *second.parts], between="")


def _join(*parts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, parts))
