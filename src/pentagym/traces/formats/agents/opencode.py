"""OpenCode's sessions, exported or as its storage folder has them: a file for each part."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pentagym.core.messages import Message, Part, ToolCall, from_text, join_texts
from pentagym.core.rollout import Usage
from pentagym.runs.logs.targets import FRAMEWORK, INCOMPLETE
from pentagym.traces.formats.agents.transcript import NOT_SENT, SUMMARISED, Transcript
from pentagym.traces.records import Call, Drop, Found, Fragment, Json, Notes, Place, Trace
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.replies import is_cut_off, usage
from pentagym.traces.shapes.values import dig, elapsed, number, obj, objects, seconds, text

NAME = "OpenCode"

_OTHER_FOLDERS = {"project", "session_diff", "session_share", "todo", "permission"}
# The model is sent these texts in place of what is stored.
_PROMPTS = {
    "compaction": "What did we do so far?",
    "subtask": "The following tool was executed by the user",
}
_CLEARED = "[Old tool result content cleared]"
_INTERRUPTED = "[Tool execution was interrupted]"
_INLINED = ("text/plain", "application/x-directory")


def matches(row: Json, place: Place) -> bool:
    listed = row.get("messages")
    if _is_message(obj(listed[0]) if isinstance(listed, list) and listed else row):
        return True
    if "sessionID" in row and "id" in row and ("messageID" in row or "role" in row):
        return True
    if text(row.get("id")).startswith("ses_") and isinstance(row.get("time"), dict):
        return True
    folder = place.path.parent
    return folder.name in _OTHER_FOLDERS and folder.parent.name == "storage"


def read(row: Json, place: Place) -> Iterator[Found]:
    if "messages" in row:
        name = text(dig(row, "info", "id"))
        yield _trace(place.where, name, objects(row["messages"]), place.notes)
    elif _is_message(row) or "sessionID" in row:
        session = text(obj(row.get("info", row)).get("sessionID")) or str(place.path)
        yield Fragment(_assemble, session, (place.where, session, row))
    else:
        place.notes.add(Drop(row, NOT_SENT))


def _is_message(row: Json) -> bool:
    return "parts" in row and "role" in obj(row.get("info"))


def _assemble(rows: Iterable[tuple[str, str, Json]]) -> Iterator[Trace]:
    places, names, records = zip(*rows, strict=True)
    parts: dict[str, list[Json]] = defaultdict(list)
    messages, notes = [], Notes()
    for record in sorted({text(r): r for r in records}.values(), key=lambda r: text(r.get("id"))):
        if "parts" in record:
            messages.append(record)
        elif "messageID" in record:
            parts[record["messageID"]].append(record)
        else:
            messages.append({"info": record, "parts": parts[record["id"]]})
    if not any(message["parts"] for message in messages):
        raise ValueError("OpenCode keeps messages and parts apart. Give its whole storage folder")
    messages.sort(key=lambda message: _created(message["info"]))
    trace = _trace(places[0], names[0], messages, notes)
    trace.notes = notes
    yield trace


def _created(info: Json) -> float:
    return number(dig(info, "time", "created")) or 0


def _trace(where: str, name: str, messages: list[Json], notes: Notes) -> Trace:
    session = _Session(notes)
    for message in messages:
        info, parts = obj(message.get("info")), objects(message.get("parts"))
        if any(text(part.get("text")).startswith("[redacted:text:prt_") for part in parts):
            raise ValueError("the session has no text. Export it without --sanitize")
        notes.add(Drop(info, NOT_SENT))
        if info.get("role") == "user":
            session.add_prompt(info, parts)
        else:
            session.add_replies(info, parts, last=message is messages[-1])
    return Trace(where, session.transcript.branches(), name, standalone=True)


class _Session:
    def __init__(self, notes: Notes) -> None:
        self.transcript, self._notes = Transcript(), notes
        self._compaction: tuple[str, str] | None = None
        """The id of the latest request for a summary, and of the first message that outlives it."""
        self._cleared: dict[str, float] = {}
        """When each tool call's result was cleared, until that time comes."""

    def add_prompt(self, info: Json, parts: list[Json]) -> None:
        texts: list[Part] = []
        name = text(info.get("id"))
        for part in parts:
            kind = text(part.get("type"))
            if kind == "text" and not part.get("ignored"):
                texts.append(text(part.get("text")))
            elif kind == "file" and part.get("mime") not in _INLINED:
                texts.append(_file(part))
            else:
                texts.append(_PROMPTS.get(kind, ""))
                self._notes.add(Drop(part, NOT_SENT))
            if kind == "compaction":
                self._compaction = name, text(part.get("tail_start_id"))
        if any(texts):
            self.transcript.add(Message.of("user", *texts), id=name)

    def add_replies(self, info: Json, parts: list[Json], *, last: bool) -> None:
        error = dig(info, "error", "name")
        spoke = any(part.get("type") in ("text", "tool") for part in parts)
        if error and not (error == "MessageAbortedError" and spoke):
            self._notes.add(Drop(parts, "the model call failed"))
            return
        self._clear_results(_created(info))
        steps = list(_steps(parts))
        # OpenCode logs the user's own shell commands as replies, which have no steps or tokens.
        own = "tokens" in info and not _usage(obj(info["tokens"]))
        own = own and all(part.get("type") == "tool" for part in parts)
        for step in steps:
            reply, call = self._reply(step), _call(info, step, alone=len(steps) == 1)
            if error and step is steps[-1]:
                call.excluded = INCOMPLETE
            elif any(one.name == "invalid" for one in reply.tool_calls):
                call.excluded = FRAMEWORK  # it stands for a call that could not be parsed
            made = None if own or info.get("summary") else call
            self.transcript.add(reply, made, text(info.get("id")))
            for part in step:
                if part.get("type") == "tool":
                    self._add_result(part, last=last)
        if info.get("summary") and not error:
            self._compact(text(info.get("id")))

    def _reply(self, step: list[Json]) -> Message:
        texts, thoughts, calls = [], [], []
        for part in step:
            if (kind := part.get("type")) == "text":
                texts.append(text(part.get("text")))
            elif kind == "reasoning" and "openai" in obj(part.get("metadata")):
                self._notes.add(Drop(part, SUMMARISED))
            elif kind == "reasoning":
                thoughts.append(text(part.get("text")))
            elif kind == "tool":
                arguments = text(obj(dig(part, "state", "input")))
                calls.append(ToolCall(text(part.get("callID")), text(part.get("tool")), arguments))
        content, reasoning = ("\n\n".join(filter(None, found)) for found in (texts, thoughts))
        return Message("assistant", content, tuple(calls), reasoning=reasoning)

    def _add_result(self, part: Json, *, last: bool) -> None:
        state, call_id = obj(part.get("state")), text(part.get("callID"))
        self._notes.add(Drop([state.get(key) for key in ("metadata", "title", "raw")], NOT_SENT))
        if state.get("status") == "completed":
            media = map(_file, objects(state.get("attachments")))
            content = join_texts([text(state.get("output")), *media], "\n\n")
        elif state.get("status") == "error":
            partial = dig(state, "metadata", "interrupted") and dig(state, "metadata", "output")
            content = text(partial or state.get("error"))
        elif last:
            return
        else:
            content = _INTERRUPTED
        if time := number(dig(state, "time", "compacted")):
            self._cleared[call_id] = time
        self.transcript.add(from_text("tool", content, call_id))

    def _clear_results(self, now: float) -> None:
        if due := {call_id for call_id, time in self._cleared.items() if time <= now}:
            self._cleared = {key: time for key, time in self._cleared.items() if key not in due}
            self.transcript.rewrite(
                entry._replace(message=entry.message.with_parts([_CLEARED]))
                if entry.message.tool_call_id in due
                else entry
                for entry in self.transcript.entries
            )

    def _compact(self, summary: str) -> None:
        """The model next sees the request for a summary, the summary, and any recent messages."""
        entries, (request, tail) = self.transcript.entries, self._compaction or (summary, "")
        ids, self._compaction = [entry.id for entry in entries], None
        if request in ids:
            start = ids.index(request)
            recent = entries[ids.index(tail) : start] if tail and tail in ids else []
            self.transcript.rewrite(entries[start:] + recent)


