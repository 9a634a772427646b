"""Read the images, PDFs and audio in a task's row, and put them in its prompt.

Bad input raises ValueError. A path that is text must stay inside the folder that it starts from.
"""

import ast
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pentagym.core.media import Audio, Image, Media, Pdf, any_media, is_pillow
from pentagym.core.messages import Message, Part
from pentagym.core.task import Task
from pentagym.system.files import path_inside

TAG = "<image>"
"""Where a column's image goes in the prompt, as in LLaVA's and verl's data sets."""

_COLUMN = re.compile(r"(image|img|screenshot|audio|pdf)s?(path|url|file(name)?|base64)?s?\d*")
_FILE = re.compile(
    r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|svg|hei[cf]|avif|dcm|pdf|wav|mp3|flac|ogg|m4a|mp4)\Z",
    re.IGNORECASE,
)
_URL = re.compile(r"https?://", re.IGNORECASE)
# A data URL, or the start of a PNG, JPEG, GIF, WebP or PDF in bare base64.
_INLINE = re.compile(r"(?i:data:)|iVBORw0KGg|/9j/|R0lGOD|UklGR|JVBERi0")
_PARTS = ("image", "image_url", "input_image", "audio", "document")
_SOURCES = ("image", "image_url", "audio", "url", "path")
_PLAIN = frozenset((str, int, float, bool, type(None), list))
_HIDE = "--column media= (media='' in from_file or from_hub)"


def is_media_column(name: object) -> bool:
    return bool(_COLUMN.fullmatch(re.sub(r"[\W_]", "", str(name).lower())))


@lru_cache(maxsize=256)
def media_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(is_media_column, names))


def is_held(value: Any) -> bool:
    """Whether it is media itself, or a list of it, rather than text that may name some."""
    if type(value) in (list, tuple):
        value = value[0] if value else None
    if type(value) in _PLAIN:
        return False
    if isinstance(value, dict):  # as Hugging Face stores it
        return bool(value.get("bytes")) and value.keys() <= {"bytes", "path"}
    return isinstance(value, Media) or is_pillow(value)


def names_media(value: Any, column: str, folder: Path) -> bool:
    """Under one of the usual names. An `image` may also be a container's, or a caption."""
    if not (cells := _cells(value)):
        return False
    if not isinstance(cell := cells[0], str):
        return not isinstance(cell, int | float) and (
            not isinstance(cell, Mapping) or not cell.keys().isdisjoint(("bytes", *_SOURCES))
        )
    if _INLINE.match(cell) or _URL.match(cell) or _FILE.search(cell):
        return True
    with suppress(ValueError):
        return bool(read_cell(cell, folder))
    if ":" not in cell:
        _warn(f"The column {column!r} does not name an image file, so the model is not shown it.")
    return False


def read_column(value: Any, column: str, folder: Path) -> list[Media]:
    try:
        return [read_cell(cell, folder, column) for cell in _cells(value)]
    except ValueError as error:
        raise ValueError(
            f"in {column!r}, {error}. If the model should not see this column, use {_HIDE}."
        ) from None


def read_cell(cell: Any, folder: Path, label: str = "") -> Media:
    """`label` is a column's name or a part's type. Only it and the suffix tell a URL's kind."""
    if isinstance(cell, Mapping):
        held = (cell[key] for key in ("bytes", *_SOURCES) if cell.get(key))
        return read_cell(next(held, None), folder, label)
    if isinstance(cell, Media):
        return cell
    if isinstance(cell, bytes | Path) or (isinstance(cell, str) and _INLINE.match(cell)):
        return any_media(cell)
    if not isinstance(cell, str):
        return Image(cell)
    if not _URL.match(cell):
        return any_media(path_inside(folder, cell.replace("\\", "/")))
    hint = f"{label} {cell.partition('?')[0][-5:]}".lower()
    if re.search("pdf|document", hint):
        return Pdf.from_url(cell)
    return (Audio if re.search("audio|wav|mp3|flac|ogg", hint) else Image).from_url(cell)


def with_files(prompt: Any, folder: Path, *, has_column: bool) -> Any:
    """The prompt with the files that its parts name. A list of parts is one user message."""
    if not isinstance(prompt, list | tuple):
        return [read_cell(prompt, folder)] if is_held(prompt) else prompt
    if any(map(_is_part, prompt)) and not any(
        isinstance(p, Mapping) and "role" in p for p in prompt
    ):
        prompt = [{"role": "user", "content": list(prompt)}]
    return [
        raw | {"content": [_read_part(part, folder, has_column) for part in raw["content"]]}
        if isinstance(raw, dict) and isinstance(raw.get("content"), list)
        else raw
        for raw in prompt
    ]


