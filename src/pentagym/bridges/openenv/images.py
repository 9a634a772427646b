"""Find the images in an observation: base64 pictures, MCP's blocks, and arrays of pixels."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pentagym.core.media import KINDS, MAX_PIXELS, Image, Media

_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "data:image/")  # PNG, JPEG and GIF in base64
_SCREEN = re.compile("screen|pixel|image|frame|rgb|camera", re.IGNORECASE)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SHORTEST_SIDE = 33  # a board of 32 by 32 is read as text
_BRIGHT = 64  # a board's codes and one-hot planes stay below this


def with_media(value: Any, name: str = "", shape: Any = None) -> Any:
    """The value, with a `Media` in place of each that is plainly one and can be read."""
    with suppress(ValueError):
        if found := _media(value, name, shape):
            return found
    if isinstance(value, dict):
        return {k: with_media(v, k, value.get(f"{k}_shape")) for k, v in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [with_media(item, name) for item in value]
    return value


def is_encoded(value: Any) -> bool:
    """Whether it claims to be a picture or a sound, as a damaged one does too."""
    match value:
        case str():
            return value.startswith(_STARTS) and " " not in value
        case {"type": "image" | "audio", "data": str()}:
            return True
    return False


def _media(value: Any, name: str, shape: Any) -> Media | None:
    if not is_encoded(value):
        return _screen(value, name, shape) if isinstance(value, list) else None
    if isinstance(value, str):
        return Image.from_base64(value)
    return KINDS[value["type"]].from_base64(value["data"])


def _screen(value: list[Any], name: str, shape: Any) -> Image | None:
    """Rows of pixels, or a flat list with its `shape`. Each sample is from 0 to 255."""
    nested = _shape(value)
    match shape if len(nested) == 1 else nested:
        case [int(height), int(width), *rest] if rest in ([], [1], [3], [4]):
            channels = int(rest[0]) if rest else 1
        case _:
            return None
    named = _SCREEN.search(name)
    if min(height, width) < _SHORTEST_SIDE or height * width > MAX_PIXELS:
        return None
    try:
        samples = bytes(_flat(value, nested))
    except TypeError:
        return None
    if len(samples) != math.prod((height, width, channels)):
        return None
    if not (named or (channels == 3 and max(samples) >= _BRIGHT)):
        return None
    import PIL.Image

    return Image(PIL.Image.frombytes(_MODES[channels], (width, height), samples))


def _shape(value: Any) -> list[int]:
    return [len(value), *_shape(value[0])] if isinstance(value, list) and value else []


def _flat(value: Any, shape: list[int]) -> Iterator[int]:
    if not isinstance(value, list) or len(value) != shape[0]:
        raise TypeError("The rows differ in length.")
    if len(shape) == 1:
        yield from value
    else:
        for row in value:
            yield from _flat(row, shape[1:])
