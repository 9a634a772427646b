"""Messages and tools, free of any API's dialect."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Self, cast

from pentagym.core.media import Image, Media

Part = str | Media

_GAP = "\n\n"


class Placed(NamedTuple):
    """Media, and how many characters of its message's text come before it."""

    at: int
    item: Media


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text exactly as the model wrote it, so it may be broken."""


class ProviderData(NamedTuple):
    """What a provider wants back with its reply, such as signed or encrypted reasoning."""

    dialect: str
    written: tuple[str, ...]
    """The reply's text and calls, which the data is valid for."""
    raw: Any


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    """One of system, user, assistant and tool."""
    content: str = ""
    """The text. A blank line stands where media comes between two texts."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str = ""
    name: str | None = None
    """Who spoke, where a conversation has several users or agents."""
    provider_data: ProviderData | None = field(default=None, repr=False, compare=False)
    """Opaque. It lasts while a rollout runs, and is neither compared nor stored."""
    media: tuple[Placed, ...] = ()
    """Images, PDFs and audio, in order. Set it with `of` or `with_parts`."""

    @classmethod
    def of(cls, role: str, *parts: Part, **fields: Any) -> "Message":
        """A message of texts and images, in this order."""
        return cls(role, **fields).with_parts(parts)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The texts and media, in order. No text is empty."""
        pieces: list[Part] = []
        done = 0
        for at, item in self.media:
            if at > done:
                pieces.append(self.content[done:at])
                done = at + len(_GAP) * self.content.startswith(_GAP, at)
            pieces.append(item)
        return tuple(filter(None, (*pieces, self.content[done:])))

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(item for _, item in self.media if isinstance(item, Image))

    def with_parts(self, parts: Iterable[Part], between: str = _GAP) -> "Message":
        """With these in place of its text and media. `between` joins neighbouring texts."""
        content, gap, media = "", "", []
        for part in parts:
            if isinstance(part, Media):
                media.append(Placed(len(content), part))
                gap = _GAP if content else ""
            elif not isinstance(part, str):
                raise ValueError(f"a part must be text or an Image, not {type(part).__name__}")
            elif part:
                content, gap = content + gap + part, between
        return replace(self, content=content, media=tuple(media))

    def map_text(self, change: Callable[[str], str]) -> "Message":
        """With each text changed. Replacing `content` would leave the media in the wrong places."""
        if not self.media:
            return replace(self, content=change(self.content))
        return self.with_parts(change(p) if isinstance(p, str) else p for p in self.parts)


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON schema for the arguments object."""


def with_provider_data(reply: Message, dialect: str, raw: Any) -> Message:
    return replace(reply, provider_data=ProviderData(dialect, _written(reply), raw))


def provider_data(message: Message, dialect: str) -> Any:
    """None if it came in another dialect, or if the message has been edited since."""
    data = message.provider_data
    valid = data is not None and (data.dialect, data.written) == (dialect, _written(message))
    return data.raw if data and valid else None


def _written(reply: Message) -> tuple[str, ...]:
    return reply.content, *(text for c in reply.tool_calls for text in (c.name, c.arguments))


def joined(parts: list[Message]) -> Message:
    """Join the parts of one assistant reply into one message."""
    reply = Message(
        "assistant",
        "\n\n".join(part.content for part in parts if part.content),
        tuple(call for part in parts for call in part.tool_calls),
        reasoning="\n\n".join(part.reasoning for part in parts if part.reasoning),
    )
    if any(part.media for part in parts):
        return reply.with_parts(piece for part in parts for piece in part.parts)
    return reply


def text_with_hashes(message: Message) -> str:
    """Its text with the hash of any media in its place, for keys that tell messages apart."""
    if not message.media:
        return message.content
    return " ".join(p if isinstance(p, str) else f"[{p.kind} {p.sha256}]" for p in message.parts)


class MediaText(str):
    """Text that stands for texts and media, where code passes, compares and sorts text.

    It reads as `text_with_hashes` does, and `parts_in` gives the parts back.
    """

    parts: tuple[Part, ...] = ()

    @classmethod
    def of(cls, parts: Iterable[Part], between: str = _GAP) -> Self:
        message = Message("").with_parts(parts, between)
        made = str.__new__(cls, text_with_hashes(message))
        made.parts = message.parts if message.media else ()
        return made


def as_text(message: Message) -> str:
    """Its text, which is a `MediaText` if it has media."""
    return MediaText.of(message.parts) if message.media else message.content


def parts_in(text: str) -> tuple[Part, ...]:
    return (isinstance(text, MediaText) and text.parts) or (str(text),)


def from_text(role: str, text: str, tool_call_id: str | None = None) -> Message:
    """The reverse of `as_text`."""
    if isinstance(text, MediaText) and text.parts:
        return Message.of(role, *text.parts, tool_call_id=tool_call_id)
    return Message(role, str(text), tool_call_id=tool_call_id)


def join_texts(parts: Sequence[Part], between: str) -> str:
    """As `between.join`, but it keeps media, and that of a `MediaText`."""
    if all(type(part) is str for part in parts):
        return between.join(cast("Sequence[str]", parts))
    pieces = (parts_in(part) if isinstance(part, str) else [part] for part in parts)
    whole = MediaText.of(chain.from_iterable(pieces), between)
    return whole if whole.parts else str(whole)


def unsupported_media(
    messages: Iterable[Message], kinds: Collection[str] = (), *, remote: bool = False
) -> str | None:
    """For a refusal: the first media that is not of these kinds, such as "a PDF", or is remote."""
    for message in messages:
        for _, item in message.media:
            if item.kind not in kinds:
                return item.noun
            if item.url and not remote:
                return f"{item.noun} at a URL, which Pentagym never fetches"
    return None


def media_after_results(messages: Iterable[Message]) -> list[Message]:
    """For an API or a template whose tool results hold only text.

    The media of a run of results moves to one user message after it, and labels mark its places.
    """
    fitted: list[Message] = []
    moved: list[Part] = []
    for message in messages:
        if moved and message.role != "tool":
            fitted.append(Message.of("user", *moved))
            moved = []
        if message.role == "tool" and message.media:
            texts = []
            for part in message.parts:
                if isinstance(part, Media):
                    label = f"{part.kind} {len(moved) // 2 + 1}"
                    moved += f"[{label} of the tool results]", part
                    part = f"[{label}: see the next user message]"
                texts.append(part)
            message = message.with_parts(texts)
        fitted.append(message)
    return [*fitted, Message.of("user", *moved)] if moved else fitted


def after_reasoning(reply: str) -> str:
    """The reply without a leading reasoning block. A tag elsewhere may be a quote, or code."""
    return reply.partition("</think>")[2].strip() if reply.lstrip().startswith("<think>") else reply
