"""Images among token ids.

A prompt holds the model's own placeholder id at each of an image's positions, and that is what a
run folder stores. The token tree must tell two images apart, so it gets a key for each position
instead: a negative number, made from the image's hash and the position's index.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from pentagym.core.media import Image

_INDEX_BITS, _HASH_BITS = 16, 47  # together they fit a negative int64

MAX_POSITIONS = 1 << _INDEX_BITS


class Layout(NamedTuple):
    """How a processor writes an image of some size."""

    text: str
    """What takes the place of the chat template's one placeholder."""
    positions: int
    """The placeholders in that text."""
    columns: int | None = None
    """The width of their grid, for a model whose positions have several axes."""


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image as one model is shown it. Its keys can be looked up for as long as it is held."""

    image: Image
    layout: Layout
    first_key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return prompt_image, (self.image, self.layout)  # so that another process can look it up


class ImageLayouts(Protocol):
    @property
    def placeholder(self) -> int:
        """The id that a chat template writes once for an image."""

    def show(self, image: Image) -> PromptImage:
        """Raises ValueError for an image that the model cannot be shown."""


class Placeholder(int):
    """A placeholder id that stands for a part of an image. One that a model samples does not."""

    shown: PromptImage


_held: WeakValueDictionary[int, PromptImage] = WeakValueDictionary()


def prompt_image(image: Image, layout: Layout) -> PromptImage:
    """The same object for equal arguments, so that any holder keeps the keys valid for all."""
    digest = hashlib.sha256(f"{image.sha256} {layout}".encode()).digest()
    first_key = ~(int.from_bytes(digest) % (1 << _HASH_BITS)) << _INDEX_BITS
    return _held.setdefault(first_key, PromptImage(image, layout, first_key))


def look_up(key: int) -> tuple[PromptImage, int]:
    """A key's image, and the index of its position there."""
    index = key % MAX_POSITIONS
    return _held[key - index], index


def marked(ids: Iterable[int], placeholder: int, images: Iterable[PromptImage]) -> list[int]:
    """`ids`, whose placeholders are those of `images`, in order and no others."""
    marks: list[int] = []
    for shown in images:
        mark = Placeholder(placeholder)
        mark.shown = shown
        marks += [mark] * shown.layout.positions
    following = iter(marks)
    return [next(following) if id_ == placeholder else id_ for id_ in ids]


def images_in(ids: Sequence[int]) -> tuple[PromptImage, ...]:
    """Each distinct one."""
    if Placeholder not in set(map(type, ids)):
        return ()
    return tuple(dict.fromkeys(id_.shown for id_ in ids if isinstance(id_, Placeholder)))


def keyed(ids: Sequence[int]) -> list[int]:
    """With keys for the images' placeholders. Hold `images_in(ids)` while they are in use."""
    keys, seen = list(ids), Counter[PromptImage]()
    for at, id_ in enumerate(ids):
        if isinstance(id_, Placeholder):
            keys[at] = id_.shown.first_key + seen[id_.shown] % id_.shown.layout.positions
            seen[id_.shown] += 1
    return keys
