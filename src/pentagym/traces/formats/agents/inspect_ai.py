"""Inspect's logs: a header, then samples whose model events hold each request and its reply.

A sample's own `messages` are read only if it has no such events, as solvers edit them afterwards.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pentagym.core.messages import Message, Part, ToolCall, from_text, join_texts
from pentagym.core.rollout import Stop, Usage
from pentagym.runs.logs.targets import INCOMPLETE, MEDIA
from pentagym.traces.formats.agents.transcript import NOT_SENT, SUMMARISED, Transcript
from pentagym.traces.records import (
    REWARD_NAMES,
    REWRITTEN,
    Branch,
    Call,
    Drop,
    Found,
    Json,
    NamedScores,
    Notes,
    Place,
    Skip,
    Trace,
)
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.replies import usage
from pentagym.traces.shapes.requests import read_response_format, read_tools
from pentagym.traces.shapes.values import dig, number, obj, objects, score, seconds, text

NAME = "Inspect"

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_STOPS: dict[str, Stop] = {"max_tokens": "token_limit", "model_length": "context_limit"}
_MEDIA = {"image", "audio", "video", "document"}
_ATTACHED = ("attachment://", "tc://")


def matches(row: Json, place: Place) -> bool:
    if {"task", "model"} <= obj(row.get("eval")).keys():
        return True
    return (NAME in place.memo and "samples" in row) or _is_sample(row)


def read(row: Json, place: Place) -> Iterator[Found]:
    if header := obj(row.get("eval")):
        place.memo[NAME] = {key: text(header.get(key)) for key in ("task", "model", "run_id")}
        about = [value for key, value in row.items() if key != "samples"]
        place.notes.add(Drop(about, "it describes the whole evaluation"))
    for sample in [row] if _is_sample(row) else objects(row.get("samples")):
        if sample.get("invalidation"):
            yield Skip(place.where, "the sample was invalidated in Inspect")
        else:
            yield _Sample(sample, place.memo.get(NAME, {}), place.notes).trace(place.where)


def _is_sample(row: Json) -> bool:
    return {"id", "epoch", "input", "target", "messages"} <= row.keys()


class _Sample:
    def __init__(self, raw: Json, header: dict[str, str], notes: Notes) -> None:
        self._raw, self._header, self._notes = raw, header, notes
        older = obj(raw.get("transcript"))
        self._attachments = obj(raw.get("attachments") or older.get("content"))
        self._events = objects(raw.get("events") or older.get("events"))
        pool = dig(raw, "events_data", "messages") or raw.get("message_pool")
        self._pool = list(map(self._message, objects(pool)))
        self._messages = list(map(self._message, objects(raw.get("messages"))))

    def trace(self, where: str) -> Trace:
        raw, name = self._raw, text(self._raw.get("id"))
        called = any(event.get("event") == "model" for event in self._events)
        branches = self._from_events() if called else self._from_messages()
        trace = Trace(where, branches or [Branch(self._messages[:1])], standalone=True)
        trace.id = text(raw.get("uuid") or [self._header.get("run_id"), name, raw.get("epoch")])
        # Each task numbers its samples from 1.
        trace.task_id = f"{self._header['task']}/{name}" if self._header else name
        trace.answer = raw.get("target") or None
        trace.error = text(dig(raw, "error", "message"))
        trace.scores = _scores(obj(raw.get("scores")), self._notes)
        more = {key: raw[key] for key in ("epoch", "choices", "limit") if raw.get(key)}
        trace.data = obj(raw.get("metadata")) | more
        records = [event for event in self._events if event.get("event") != "model"]
        records += [{"store": raw.get("store"), "input": raw.get("input")}]
        self._notes.add(Drop([*records, raw.get("error_retries")], NOT_SENT))
        return trace

    def _from_events(self) -> list[Branch]:
        branches = []
        for event, reason in self._model_events():
            self._notes.add(Drop(event.get("call"), REWRITTEN))
            asked = list(map(self._message, objects(event.get("input"))))
            for start, end in event.get("input_refs") or ():
                if end > len(self._pool):
                    raise ValueError("a model event refers to messages that the sample lacks")
                asked += self._pool[start:end]
            output = obj(event.get("output"))
            chosen, *others = objects(output.get("choices")) or [{}]
            reply = self._message(obj(chosen.get("message")))
            if reason := _failure(event, chosen) or reason:
                self._notes.add(Drop([event, *asked, reply], reason))
                continue
            self._notes.add(Drop(others, "it is a further choice of one call"))
            call = self._call(output, chosen, event)
            tools = read_tools(self._resolved(event.get("tools")))
            context = set(range(len(asked)))
            branches.append(Branch([*asked, reply], {len(asked): call}, context, tools, call.time))
        if branches and branches[-1].messages[-1] in self._messages:
            last = branches[-1]
            after = self._messages[::-1].index(last.messages[-1])
            last.messages += self._messages[len(self._messages) - after :]
            last.context = set(range(len(last.messages))) - last.calls.keys()
        final = [self._raw.get("messages"), self._raw.get("output")]
        self._notes.add(Drop(final, "it is in the sample's messages, but in no model call"))
        calls = dig(self._raw, "events_data", "calls") or self._raw.get("call_pool")
        self._notes.add(Drop(calls, REWRITTEN))  # the same calls, in the provider's dialect
        return branches

    def _model_events(self) -> list[tuple[Json, str]]:
        """Each with the reason to leave it out, if it is not the agent's own call."""
        found: list[tuple[Json, str]] = []
        scorers: set[str] = set()  # their spans, and those within them
        in_scorer = False  # older logs have steps instead
        for event in self._events:
            kind, scores = event.get("event"), event.get("type") in ("scorer", "scorers")
            if kind == "span_begin" and (scores or event.get("parent_id") in scorers):
                scorers.add(text(event.get("id")))
            elif kind == "step" and scores:
                in_scorer = event.get("action") == "begin"
            elif kind == "compaction" and event.get("type", "summary") == "summary" and found:
                if not self._is_in_messages(found[-1][0]):
                    found[-1] = found[-1][0], "it is the call that summarised the history"
            elif kind == "model":
                own = self._header.get("model") in (None, event.get("model"))
                own = (own and not event.get("role")) or self._is_in_messages(event)
                own = own and not in_scorer and event.get("span_id") not in scorers
                found.append((event, "" if own else "it is a grader's or another model's call"))
        return found

    def _is_in_messages(self, event: Json) -> bool:
        choices = objects(dig(event, "output", "choices"))
        return any(self._message(obj(one.get("message"))) in self._messages for one in choices)

    def _from_messages(self) -> list[Branch]:
        transcript, output = Transcript(), obj(self._raw.get("output"))
        chosen = next(iter(objects(output.get("choices"))), {})
        final = self._message(obj(chosen.get("message")))
        given = list(map(self._message, objects(self._raw.get("input"))))
        for raw, message in zip(objects(self._raw.get("messages")), self._messages, strict=True):
            if message.role != "assistant" or raw.get("source") == "input" or message in given:
                transcript.add(message)
            elif message == final:
                transcript.add(message, self._call(output, chosen, {}))
            else:
                transcript.add(message, self._call({}, {"message": raw}, {}))
        return transcript.branches()

    def _call(self, output: Json, chosen: Json, event: Json) -> Call:
        reply, counts = obj(chosen.get("message")), obj(output.get("usage"))
        model = output.get("model") or reply.get("model") or self._header.get("model")
        call = Call(text(event.get("uuid") or event.get("timestamp")), text(model) or None)
        call.usage, call.cost = _usage(counts), number(counts.get("total_cost"))
        call.stop = _STOPS.get(text(chosen.get("stop_reason")), "end")
        call.time, call.seconds = seconds(event.get("timestamp")), number(output.get("time"))
        if schema := obj(dig(event, "config", "response_schema")):
            named = {"name": schema.get("name"), "schema": schema.get("json_schema")}
            wanted = {"type": "json_schema", "json_schema": named}
            call.response_format = read_response_format({"response_format": wanted})
        if any(one.get("parse_error") for one in objects(reply.get("tool_calls"))):
            call.excluded = INCOMPLETE  # the arguments that the model wrote are not logged
        return call

    def _message(self, logged: Json) -> Message:
        raw = self._resolved(logged)
        role = text(raw.get("role"))
        content, reasoning = self._content(raw.get("content"), role)
        if role == "tool":
            error = dig(raw, "error", "message") or raw.get("tool_error")
            content = f"Error: {error}" if error else content
            return from_text(role, content, text(raw.get("tool_call_id")))
        calls = tuple(
            ToolCall(text(one.get("id")), text(one.get("function")), text(one.get("arguments", {})))
            for one in objects(raw.get("tool_calls"))
        )
        reasoning = reasoning or text(raw.get("reasoning"))
        return replace(from_text(role, content), tool_calls=calls, reasoning=reasoning)

    def _content(self, content: Any, role: str) -> tuple[str, str]:
        """The text and the reasoning."""
        if not isinstance(content, list):
            return text(content), ""
        texts: list[Part] = []
        thoughts = []
        for part in objects(content):
            if (kind := part.get("type")) == "text":
                texts.append(text(part.get("text")))
            elif kind in _MEDIA:
                texts.append(MEDIA if role == "assistant" else read_media(part))
            elif kind == "reasoning":
                thoughts += [] if part.get("redacted") else [text(part.get("reasoning"))]
                self._notes.add(Drop(part, SUMMARISED))
            else:
                self._notes.add(Drop(part, "it is a provider's built-in tool or data", seen=True))
        return join_texts([*filter(None, texts)], "\n"), "\n\n".join(filter(None, thoughts))

    def _resolved(self, value: Any) -> Any:
        """Long texts are stored once, as attachments."""
        if isinstance(value, str) and value.startswith(_ATTACHED):
            self._notes.add(Drop(value, REWRITTEN))
            if (key := value.partition("://")[2]) not in self._attachments and len(key) == 32:
                raise ValueError("an attachment of the sample is missing")
            return self._attachments.get(key, value)
        if isinstance(value, dict):
            return {key: self._resolved(member) for key, member in value.items()}
        return list(map(self._resolved, value)) if isinstance(value, list) else value


