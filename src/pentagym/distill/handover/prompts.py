"""The prompts that the small model was trained on, to tell how like them a new one is.

A prompt's call type is found from its system prompt and tools, since a request at the gateway has
no span name. Its neighbours are found by TF-IDF over what the model is replying to, which needs
nothing from inside the model. An image's words are its shape and coarse colours. Only hashes of
words are kept.
"""

import json
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pentagym.core.media import Image, Media
from pentagym.core.messages import Message, ToolSpec
from pentagym.runs.logs.call_types import system_text
from pentagym.runs.logs.conversations import without_clock
from pentagym.runs.masking import mask_secrets
from pentagym.traces.redact import blank_contacts

if TYPE_CHECKING:
    from pentagym.distill.handover.neighbours import InvertedIndex, Neighbours

MAX_PROMPTS = 20_000
"""For each call type. The latest are kept."""

# Scripts without spaces go by the character.
_WORD = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]|[^\W\d_]+|\d+")
_COMPARED_CHARACTERS = 1000  # at each end of a long message
_STEM = 4
_GRID, _SHADES = 4, 4  # cells on an image's side, and shades of each primary colour
_MEDIA_LENGTH = 1000
_SLACK = 1.5


class Example(NamedTuple):
    words: Sequence[int]
    choice: int
    """A hash of what the logged reply decided."""


@dataclass
class TrainedPrompts:
    """Those of one call type."""

    fixed: frozenset[int]
    """The word pairs that every system prompt and list of tools had."""
    largest: int
    """The most word pairs that one had. Equal to the fixed ones unless the prompt is a template."""
    longest: int
    """The longest conversation, in characters."""
    examples: list[Example]
    media: bool = False
    """Whether any had an image."""

    @classmethod
    def starting_with(cls, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Self:
        return cls(_instructions(messages, tools), 0, 0, [])

    def add(self, messages: Sequence[Message], tools: Sequence[ToolSpec], choice: int) -> None:
        pairs = _instructions(messages, tools)
        self.fixed, self.largest = self.fixed & pairs, max(self.largest, len(pairs))
        self.longest = max(self.longest, _length(messages))
        self.media |= any(message.media for message in messages)
        self.examples.append(Example(_latest_words(messages), choice))
        del self.examples[:-MAX_PROMPTS]

    def describes(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> bool:
        """Whether the instructions are the trained ones, or fill in the same template."""
        pairs, varying = _instructions(messages, tools), self.largest - len(self.fixed)
        return self.fixed <= pairs and len(pairs) - len(self.fixed) <= _SLACK * varying

    def exceeded_by(self, messages: Sequence[Message]) -> bool:
        """Whether it is far longer than any of these, or has media where they had only text."""
        new_media = not self.media and any(message.media for message in messages)
        return new_media or _length(messages) > _SLACK * self.longest

    def neighbours(self, messages: Sequence[Message]) -> "Neighbours":
        return self._index.search(_latest_words(messages))

    def write(self) -> dict[str, Any]:
        examples = [[list(words), choice] for words, choice in self.examples]
        sizes = {"largest": self.largest, "longest": self.longest, "media": self.media}
        return {"fixed": sorted(self.fixed), **sizes, "examples": examples}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        examples = [Example(*example) for example in stored["examples"]]
        fixed, media = frozenset(stored["fixed"]), stored.get("media", False)
        return cls(fixed, stored["largest"], stored["longest"], examples, media)

    @cached_property
    def _index(self) -> "InvertedIndex":
        from pentagym.distill.handover.neighbours import InvertedIndex

        return InvertedIndex(self.examples)


def stable_hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def nearly(text: str, prompt: str) -> bool:
    """Whether it differs from `prompt`, but only in what `TrainedPrompts.describes` overlooks."""
    return text != prompt and _word_pairs(text) == _word_pairs(prompt)


def _words(text: str) -> list[str]:
    """Numbers are all alike, so that dates and ids do not make a prompt new."""
    return ["0" if word.isdigit() else word for word in _WORD.findall(text.casefold())]


def _latest_words(messages: Sequence[Message]) -> list[int]:
    """Of the user's last message, the last reply's tools, and the messages since that reply."""
    said = [message for message in messages if message.role != "system"] or [*messages]
    recent = list(takewhile(lambda message: message.role != "assistant", reversed(said)))
    replied = said[: len(said) - len(recent)][-1:]
    terms = {f"called {call.name}" for message in replied for call in message.tool_calls}
    for message in [*recent, *[message for message in said if message.role == "user"][-1:]]:
        seen = (term for _, item in message.media for term in _media_terms(item))
        terms.update(f"{message.role} {term}" for term in (*_terms(message.content), *seen))
    return sorted({stable_hash(term) for term in ["", *terms]})


def _terms(text: str) -> Iterable[str]:
    if len(text) > 2 * _COMPARED_CHARACTERS:
        text = f"{text[:_COMPARED_CHARACTERS]} {text[-_COMPARED_CHARACTERS:]}"
    words = _words(text)
    return [*words, *(f"{word[:_STEM]}*" for word in words), *map(" ".join, pairwise(words))]


@lru_cache(maxsize=16)
def _media_terms(media: Media) -> tuple[str, ...]:
    terms = [f"#{media.sha256}"]
    if isinstance(media, Image):
        with suppress(ValueError):  # it is remote or damaged, and the model will refuse it
            pixels = media.pil()
            terms.append(f"#shape {round(2 * math.log2(pixels.width / pixels.height))}")
            cells = pixels.resize((_GRID, _GRID), reducing_gap=2).tobytes()
            shades = [value * _SHADES // 256 for value in cells]
            terms += (f"#{at} {shades[at : at + 3]}" for at in range(0, len(shades), 3))
    return tuple(terms)


def _instructions(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> frozenset[int]:
    specs = (json.dumps([t.name, t.description, t.parameters], sort_keys=True) for t in tools)
    return _word_pairs("\n".join([system_text(messages), *sorted(specs)]))


@lru_cache(maxsize=64)
def _word_pairs(text: str) -> frozenset[int]:
    """Numbers count here, as a rule may turn on one. The logs were masked, and a request is not."""
    plain = blank_contacts(without_clock(mask_secrets(text)))
    words = ["", *_WORD.findall(plain.casefold()), ""]
    return frozenset(stable_hash(" ".join(pair)) for pair in pairwise(words))


def _length(messages: Sequence[Message]) -> int:
    calls = sum(len(call.arguments) for message in messages for call in message.tool_calls)
    return calls + sum(len(m.content) + _MEDIA_LENGTH * len(m.media) for m in messages)
