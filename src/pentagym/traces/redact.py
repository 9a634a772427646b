"""Keep secrets, and on request e-mail addresses and phone numbers, out of a run folder."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from pentagym.core import jsonio
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.secrets import MASK
from pentagym.traces.spool import Spool

_NAMES = (
    r"api[_-]?key|secret(?:[_-]?(?:access[_-]?)?key)?|passw(?:or)?d|private[_-]?key|account[_-]?key"
    r"|(?:access|auth|api|refresh|session|bearer|bot|hf|github)[_-]?token|authorization|cookie"
)
_SECRET_FIELD = re.compile(rf"(?:{_NAMES})$", re.IGNORECASE)
_NAME_WORDS = ("key", "secret", "passw", "token", "authorization", "cookie")
# Without quotes, only a value with a digit in it is taken: `password = read()` is just code.
_ASSIGNED = re.compile(
    rf"""(?:{_NAMES})["']?(?:[ ]{{0,3}}[:=][ ]{{0,3}}|(?<=password)[ ]is:?[ ])
    (?: "(?![$<{{\[])((?:Bearer[ ]|Basic[ ])?(?:[^"\\\s]|\\.){{4,4096}}+)"
      | '(?![$<{{\[])([^'"\\\s]{{4,4096}}+)'
      | (?<!["'][:=])(?<!["'][:=][ ])(?=[^\s"'\\&]{{0,200}}\d)
        ([\w+/~!@\#%^*=-](?:[\w+/~!@\#$%^*=-]|\.(?=\w)){{5,4096}}+)(?![(\[]) )""",
    re.IGNORECASE | re.VERBOSE,
)
_KEYS = [
    # Each begins with plain text, which is searched for far faster than one pattern for all.
    re.compile(rf"{start}(?:(?<![^\W_]{start})|(?<=\\[nrt]{start})){rest}")
    for start, rest in {
        "sk-": r"(?=[a-z_-]{0,40}[A-Z\d])[\w-]{16,}",
        "sk_": r"(?:live_|test_)?[A-Za-z\d]{16,}",
        "rk_live_": r"\w{16,}",
        "gsk_": r"\w{20,}",
        "whsec_": r"\w{20,}",
        "A[KS]IA": r"[A-Z\d]{16}\b",
        "AIza": r"[\w-]{30,}",
        "ya29": r"\.[\w-]{20,}",
        "gh[pousr]_": r"[A-Za-z\d]{20,}",
        "github_pat_": r"\w{20,}",
        "glpat-": r"[\w-]{20,}",
        "hf_": r"[A-Za-z\d]{30,}",
        "npm_": r"[A-Za-z\d]{30,}",
        "pypi-": r"AgE[\w-]{20,}",
        "xox[abeprs]-": r"[\w-]{10,}",
        "xai-": r"[A-Za-z\d]{30,}",
        "nvapi-": r"[\w-]{30,}",
        "tvly-": r"[\w-]{20,}",
        "lsv2_": r"\w{20,}",
        "eyJ": r"(?<![_-]eyJ)[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",
    }.items()
]
_IN_CONTEXT = [
    re.compile(r"Bearer ((?=[\w.~+/-]{0,200}[\dA-Z])[\w.~+/-]{16,}=*)"),
    re.compile(r"ization[\"']?: ?[\"']?(?:Basic|Token|[Bb]earer) ([\w.~+/-]{8,}=*)"),
    re.compile(r"://[^\s:/@\"']{0,100}:([^\s/@\"']{1,200})@"),
    re.compile(r"PRIVATE KEY(?: BLOCK)?-----((?:[\w\s+/=:,\\]|-(?!--)){32,}+)"),
]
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
_ESCAPED_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


def mask_secrets(text: str, found: Counter[str] | None = None) -> str:
    def hide(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        if found is not None and match.string[start:end] != MASK:
            found["secrets"] += 1
        return match.string[match.start() : start] + MASK + match.string[end : match.end()]

    if len(text) < 10:
        return text
    for pattern in (*_KEYS, *_IN_CONTEXT):
        text = pattern.sub(hide, text)
    lower = text.lower()
    return _ASSIGNED.sub(hide, text) if any(word in lower for word in _NAME_WORDS) else text


def blank_contacts(text: str) -> str:
    """Text that is the same before and after its addresses and phone numbers are masked."""
    return _PHONE.sub("#", _EMAIL.sub("@", text))


class Masker:
    """An address or a number gets the same stand-in throughout, so tool arguments still match.

    Stand-ins are numbered in order. A hash could be undone by trying every phone number.
    """

    def __init__(self, spool: Spool, *, secrets: bool, contacts: bool) -> None:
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
        if message.role == "system":  # long, and mostly the same as the last
            if message.content not in self._system:
                self._system = {message.content: self.text(message.content)}
            return replace(message, content=self._system[message.content])
        content, reasoning = self.text(message.content), self.text(message.reasoning)
        calls = tuple(ToolCall(c.id, c.name, self.text(c.arguments)) for c in message.tool_calls)
        return Message(message.role, content, calls, message.tool_call_id, reasoning)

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
        if isinstance(value, str) and value and self._secrets and _SECRET_FIELD.search(key):
            self.found["secrets"] += 1
            return MASK
        return self.text(value) if isinstance(value, str) else value

    def text(self, text: str) -> str:
        if text and self._secrets:
            text = self._mask_secrets(text)
        return self._mask_contacts(text) if text and self._contacts else text

    def _mask_secrets(self, text: str) -> str:
        return mask_secrets(_inside_json(text, self._mask_secrets), self.found)

    def _mask_contacts(self, text: str) -> str:
        return _inside_json(text, self._mask_contacts, self._replace_contacts)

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


def _inside_json(text: str, inner: Callable[[str], str], outer: Callable[[str], str] = str) -> str:
    """Apply `inner` to what each JSON string with escapes means, and `outer` to the rest.

    Otherwise the n of an escaped line break would pass for the start of the next word.
    """
    if "\\" not in text:
        return outer(text)
    parts, done = [], 0
    for match in _ESCAPED_STRING.finditer(text):
        try:
            meant = jsonio.loads(match[0]) if "\\" in match[0] else None
        except ValueError:
            meant = None
        if meant is not None:
            masked = inner(meant)
            written = match[0] if masked == meant else json.dumps(masked, ensure_ascii=False)
            parts += [outer(text[done : match.start()]), written]
            done = match.end()
    return "".join([*parts, outer(text[done:])])
