"""The markup around a reply's reasoning and around its text, as a chat template writes it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from pentagym.core.errors import InputError
from pentagym.core.messages import Message
from pentagym.models.templates.arguments import argument_names, with_template_args
from pentagym.models.templates.chat_template import ChatTemplate
from pentagym.models.templates.syntax.markup import (
    TAG,
    find_first,
    pieces,
    shared_end,
    shared_start,
    without_header,
)

# Many templates leave reasoning out, so these cannot be derived from them.
_KNOWN = (
    ("<think>\n", "\n</think>\n\n"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_IN_WORDS = "Here is my thought process:\n", "\n\nHere is my response:\n"  # Granite 3.2
_WORDS_OPEN = re.compile(r"\A\s*Here(?: is|['’]s) my thought process:")
_WORDS_CLOSE = re.compile(r"Here(?: is|['’]s) my response:")
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning_effort", "high", "none"),
    ("thinking_budget", -1, 0),
)
_THOUGHT, _TEXT = "Qx4thought", "Qx4text"
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_MESSAGE_END = re.compile(r"<\|(?:end|eom)\|>\s*\Z")


@dataclass(frozen=True, slots=True)
class Reasoning:
    """`opening` reasoning `closing`, and then `text_opening` text `text_closing`."""

    opening: str = ""
    """Empty if the template knows nothing of reasoning."""
    closing: str = ""
    text_opening: str = ""
    text_closing: str = ""
    unwritten: bool = False
    """The model wraps its text and calls, but the template writes them bare, as with Hunyuan."""
    speaker: str = ""
    """A label that the template asks for before the text, where there are tools."""

    @property
    def has_channels(self) -> bool:
        """As with gpt-oss, whose reply is several messages, each with a header."""
        return "<|message|>" in self.text_opening

    def is_open(self, prompt: str) -> bool:
        return bool(self.opening) and prompt.rstrip().endswith(self.opening.strip())

    def is_closed(self, prompt: str) -> bool:
        """Whether the prompt has ended the reasoning, which is how templates turn it off."""
        closing = self.closing.strip()
        return bool(TAG.fullmatch(closing)) and prompt.rstrip().endswith(closing)

    def with_opening(self, text: str, prompt: str) -> str:
        """Models may skip the opening tag, and still close their reasoning."""
        if (self.opening, self.closing) == _IN_WORDS:  # which the model may also contract
            text, closed = _WORDS_CLOSE.subn(self.closing, text, count=1)
            text, opened = _WORDS_OPEN.subn(self.opening, text)
            return self.opening + text if closed and not opened else text
        before, closing, _ = text.partition(self.closing.strip() or "\0")
        if self.has_channels or not TAG.fullmatch(closing) or self.opening.strip() in before:
            return text
        return text if self.is_open(prompt) or self.is_closed(prompt) else self.opening + text

    def split(self, text: str, prompt: str) -> tuple[str, str]:
        """The reasoning that opens a reply, and the rest. The prompt may hold the opening tag."""
        if self.has_channels:
            return _split_channels(text)
        for tags in ((self.opening, self.closing), *_KNOWN):
            opening, closing = (tag.strip() for tag in tags)
            if opening and (text.lstrip().startswith(opening) or prompt.rstrip().endswith(opening)):
                reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
                return reasoning.strip(), self._unwrap(rest.lstrip())
        return "", self._unwrap(self.without_empty_block(text))

    def without_empty_block(self, text: str) -> str:
        """Templates mark a reply that has no reasoning with both tags, or with either."""
        if self.has_channels:
            return text
        for tag in filter(None, (self.opening.strip(), self.closing.strip())):
            if text.lstrip().startswith(tag):
                text = text.lstrip().removeprefix(tag).lstrip()
        return text

    def block(self, reasoning: str, prompt: str) -> str:
        """What a reply to this prompt begins with."""
        if self.is_open(prompt):
            return reasoning + self.closing
        always = self.unwritten and not self.is_closed(prompt)
        return self.opening + reasoning + self.closing if reasoning or always else ""

    def before_calls(self, text: str) -> str:
        if self.has_channels:
            return self.text_opening.replace("final", "commentary") + text + self.closing
        return text if self.unwritten else self.text_opening + text + self.text_closing

    def _unwrap(self, text: str) -> str:
        """A pair of the same tags inside the text is part of it, as a task may ask for them."""
        opening, closing = self.text_opening.strip(), self.text_closing.strip()
        if opened := bool(opening) and text.lstrip().startswith(opening):
            text = text.lstrip().removeprefix(opening)
        paired = bool(opening) and text.count(opening) >= text.count(closing)
        closed = text.rstrip().endswith(closing)
        if closing and ((opened and closed) or (not paired and (opened or closed))):
            before, _, after = text.rpartition(closing)
            text = before + after if opened else before
        return text.strip("\n").removeprefix(self.speaker) if self.unwritten else text


def find_reasoning(template: ChatTemplate, stops: Collection[str]) -> tuple[Reasoning, bool]:
    """The markup, and whether the model is expected to reason."""
    text, prompt = template.reply_and_prompt([Message("assistant", _TEXT)])
    header = shared_start(text, prompt)
    lead, _, tail = text[len(header) :].partition(_TEXT)
    derived = _derive(template, prompt, lead)
    known = (Reasoning(*tags) for tags in _KNOWN if _mentions(template.source, *tags))
    found = derived or next(known, Reasoning())
    if find_first(found.closing, stops) is not None:
        raise InputError(
            f"{template.model} ends its reasoning with the token that ends its turn, so Pentagym "
            "cannot tell when a reply is complete."
        )
    lead = without_header(text, prompt).partition(_TEXT)[0]
    lead, tail = found.without_empty_block(lead), tail[: find_first(tail, stops)]
    found = replace(
        found,
        text_opening=lead if lead.strip() else "",
        text_closing=tail if tail.strip() else "",
    )
    found = _with_unwritten_markup(template, found)
    return found, _thinks(template, found, shown=derived is not None)


def _with_unwritten_markup(template: ChatTemplate, found: Reasoning) -> Reasoning:
    """Granite 3 is told its markup in the system prompt. Hunyuan has only learned its own."""
    source, prompt = template.source, template.attempt([Message("user", "?")])
    if "<response></response>" in prompt:
        return replace(found, text_opening="<response>", text_closing="</response>")
    if all(words.strip() in prompt for words in _IN_WORDS):
        return Reasoning(*_IN_WORDS)
    if "</think>" in source and _mentions(source, "<|extra_0|>", "split('<answer>')"):
        tags = "<think>\n", "\n</think>\n", "<answer>\n", "\n</answer>"
        return Reasoning(*tags, unwritten=True, speaker="助手：" if "助手：" in source else "")
    return found


def _mentions(source: str, *tags: str) -> bool:
    return any(tag.strip() in source for tag in tags)


def _derive(template: ChatTemplate, prompt: str, text_lead: str) -> Reasoning | None:
    text, _ = template.reply_and_prompt([Message("assistant", _TEXT, reasoning=_THOUGHT)])
    lead, _, rest = text.partition(_THOUGHT)
    gap, found, _ = rest.partition(_TEXT)
    if not found or not (tag := TAG.search(gap)):
        return None
    closing = gap.removesuffix(shared_end(gap, text_lead).lstrip("\n"))
    if not closing.strip():  # A reply without reasoning has the closing tag too.
        closing = gap if not gap[tag.end() :].strip() else gap[: tag.end()]
    header = shared_start(lead, prompt)
    if (opening := lead[len(header) :]).strip():
        return Reasoning(opening, closing)
    if (opening := prompt[len(header) :]).strip() and closing.strip() not in opening:
        return Reasoning(opening, closing)
    if not TAG.fullmatch("".join(pieces(lead.rstrip())[-1:])):
        return None
    # The prompt has the opening, which is its shortest end that the rest does not repeat.
    ends = (lead[tag.start() :] for tag in reversed(list(TAG.finditer(lead))))
    return next((Reasoning(end, closing) for end in ends if end.strip() not in rest), None)


def _thinks(template: ChatTemplate, reasoning: Reasoning, *, shown: bool) -> bool:
    question = [Message("user", "?")]
    prompt = template.attempt(question)
    if not reasoning.opening or reasoning.is_closed(prompt):
        return False
    if reasoning.is_open(prompt):
        return True
    if reasoning.has_channels:
        return shown
    for name, *values in _SWITCHES:
        if name in template.source and name in argument_names(template.tokenizer):
            switched = (with_template_args(template.tokenizer, {name: value}) for value in values)
            on, off = (ChatTemplate(tokenizer).attempt(question) for tokenizer in switched)
            if on != off and prompt in (on, off):
                return prompt == on
    return shown or reasoning.opening.strip() in prompt


def _split_channels(text: str) -> tuple[str, str]:
    """Models order a header's parts as they like, so each call gets a header in one spelling."""
    thoughts, texts, calls = [], [], []
    for message in text.split("<|start|>"):
        header, found, body = message.partition("<|message|>")
        if not found and not re.match(r"\s*(assistant\b\s*)?(<\|channel\|>|to=|\Z)", header):
            header, body = "", header
        body = _MESSAGE_END.sub("", body)
        recipient = named[1] if (named := _RECIPIENT.search(header)) else ""
        if recipient == "self" or (not recipient and "<|channel|>analysis" in header):
            thoughts.append(body.strip())
        elif recipient in ("", "user", "commentary"):
            texts.append(body)
        elif body.startswith("<") and "<|channel|>" not in header:  # It names its tool again.
            calls.append(body)
        else:
            calls.append(f"<|start|>to={recipient.removeprefix('functions.')}<|message|>{body}")
    return "\n\n".join(thoughts), "\n\n".join(filter(None, texts)) + "".join(calls)
