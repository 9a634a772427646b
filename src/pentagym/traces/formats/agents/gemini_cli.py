"""Gemini CLI's sessions: one object, or lines that add, update, replace and rewind its messages."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pentagym.core.messages import Message, ToolCall, from_text, join_texts, parts_in
from pentagym.runs.logs.targets import MEDIA
from pentagym.traces.formats.agents.transcript import NOT_SENT, SUMMARISED, Entry, Transcript
from pentagym.traces.records import Call, Drop, Found, Fragment, Json, Notes, Place, Trace
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.replies import usage
from pentagym.traces.shapes.values import dig, number, obj, objects, seconds, text

NAME = "Gemini CLI"

_CALL_TIME = re.compile(r"[-_](\d{13})[-_]")


def matches(row: Json, place: Place) -> bool:
    is_line = "$set" in row or "$rewindTo" in row or {"id", "type"} <= row.keys()
    if (is_line and NAME in place.memo) or ("sessionId" in row and "projectHash" in row):
        return True
    listed = row.get("messages")
    return isinstance(listed, list) and any(obj(one).get("type") == "gemini" for one in listed[:20])


def read(row: Json, place: Place) -> Iterator[Found]:
    if "messages" in row and place.path.suffix != ".jsonl":
        yield from _assemble([(place.where, row)])
        return
    if "sessionId" in row or "messages" in row:
        place.memo[NAME] = f"{place.path} {row.get('sessionId') or place.where}"
    yield Fragment(_assemble, place.memo[NAME], (place.where, row))


def _assemble(lines: Iterable[tuple[str, Json]]) -> Iterator[Trace]:
    trace, session = Trace("", [], standalone=True), _Session()
    for where, line in lines:
        trace.where, trace.id = trace.where or where, trace.id or text(line.get("sessionId"))
        if "$rewindTo" in line:
            ids = list(session.records)
            end = ids.index(line["$rewindTo"]) if line["$rewindTo"] in ids else 0
            session.rewrite([session.records[name] for name in ids[:end]])
        elif "messages" in (update := obj(line.get("$set"))):
            session.rewrite(objects(update["messages"]))
        else:
            session.add([line] if "type" in line else objects(line.get("messages")))
    session.rewrite([])
    trace.branches, trace.notes = session.transcript.branches(), session.notes
    yield trace


class _Session:
    def __init__(self) -> None:
        self.transcript, self.notes = Transcript(), Notes()
        self.records: dict[str, Json] = {}
        self._calls: dict[tuple[str, int], Call] = {}

    def add(self, records: list[Json]) -> None:
        """A message is logged again, under its id, when its tokens or tool calls are known."""
        for record in records:
            name = text(record.get("id")) or str(len(self.records))
            if name in self.records:
                self.notes.add(Drop(self.records[name], "a later line of the log replaced it"))
            self.records[name] = record

    def rewrite(self, records: list[Json]) -> None:
        """End the branch of the records so far, and start one with these."""
        entries: list[Entry] = []
        answered: set[str | None] = set()
        for name, record in self.records.items():
            if record.get("type") == "gemini":
                new = list(self._replies(name, record))
                answered = {entry.message.tool_call_id for entry in new}
                entries += new
            elif record.get("type") == "user":
                if entries and _is_command(entries[-1].message):
                    self.notes.add(Drop(entries.pop().message, NOT_SENT))
                entries += map(Entry, _prompts(_parts(record.get("content")), answered))
                self.notes.add(Drop(record.get("displayContent"), NOT_SENT))
            elif any("inlineData" in part for part in _parts(record.get("content"))):
                files = [part for part in _parts(record["content"]) if "inlineData" in part]
                entries.append(Entry(from_text("user", _text(files))))  # a tool's audio or video
            else:
                self.notes.add(Drop(record, NOT_SENT))
        self.transcript.rewrite(entries)
        self.records = {}
        self.add(records)

    def _replies(self, name: str, record: Json) -> Iterator[Entry]:
        parts, listed = _parts(record.get("content")), objects(record.get("toolCalls"))
        thoughts = [part for part in parts if part.get("thought")]
        self.notes.add(Drop([record.get("thoughts"), thoughts], SUMMARISED))
        content = _text([part for part in parts if not part.get("thought")])
        content = "".join(part if isinstance(part, str) else MEDIA for part in parts_in(content))
        listed = listed or [obj(part["functionCall"]) for part in parts if "functionCall" in part]
        # The program's own replies, such as its thanks for a summary, are parts with no model.
        real = record.get("model") or not isinstance(record.get("content"), list)
        for at, batch in enumerate(_batches(listed)):
            calls = tuple(
                ToolCall(text(one.get("id")), text(one.get("name")), text(obj(one.get("args"))))
                for one in batch
            )
            call = self._calls.setdefault((name, at), _call(record, first=not at)) if real else None
            if calls or content:
                yield Entry(Message("assistant", "" if at else content, calls), call)
            for one in batch:
                self.notes.add(Drop([one.get("resultDisplay"), one.get("description")], NOT_SENT))
                if one.get("result") is not None:
                    yield Entry(_result(text(one.get("id")), _parts(one["result"])))


def _is_command(message: Message) -> bool:
    return message.role == "user" and message.content.startswith("/")


def _batches(listed: list[Json]) -> list[list[Json]]:
    """Older versions add a reply that is only tool calls to the reply before it.

    A call's id holds the time when it was made, which shows whether the one before had ended.
    """
    batches: list[list[Json]] = [[]]
    for one in listed:
        made = _CALL_TIME.search(text(one.get("id")))
        ended = seconds(batches[-1][-1].get("timestamp")) if batches[-1] else None
        if made and ended and int(made[1]) / 1000 > ended:
            batches.append([])
        batches[-1].append(one)
    return batches


def _call(record: Json, *, first: bool) -> Call:
    call = Call(model=text(record.get("model")) or None, time=seconds(record.get("timestamp")))
    if first:
        keys = ("input", "tool", "output", "thoughts", "cached")
        sent, tool, got, thought, read = (number(dig(record, "tokens", key)) or 0 for key in keys)
        call.usage = usage(sent + tool, got + thought, read)
    return call


def _prompts(parts: list[Json], answered: set[str | None]) -> Iterator[Message]:
    """Newer versions log the results again, as the user's message that carried them."""
    results = [part for part in parts if "functionResponse" in part]
    ids = [text(dig(part, "functionResponse", "id")) for part in results]
    for call_id, part in zip(ids, results, strict=True):
        if call_id not in answered:
            yield _result(call_id, [part])
    if (content := _text(parts)) and answered.isdisjoint(ids):
        yield from_text("user", content)


def _result(call_id: str, parts: list[Json]) -> Message:
    """A call's parts may also hold the results of the other calls of its reply."""
    results = [obj(part["functionResponse"]) for part in parts if "functionResponse" in part]
    own = next((one for one in results if one.get("id") == call_id), next(iter(results), {}))
    response = own.get("response")
    if isinstance(response, dict) and response.keys() == {"output"}:
        response = response["output"]
    texts = (text(response), _text([*objects(own.get("parts")), *parts]))
    return from_text("tool", join_texts([*filter(None, texts)], "\n\n"), call_id)


def _parts(content: Any) -> list[Json]:
    listed = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"text": part} for part in listed]


def _text(parts: list[Json]) -> str:
    media = ("inlineData", "fileData")
    read = [text(p.get("text")) if p.keys().isdisjoint(media) else read_media(p) for p in parts]
    return join_texts(read, "")