def _file(part: Json) -> Part:
    """Its `source` says only where the user took it from."""
    return read_media(part | {"source": None})


def _steps(parts: list[Json]) -> Iterator[list[Json]]:
    """Split a message into its model calls. Older versions put a whole tool loop in one."""
    steps: list[list[Json]] = [[]]
    for part in parts:
        kind = part.get("type")
        # Text that streamed beside a tool call has a time.
        follows = kind == "text" and "time" not in part
        if kind == "step-start" or (follows and any(p.get("type") == "tool" for p in steps[-1])):
            steps.append([])
        steps[-1].append(part)
    said = ("text", "reasoning", "tool")
    return (step for step in steps if any(part.get("type") in said for part in step))


def _call(info: Json, step: list[Json], *, alone: bool) -> Call:
    ends = (part for part in step if part.get("type") == "step-finish")
    facts = (info if alone else {}) | next(ends, {})
    call = Call("", text(info.get("modelID")) or None, _usage(obj(facts.get("tokens"))))
    call.cost, call.time = number(facts.get("cost")), seconds(dig(info, "time", "created"))
    call.stop = "token_limit" if is_cut_off(facts.get("reason") or facts.get("finish")) else "end"
    if alone and all(part.get("type") != "tool" for part in step):  # else it includes their time
        call.seconds = elapsed(call.time, seconds(dig(info, "time", "completed")))
    return call


def _usage(tokens: Json) -> Usage | None:
    """Only the total shows whether this version counted reasoning as output."""
    read, written = (number(dig(tokens, "cache", key)) or 0 for key in ("read", "write"))
    sent = (number(tokens.get("input")) or 0) + read + written
    got = max(number(tokens.get("output")) or 0, (number(tokens.get("total")) or 0) - sent)
    return usage(sent, got, read, written)
