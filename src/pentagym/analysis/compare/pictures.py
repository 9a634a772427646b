"""The images in a report, which is one file and loads nothing."""

import io
from collections.abc import Iterator
from typing import Self

from pentagym.core.errors import InputError
from pentagym.core.media import Image

_SIDE = 640


class Illustrated(str):
    """A message's text, which names its images. Only the HTML report shows them."""

    images: tuple[Image, ...] = ()

    @classmethod
    def of(cls, text: str, images: tuple[Image, ...]) -> Self:
        made = cls(text)
        made.images = images
        return made


def thumbnails(text: str) -> Iterator[tuple[str, str]]:
    """For each of its images: a small copy as a data URL and its label, or else only why not."""
    for image in text.images if isinstance(text, Illustrated) else ():
        try:
            pixels = image.pil()
        except (ValueError, InputError) as error:
            yield "", f"Not shown: {error}"
            continue
        pixels.thumbnail((_SIDE, _SIDE))
        pixels.save(small := io.BytesIO(), "JPEG", quality=85)
        yield Image(small.getvalue()).to_url(), image.label
