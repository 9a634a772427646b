"""Keep secrets, and on request e-mail addresses and phone numbers, out of a run folder."""

import re
from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

from pentagym.core.messages import Message, Part, ToolCall, ToolSpec
from pentagym.core.secrets import MASK
from pentagym.runs.logs.targets import MEDIA
from pentagym.runs.masking import inside_json, is_secret_field, mask_secrets
from pentagym.traces.spool import Spool

_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]{1,64}@(?:[^\W_][\w-]{0,62}\.){1,8}[^\W\d_]{2,24}\b")
_PHONE = re.compile(
    r"""(?<![\w.+/-])(?:
        (?P<plain> \+\d(?:[ .()-]{0,2}\d){7,14}
          | (?:1[ .-])?(?:\(\d{3}\)[ ]?|\d{3}[ .-])\d{3}[ .-]\d{4}
          | \(?0\d{1,4}\)?(?:[ -]\d{3,8}){1,2} | 0\d(?:[ .]\d\d){4} )
        | \d{7,15} )(?![\w@]|[.-]\d)""",
    re.VERBOSE,
)
_ABOUT_PHONES = re.compile(r"(?:phone|mobile|\btel\b|\bcell\b|\bfax\b|call me)\D{0,24}$", re.I)


def blank_contacts(text: str) -> str:
    """Text that is the same before and after its addresses and phone numbers are masked."""
    return _PHONE.sub("#", _EMAIL.sub("@", text))


class Masker:
    """An address or a number gets the same stand-in throughout, so tool arguments still match.

    Stand-ins are numbered in order. A hash could be undone by trying every phone number.
    """

    def __init__(
        self, spool: Spool, *, secrets: bool, contacts: bool, drop_media: bool = False
    ) -> None:
        self._drop_media = drop_media
        self._spool, self._secrets, self._contacts = spool, secrets, contacts
        self.found: Counter[str] = Counter()
        self._system: dict[str, str] = {}
        self._tools: tuple[tuple[ToolSpec, ...], tuple[ToolSpec, ...]] = ((), ())

    def learn(self, messages: Iterable[Message]) -> None:
        """Bare digits may show themselves to be a phone number only later in a conversation."""
        found = self.found.copy()
        for message in messages if self._contacts else ():
            for text in (message.content, *(call.arguments for call in message.tool_calls)):
                self._mask_contacts(text)
        self.found = found

    def message(self, message: Message) -> Message:
        if message.media:  # which no reply has
            return message.with_parts(map(self._part, message.parts))
        if message.role == "system":  # long, and mostly the same as the last
            if message.content not in self._system:
                self._system = {message.content: self.text(message.content)}
            return replace(message, content=self._system[message.content])
        content, reasoning = self.text(message.content), self.text(message.reasoning)
        calls = tuple(ToolCall(c.id, c.name, self.text(c.arguments)) for c in message.tool_calls)
        return replace(message, content=content, tool_calls=calls, reasoning=reasoning)

    def tools(self, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        if tools != self._tools[0]:
            masked = (
                ToolSpec(t.name, self.text(t.description), self.value(t.parameters)) for t in tools
            )
            self._tools = tools, tuple(masked)
        return self._tools[1]

    def value(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {self.text(str(k)): self.value(v, str(k)) for k, v in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if self._contacts and type(value) in (str, int) and _ABOUT_PHONES.search(key):
            return self.text(f"phone {value}")[6:]
        if isinstance(value, str) and self._secrets and is_secret_field(key, value):
            self.found["secrets"] += 1
            return MASK
        return self.text(value) if isinstance(value, str) else value

    def text(self, text: str) -> str:
        if text and self._secrets:
            text = mask_secrets(text, self.found)
        return self._mask_contacts(text) if text and self._contacts else text

    def _part(self, part: Part) -> Part:
        if isinstance(part, str) or self._drop_media:
            return self.text(part) if isinstance(part, str) else MEDIA
        if part.name:
            part = copy(part)
            part.name = self.text(part.name or "")
        return part

    def _mask_contacts(self, text: str) -> str:
        return inside_json(text, self._mask_contacts, self._replace_contacts)

    def _replace_contacts(self, text: str) -> str:
        return _PHONE.sub(self._phone, _EMAIL.sub(self._email, text) if "@" in text else text)

    def _email(self, match: re.Match[str]) -> str:
        self.found["e-mail addresses"] += 1
        return f"person{self._spool.number('e-mail', match[0].lower())}@example.com"

    def _phone(self, match: re.Match[str]) -> str:
        """The last nine digits are the same however a number is written, and are replaced."""
        digits = re.sub(r"\D", "", match[0])
        key, before = digits[-9:], match.string[max(0, match.start() - 40) : match.start()]
        plain = match["plain"] and len(digits) >= 9
        if not (plain or _ABOUT_PHONES.search(before) or self._spool.known("phone", key)):
            return match[0]
        self.found["phone numbers"] += 1
        number = f"55{self._spool.number('phone', key):0{len(key) - 2}}"
        new = iter(digits[: -len(key)] + number[-len(key) :])
        return re.sub(r"\d", lambda _: next(new), match[0])
