"""An OpenEnv server's observations as the text and images that the model is shown."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pentagym.bridges.openenv.images import is_encoded, with_media
from pentagym.core import jsonio
from pentagym.core.dialects.chat import read_message
from pentagym.core.errors import InputError, did_you_mean
from pentagym.core.media import Media
from pentagym.core.messages import Message, Part

MAX_NUMBERS = 1024  # a board of 32 by 32 can be read as text, and a screen cannot

_BOOKKEEPING = ("metadata", "reward", "done")
_CALL_FIELDS = ("tool_name", "result", "error")
_MISSING: Any = object()


class Unreadable(InputError):
    """The first observation holds damaged media, or a large array that is no screen."""


def opening(observation: Mapping[str, Any], fields: Sequence[str]) -> list[Message]:
    """The messages for the first observation."""
    shown = _chosen(observation, fields)
    if fields and all(_lookup(observation, field) is _MISSING for field in fields):
        known = [*_own(observation), *(f"metadata.{name}" for name in _metadata(observation))]
        raise InputError(
            f"The first observation has none of the fields {', '.join(fields)}. "
            f"It has: {', '.join(known) or 'none'}. {did_you_mean(fields[0], known)}".rstrip()
        )
    if messages := _conversation(shown):
        return messages
    shown = _chosen(with_media(observation), fields)
    _check_readable(shown)
    if all(value in ("", [], {}) for value in shown.values()):
        return []
    return [Message("user").with_parts(_parts(shown), "\n")]


def after_step(observation: Mapping[str, Any], fields: Sequence[str]) -> list[Part]:
    return _parts(_chosen(with_media(observation), fields))


def after_call(observation: Mapping[str, Any]) -> list[Part]:
    if "result" not in observation and "error" not in observation:
        return after_step(observation, ())
    observation = with_media(observation)
    error, result = observation.get("error"), observation.get("result")
    failed = bool(error) or (isinstance(result, dict) and result.get("is_error") is True)
    parts = _plain(error.get("message", error) if isinstance(error, dict) else error or result)
    added = {name: value for name, value in _own(observation).items() if name not in _CALL_FIELDS}
    parts += _plain(added) if added else []
    if failed:
        text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {str(text).removeprefix('Error: ')}")
    return parts


def _chosen(observation: Mapping[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    """Metadata is the last resort: `openenv import` puts the whole task there, with its answer."""
    if fields:
        found = {field: _lookup(observation, field) for field in fields}
        return {k: v for k, v in found.items() if v is not None and v is not _MISSING}
    metadata = _metadata(observation)
    if own := _own(observation):
        return own
    if "prompt" in metadata or "task_spec" in metadata:
        return {"prompt": metadata["prompt"]} if metadata.get("prompt") else {}
    return metadata if observation.keys() <= {*_BOOKKEEPING, *_CALL_FIELDS} else {}


def _own(observation: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in observation.items() if k not in _BOOKKEEPING and v is not None}


def _metadata(observation: Mapping[str, Any]) -> dict[str, Any]:
    metadata = observation.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def _lookup(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = value.get(name, _MISSING) if isinstance(value, Mapping) else _MISSING
    return value


def _conversation(shown: dict[str, Any]) -> list[Message]:
    match list(shown.values()):
        case [list(items)]:
            with suppress(ValueError):
                return [read_message(item) for item in items]
    return []


def _parts(shown: dict[str, Any]) -> list[Part]:
    """A lone field of text or media goes as it is, and anything else as JSON."""
    match list(shown.values()):
        case [value] if isinstance(value, str | Media) or _are_blocks(value):
            return _plain(value)
    return _plain_json(shown)


def _plain(value: Any) -> list[Part]:
    match value:
        case Media():
            return [value]
        case str():
            return [_readable(value, [])]
        case {"content": blocks} | {"blocks": blocks} if _are_blocks(blocks):
            return _plain(blocks)
        case {"content": [], "structured_content": structured}:
            return [] if structured is None else _plain(structured)
        case list() if _are_blocks(value):
            return [part for block in value for part in _block(block)]
    return _plain_json(value)


def _plain_json(value: Any) -> list[Part]:
    """Its media follow the text, which numbers them."""
    media: list[Media] = []
    return [jsonio.dumps(_readable(value, media)).decode(), *media]


def _are_blocks(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_block, value))


def _is_block(value: Any) -> bool:
    match value:
        case {"type": "text", "text": str() | Media()} | Media():
            return True
    return isinstance(value, dict) and is_encoded(value)


def _block(block: Any) -> list[Part]:
    if isinstance(block, Media):
        return [block]
    return _plain(block["text"]) if block["type"] == "text" else [_readable(block, [])]


# What cannot be shown


def _check_readable(shown: dict[str, Any]) -> None:
    """Without them the model might play blind, so it is for the user to leave them out."""
    found = {name: what for name, value in shown.items() for what in _unreadable_in(value)}
    if not found:
        return
    listed = " and ".join(f"{what} in {name}" for name, what in found.items())
    others = ",".join(name for name in shown if name not in found)
    hint = f" If the rest is enough to play by, pass --arg fields={others}" if others else ""
    raise Unreadable(f"The first observation has {listed}, which cannot be shown.{hint}")


def _unreadable_in(value: Any) -> Iterator[str]:
    if what := _unreadable(value):
        yield what
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _unreadable_in(item)


def _readable(value: Any, media: list[Media]) -> Any:
    """Moves its media to that list."""
    if isinstance(value, Media):
        media.append(value)
        return f"[{value.kind} {len(media)}]"
    if what := _unreadable(value):
        return f"[{what}, not shown]"
    if isinstance(value, dict):
        return {name: _readable(item, media) for name, item in value.items()}
    return [_readable(item, media) for item in value] if isinstance(value, list) else value


def _unreadable(value: Any) -> str | None:
    if is_encoded(value):
        return "media that cannot be read"
    count = _count_numbers(value)
    return f"an array of {count:,} numbers" if count > MAX_NUMBERS else None


def _count_numbers(value: Any) -> int:
    """In a list, or in lists of lists."""
    if isinstance(value, list):
        return sum(map(_count_numbers, value))
    return isinstance(value, int | float)
