"""Read the images, PDFs and audio that logs hold. What cannot be read becomes a mark.

No URL is fetched. Some formats keep files beside the log: only those inside its folder are opened.
"""

from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from pentagym.core.media import Image, Media, Pdf, any_media
from pentagym.core.messages import Part
from pentagym.runs.logs.targets import MEDIA
from pentagym.system.files import path_inside
from pentagym.traces.shapes.values import first, snake

# Each API and framework nests the bytes under some of these.
_HOLDERS = (
    *("image_url", "image", "input_image", "input_audio", "audio", "audio_url", "document"),
    *("file", "inline_data", "file_data", "source", "bytes", "base64", "data", "url", "uri"),
    *("content", "path"),
)
_DEEPEST, _REMEMBERED = 5, 4096
_decodes: OrderedDict[str, bool] = OrderedDict()


def read_media(raw: Any, folder: Path | None = None) -> Part:
    """A part in any shape, or its base64. A path is followed only if there is a `folder`."""
    labels: dict[str, Any] = {}
    for _ in range(_DEEPEST):
        if isinstance(raw, dict):
            labels |= (fields := snake(raw))
            raw = first(fields, *_HOLDERS)
    if isinstance(raw, Media):
        return raw
    if not isinstance(raw, str | bytes) or (media := _read(raw, folder)) is None:
        return MEDIA
    detail, name = labels.get("detail"), first(labels, "filename", "title", "name")
    if isinstance(media, Image) and detail in ("low", "high", "original"):
        media.detail = detail
    if isinstance(media, Pdf) and isinstance(name, str):
        media.name = name
    return media if _is_whole(media) else MEDIA


def _read(source: str | bytes, folder: Path | None) -> Media | None:
    with suppress(ValueError):
        return any_media(source)
    with suppress(ValueError, OSError):
        if folder is not None and isinstance(source, str):
            return any_media(path_inside(folder, source))
    return None


def _is_whole(media: Media) -> bool:
    """Loggers cut long values, which leaves an image's header intact. Requests repeat images."""
    if not isinstance(media, Image):
        return True
    if media.sha256 not in _decodes:
        if len(_decodes) >= _REMEMBERED:
            _decodes.popitem(last=False)
        _decodes[media.sha256] = False
        with suppress(ValueError):
            _decodes[media.sha256] = bool(media.pil())
    return _decodes[media.sha256]