def shown(messages: list[Message], media: list[Media]) -> list[Message]:
    """With the media at the prompt's tags, or else before the user's text."""
    users = [at for at, message in enumerate(messages) if message.role == "user"]
    tags = sum(messages[at].content.count(TAG) for at in users)
    images = [item for item in media if isinstance(item, Image)]
    if tags and images:
        if tags != len(images):
            raise ValueError(f"the prompt has {tags} places for images, and the row {len(images)}")
        waiting = iter(images)
        messages = [m.with_parts(_filled(m, waiting)) if m.role == "user" else m for m in messages]
    held = {item for message in messages for _, item in message.media}
    if not (rest := [item for item in media if item not in held]):
        return messages
    if len(users) > 1:
        raise ValueError(
            f"the prompt has several user messages. Write {TAG} where each image belongs, or put "
            "the media in a message's content."
        )
    if not users:
        return [*messages, Message.of("user", *rest)]
    return [m.with_parts([*rest, *m.parts]) if m.role == "user" else m for m in messages]


def check_not_missing(task: Task, fields: Mapping[str, Any], chosen: str | None) -> None:
    """For a row whose columns gave no media. A data set may mix tasks with and without any."""
    is_empty = chosen or not any(_cells(fields[name]) for name in media_columns(tuple(fields)))
    asked = (m.content for m in task.messages if m.role == "user" and not m.media)
    if is_empty and any(f"\n{TAG}" in f"\n{text}" for text in asked):  # elsewhere it may be prose
        raise ValueError(f"the prompt has {TAG}, but the row has no image. Add it, or use {_HIDE}.")


def check_not_blind(task: Task) -> None:
    """For a row that shows nothing. Only its author knows whether its images are for the model."""
    if not isinstance(task.prompt, str) and any(message.media for message in task.messages):
        return
    for name, value in task.data.items():
        if type(value) is str:
            if "." in value[-5:] and len(value) < 300 and _FILE.search(value[-6:]):
                _warn(f"The column {name!r} names a file that the model is not shown.")
        elif is_held(value):
            raise ValueError(
                f"{name!r} holds media that the prompt does not show. To show it, name it "
                f"'image' or use --column media={name}. To keep it for tools and rewards, use "
                f"{_HIDE}, or give a pg.Task with it in its data."
            )


def warn_if_blind(task: Task) -> None:
    """For a `Task`, which is taken as it is."""
    for name in media_columns(tuple(task.data)):
        if is_held(task.data[name]) and not any(message.media for message in task.messages):
            _warn_once(
                f"A task's data has {name!r}, which the model sees only if a tool returns it. "
                "To show it, write Task([image, text])."
            )


def _cells(value: Any) -> list[Any]:
    """A table's cell may spell a list."""
    if isinstance(value, str) and (value := value.strip()).startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    listed = value if isinstance(value, list | tuple) else [value]
    return [cell for cell in listed if cell is not None and (type(cell) is not str or cell)]


def _is_part(raw: Any) -> bool:
    return raw.get("type") in _PARTS if isinstance(raw, Mapping) else is_held(raw)


def _read_part(raw: Any, folder: Path, has_column: bool) -> Any:
    if isinstance(raw, str):
        return {"type": "text", "text": raw}
    if not _is_part(raw) or not isinstance(raw, Mapping):
        return raw
    if not any(value for key, value in raw.items() if key not in ("type", "index")):
        if not has_column:
            raise ValueError(f"a part of type {raw['type']!r} is empty, and the row has no image")
        return {"type": "text", "text": TAG if raw["type"] == "image" else ""}
    source = next((raw[key] for key in ("bytes", *_SOURCES) if raw.get(key)), None)
    url = source.get("url") if isinstance(source, Mapping) else source
    if source is None or (isinstance(url, str) and (_URL.match(url) or url.startswith("data:"))):
        return raw  # as an API has it, perhaps with its `detail`
    return read_cell(source, folder, str(raw.get("type")))


def _filled(message: Message, images: Iterator[Image]) -> Iterator[Part]:
    for part in message.parts:
        first, *others = part.split(TAG) if isinstance(part, str) else [part]
        yield first
        for text in others:
            yield from (next(images), text)


def _warn(problem: str) -> None:
    _warn_once(f"{problem} Show it with --column media=NAME, or silence this with {_HIDE}.")


@lru_cache(maxsize=256)
def _warn_once(text: str) -> None:
    logging.getLogger("pentagym.tasks").warning("%s", text)