def _failure(event: Json, chosen: Json) -> str:
    """Inspect logs a provider's refusal of a request as a reply that holds the error's text."""
    output = obj(event.get("output"))
    refused = chosen.get("stop_reason") in ("model_length", "content_filter")
    failed = event.get("error") or event.get("pending") or output.get("error") or not chosen
    return "the model call failed" if failed or (refused and not output.get("usage")) else ""


def _usage(counts: Json) -> Usage | None:
    names = ("input_tokens", "output_tokens", "input_tokens_cache_read", "input_tokens_cache_write")
    sent, got, read, written = (number(counts.get(name)) or 0 for name in names)
    if number(counts.get("total_tokens")) != sent + got:  # older logs count the cache as input
        sent += read + written
    return usage(sent, got, read, written)


def _scores(logged: Json, notes: Notes) -> NamedScores:
    """The first scorer gives the reward if it gives grades. A number might be better when lower."""
    scores: NamedScores = []
    values = {name: dig(one, "value") for name, one in logged.items()}
    for name, value in values.items():
        parts = {f"{name}/{key}": part for key, part in obj(value).items()} or {name: value}
        for label, raw in parts.items():
            if (found := _GRADES.get(text(raw), score(raw))) is not None:
                scores.append((label, found))
        reason = REWRITTEN if isinstance(value, dict) else "it is not a grade or a number"
        notes.add(Drop(name, reason))
    grade = _GRADES.get(text(next(iter(values.values()), None)))
    if grade is not None and not any(name.lower() in REWARD_NAMES for name in values):
        scores.append(("reward", grade))
    notes.add(Drop([dig(one, "metadata") for one in logged.values()], NOT_SENT))
    return scores
