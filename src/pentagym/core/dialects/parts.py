"""Media as parts of a message's content, in each API. Readers never open a path or a URL."""

from collections.abc import Mapping
from typing import Any

from pentagym.core.dialects import base
from pentagym.core.dialects.base import Json
from pentagym.core.media import SUFFIXES, Audio, Image, Media, Pdf, class_of, is_pillow
from pentagym.core.messages import Part

_FILE_NAME = "document.pdf"  # OpenAI demands one


def read_parts(content: list[Any]) -> list[Part]:
    """A content list in any dialect. Beside an image object, text may stand bare."""
    bare = any(isinstance(part, Media) or is_pillow(part) for part in content)
    return [part if bare and isinstance(part, str) else _read_part(part) for part in content]


def _read_part(raw: Any) -> Part:
    is_object = isinstance(raw, (dict, Mapping))
    if is_object and isinstance(text := raw.get("text"), str) and raw.get("type") not in _READERS:
        return text
    if (media := read_media(raw)) is not None:
        return media
    kind = raw.get("type") if is_object else type(raw).__name__
    raise ValueError(f"content of type {kind!r} is not supported")


def read_media(raw: Any) -> Media | None:
    """A part in the form of OpenAI's APIs, Anthropic's, MCP or transformers, or an image object.

    None if it is of another type. Raises ValueError if it is media that cannot be held.
    """
    if isinstance(raw, Media):
        return raw
    if not isinstance(raw, (dict, Mapping)):
        return Image(raw) if is_pillow(raw) else None
    if (kind := raw.get("type")) not in _READERS:
        return None
    if kind in ("image_url", "input_image"):
        return _read_image_url(raw)
    if kind in ("file", "input_file"):
        return _read_file(raw["file"] if isinstance(raw.get("file"), dict) else raw)
    if kind == "input_audio":
        return Audio.from_base64((base.optional(raw, kind, dict) or raw).get("data"))
    if kind == "audio_url":
        return Audio.from_url(_url(raw.get(kind)))
    return _read_block({"image": Image, "audio": Audio, "document": Pdf}[kind], raw)


_READERS = (
    *("image_url", "input_image", "image", "file", "input_file", "document"),
    *("input_audio", "audio_url", "audio"),
)


def _url(given: Any) -> Any:
    return given.get("url") if isinstance(given, dict) else given


def _read_image_url(raw: Mapping[str, Any]) -> Media:
    _refuse_file_id(raw)
    given = raw.get("image_url")
    detail = base.optional(given if isinstance(given, dict) else raw, "detail", str)
    # LiteLLM and Gemini take PDFs and audio in this part too.
    kind = class_of(url := _url(given)) or Image
    return kind.from_url(url, detail=None if detail == "auto" else detail)


def _read_file(raw: Mapping[str, Any]) -> Media:
    _refuse_file_id(raw)
    name = base.optional(raw, "filename", str)
    if raw.get("file_url"):
        return Pdf.from_url(raw["file_url"], name=name)
    return (class_of(data := raw.get("file_data")) or Pdf).from_base64(data, name=name)


def _read_block(kind: type[Media], raw: Mapping[str, Any]) -> Media:
    if not isinstance(source := raw.get("source"), dict):
        if raw.get("data") is not None:  # MCP's
            return kind.from_base64(raw["data"])
        given = raw.get(raw["type"]) or raw.get("url")  # transformers'
        return read_media(given) or kind.from_url(given)
    _refuse_file_id(source)
    if raw.get("context") or (base.optional(raw, "citations", dict) or {}).get("enabled"):
        raise ValueError("a document's context and citations are not supported")
    name = base.optional(raw, "title", str)
    if (form := source.get("type")) == "url":
        return kind.from_url(source.get("url"), name=name)
    if form != "base64":
        raise ValueError(f"a {raw['type']} source of type {form!r} is not supported")
    return kind.from_base64(source.get("data"), name=name)


def _refuse_file_id(raw: Mapping[str, Any]) -> None:
    if raw.get("file_id"):
        raise ValueError("a file_id is not supported, as only its provider can read it")


def write_chat(part: Part) -> Json:
    """It holds any media. Remote audio is in vLLM's form, and a remote PDF in none's."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        image = base.present({"url": part.to_url(), "detail": part.detail})
        return {"type": "image_url", "image_url": image}
    if isinstance(part, Pdf):
        return {"type": "file", "file": _write_file(part)}
    if part.url:
        return {"type": "audio_url", "audio_url": {"url": part.url}}
    audio = {"data": part.base64(), "format": SUFFIXES[part.media_type]}
    return {"type": "input_audio", "input_audio": audio}


def write_chat_sent(part: Part) -> Json:
    """For a provider."""
    if isinstance(part, Pdf) and part.url:
        raise ValueError("the Chat Completions API cannot take a PDF at a URL")
    return write_chat(part if isinstance(part, str) else part.portable())


def write_responses(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        url = part.portable().to_url()
        return {"type": "input_image", "image_url": url, "detail": part.detail or "auto"}
    if isinstance(part, Pdf):
        return {"type": "input_file"} | _write_file(part)
    raise ValueError("the Responses API cannot take audio")


def write_anthropic(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Audio):
        raise ValueError("Anthropic's API cannot take audio")
    source = {"type": "url", "url": part.url}
    if not part.url:
        part = part.portable()
        source = {"type": "base64", "media_type": part.media_type, "data": part.base64()}
    if isinstance(part, Image):
        return {"type": "image", "source": source}
    return base.present({"type": "document", "source": source, "title": part.name})


def _write_file(pdf: Pdf) -> Json:
    if pdf.url:
        return {"file_url": pdf.url}
    return {"filename": pdf.name or _FILE_NAME, "file_data": pdf.to_url()}
