"""What the model is shown of an observation."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pentagym.core import jsonio
from pentagym.core.chat_completions import read_message
from pentagym.core.errors import InputError
from pentagym.core.messages import Message
from pentagym.core.suggest import did_you_mean

_BOOKKEEPING = ("metadata", "reward", "done")
_OF_A_CALL = ("tool_name", "result", "error")
_MISSING: Any = object()


def opening(observation: Mapping[str, Any], fields: Sequence[str]) -> list[Message]:
    shown = _chosen(observation, fields)
    if fields and all(_lookup(observation, field) is _MISSING for field in fields):
        known = [*_own(observation), *(f"metadata.{name}" for name in _metadata(observation))]
        raise InputError(
            f"The first observation has none of the fields {', '.join(fields)}. "
            f"It has: {', '.join(known) or 'none'}. {did_you_mean(fields[0], known)}".rstrip()
        )
    return _conversation(shown) or ([Message("user", _text(shown))] if shown else [])


def after_step(observation: Mapping[str, Any], fields: Sequence[str]) -> str:
    return _text(_chosen(observation, fields))


def after_call(observation: Mapping[str, Any]) -> str:
    if "result" not in observation and "error" not in observation:
        return after_step(observation, ())
    error, result = observation.get("error"), observation.get("result")
    failed = bool(error) or (isinstance(result, dict) and result.get("is_error") is True)
    text = _plain(error.get("message", error) if isinstance(error, dict) else error or result)
    added = {name: value for name, value in _own(observation).items() if name not in _OF_A_CALL}
    text = f"{text}\n{_plain(added)}" if added else text
    return f"Error: {text.removeprefix('Error: ')}" if failed else text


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
    return metadata if observation.keys() <= {*_BOOKKEEPING, *_OF_A_CALL} else {}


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


def _text(shown: dict[str, Any]) -> str:
    """A lone field of text goes as it is, and anything else as JSON."""
    match list(shown.values()):
        case [value] if isinstance(value, str) or _are_blocks(value):
            return _plain(value)
    return jsonio.dumps(shown).decode()


def _plain(value: Any) -> str:
    match value:
        case str():
            return value
        case {"content": blocks} | {"blocks": blocks} if _are_blocks(blocks):
            return _plain(blocks)
        case {"content": [], "structured_content": structured}:
            return "" if structured is None else _plain(structured)
        case list() if _are_blocks(value):
            return "\n".join(map(_block, value))
    return jsonio.dumps(value).decode()


def _are_blocks(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_block, value))


def _is_block(value: Any) -> bool:
    match value:
        case {"type": "text", "text": str()} | {"type": "image" | "audio", "data": str()}:
            return True
    return False


def _block(block: dict[str, Any]) -> str:
    if block["type"] == "text":
        return str(block["text"])
    return f"[{block['type']}, not shown: results can hold only text]"
