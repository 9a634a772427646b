"""A run folder's `media/`, which holds each image, PDF or sound once, under its hash."""

import hashlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pentagym.core.dialects.base import Json, optional, present
from pentagym.core.errors import InputError
from pentagym.core.media import KINDS, MAX_BYTES, SUFFIXES, Image, Media
from pentagym.core.messages import Part
from pentagym.system.files import atomic, path_inside, writing

MEDIA_FOLDER = "media"

_TYPES = {f"pentagym.{name}": kind for name, kind in KINDS.items()}
_HASH = re.compile(r"[0-9a-f]{64}")


def file_name(media: Media) -> str:
    return f"{media.sha256}.{SUFFIXES[media.media_type]}"


class MediaStore:
    """Turns media into the references that a line holds, and back.

    With no folder, a reference holds the bytes too. `before_write` is called before each.
    """

    def __init__(
        self, folder: Path | None = None, before_write: Callable[[], None] = lambda: None
    ) -> None:
        self._folder = folder and folder.absolute()
        self._before_write = before_write

    def write(self, part: Part) -> Json:
        """The file is whole and on disk before any line can name it."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        self._before_write()
        labels = {"type": f"pentagym.{part.kind}", "name": part.name, "detail": part.detail}
        if part.url:
            return present(labels | {"url": part.url})
        facts = {"sha256": part.sha256, "media_type": part.media_type, "size": part.size}
        if isinstance(part, Image):
            facts |= {"width": part.width, "height": part.height}
        if self._folder is None:
            return present(labels) | facts | {"data": part.base64()}
        path = self._folder / _place(file_name(part))
        with writing(path):
            is_stored = path.is_file() and path.stat().st_size == part.size
        if not is_stored:
            with atomic(path) as draft:
                draft.write_bytes(part.data)
        return present(labels) | facts

    def write_within(self, value: Any) -> Any:
        """With references in place of media, at any depth. Without any, the same object."""
        if isinstance(value, Media):
            return self.write(value)
        if not isinstance(value, dict | list | tuple):
            return value
        old = list(value.values() if isinstance(value, dict) else value)
        new = list(map(self.write_within, old))
        if all(now is before for now, before in zip(new, old, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, new, strict=True))
        return new if isinstance(value, list) else tuple(new)

    def read_within(self, value: Any) -> Any:
        """With media in place of references. It opens no file. Raises ValueError or KeyError."""
        if isinstance(value, list):
            return list(map(self.read_within, value))
        if not isinstance(value, dict):
            return value
        if isinstance(name := value.get("type"), str) and name in _TYPES:
            return self._read(_TYPES[name], value)
        return {key: self.read_within(item) for key, item in value.items()}

    def load(self, name: str) -> bytes:
        """A stored file's bytes. A run folder may come from anyone, so they are checked."""
        sha256, _, suffix = name.partition(".")
        if self._folder is None or not _HASH.fullmatch(sha256) or suffix not in SUFFIXES.values():
            raise InputError(f"No run folder holds {name!r:.80}.")
        named = self._folder / _place(name)
        try:
            path = path_inside(self._folder, _place(name))
            if not path.is_file():
                raise InputError(f"{named} is missing. A run's {MEDIA_FOLDER}/ must go with it.")
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"{named} cannot be read: {error}.") from None
        if hashlib.sha256(data).hexdigest() != sha256:
            raise InputError(f"{named} is damaged: it does not match its hash.")
        return data

    def _read(self, kind: type[Media], raw: Json) -> Media:
        labels = {name: optional(raw, name, str) for name in ("name", "detail")}
        if "url" in raw:
            return kind.from_url(raw["url"], **labels)
        if "data" in raw:
            return kind.from_base64(raw["data"], **labels)
        if not _HASH.fullmatch(sha256 := raw["sha256"]):
            raise ValueError(f"{kind.noun} has no valid hash")
        load = partial(self.load, f"{sha256}.{SUFFIXES[raw['media_type']]}")
        sizes = {name: int(raw[name]) for name in ("size", "width", "height") if name in raw}
        return kind.stored(load, sha256=sha256, media_type=raw["media_type"], **labels, **sizes)


NO_FOLDER = MediaStore()


def _place(name: str) -> str:
    """Subfolders keep listings short."""
    return f"{MEDIA_FOLDER}/{name[:2]}/{name}"
