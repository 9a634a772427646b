"""Replies that were logged as the chunks of a stream."""

from typing import Any

from pentagym.traces.found import Json
from pentagym.traces.values import dig, obj, objects, text


def whole(value: Any) -> Any:
    """The response that these chunks make up. Anything else is returned as it is."""
    if isinstance(value, str) and value.startswith(("data: {", "event: ")):
        lines = [line[5:] for line in value.split("\n") if line.startswith("data:")]
        return _from_chunks(objects(lines)) or value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return _from_chunks(objects(value)) or value
    return value


def _from_chunks(chunks: list[Json]) -> Json | None:
    if any("delta" in choice for chunk in chunks[:3] for choice in objects(chunk.get("choices"))):
        return _chat(chunks)
    if chunks and chunks[0].get("type") == "message_start":
        return _anthropic(chunks)
    if chunks and text(chunks[-1].get("type")).startswith("response."):
        return obj(chunks[-1].get("response")) or {"object": "response"}
    return None


def _chat(chunks: list[Json]) -> Json:
    choices = [c for chunk in chunks for c in objects(chunk.get("choices")) if not c.get("index")]
    deltas = [obj(choice.get("delta")) for choice in choices]
    pieces: dict[Any, list[Json]] = {}
    for piece in (piece for delta in deltas for piece in objects(delta.get("tool_calls"))):
        pieces.setdefault(piece.get("index"), []).append(obj(piece.get("function")) | piece)
    calls = [
        {"id": p[0].get("id"), "name": p[0].get("name"), "arguments": _joined(p, "arguments")}
        for p in pieces.values()
    ]
    message = {key: _joined(deltas, key) for key in ("content", "reasoning_content")}
    choice = {"message": {"role": "assistant", "tool_calls": calls} | message}
    finish = next((c["finish_reason"] for c in choices if c.get("finish_reason")), None)
    return chunks[0] | chunks[-1] | {"choices": [choice | {"finish_reason": finish}]}


def _anthropic(events: list[Json]) -> Json:
    message: Json = obj(events[0].get("message")) | {"content": []}
    block: Json = {}
    deltas: list[Json] = []
    for event in events:
        if event.get("type") == "content_block_start":
            block, deltas = obj(event.get("content_block")), []
        elif event.get("type") == "content_block_delta":
            deltas.append(obj(event.get("delta")))
        elif event.get("type") == "content_block_stop":
            said = {key: _joined(deltas, key) for key in ("text", "thinking")}
            message["content"].append(block | said | {"input": _joined(deltas, "partial_json")})
        elif event.get("type") == "message_delta":
            message["stop_reason"] = dig(event, "delta", "stop_reason")
            message["usage"] = obj(message.get("usage")) | obj(event.get("usage"))
    return message


def _joined(pieces: list[Json], key: str) -> str:
    return "".join(text(piece.get(key)) for piece in pieces)
