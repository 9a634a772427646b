"""OpenHands' event streams: a list of events, or a conversation's folder with a file for each.

The SDK's events have a `kind`. Those of versions 0.x have an `action` or an `observation`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pentagym.core.messages import Message, Part, ToolCall, from_text, join_texts, parts_in
from pentagym.runs.logs.targets import MEDIA
from pentagym.traces.formats.agents.transcript import NOT_SENT, SUMMARISED, Entry, Transcript
from pentagym.traces.records import Call, Drop, Found, Fragment, Json, Notes, Place, Trace
from pentagym.traces.shapes import row_fields
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.messages import read_message
from pentagym.traces.shapes.replies import is_cut_off, read_usage
from pentagym.traces.shapes.requests import read_tools
from pentagym.traces.shapes.values import dig, first, number, obj, objects, seconds, text

NAME = "OpenHands"

_LISTS = ("history", "events", "items", "trajectory")
_KIND = re.compile(r"\w+Event|Condensation\w*|UserRejectObservation")
_STATE = "base_state.json"
_SUMMARY, _SHOT = "summary", "screenshot_data"
_QUIET = {"null", "recall", "change_agent_state", "condensation_request", "loop_recovery"}
_QUIET |= {"agent_state_changed", "loop_detection"}
_RECALLED = ("repo_instructions", "additional_agent_instructions", "conversation_instructions")
_REBUILT = "a tool call was rebuilt from its action, as the model's own was not logged"
_SCREENSHOT = "the model is assumed to have seen the browser's screenshots, as one with vision does"
# What OpenHands adds to a result before the model sees it.
_ERROR_HEADER = "[An error occurred during execution.]\n"
_WRAPPED = {
    "error": "{}\n[Error occurred in processing last action]",
    "user_rejected": "OBSERVATION:\n{}\n[Last action has been rejected by the user]",
}
_SHELL = {
    "working_dir": "\n[Current working directory: {}]",
    "py_interpreter_path": "\n[Python interpreter: {}]",
    "exit_code": "\n[Command finished with exit code {}]",
}


def matches(row: Json, place: Place) -> bool:
    return is_event(row) or bool(_list_key(row)) or (place.path.name == _STATE and "agent" in row)


def is_event(row: Any) -> bool:
    if not isinstance(row, dict):
        return False
    if _KIND.fullmatch(text(row.get("kind"))):
        return "id" in row or "source" in row
    older = ("action" in row and "args" in row) or ("observation" in row and "content" in row)
    return older and row.get("source") in ("agent", "user", "environment")


def read(row: Json, place: Place) -> Iterator[Found]:
    if not is_event(row) and (key := _list_key(row)):
        trace = _trace(place.where, objects(row[key]))
        error = trace.error
        row_fields.label(trace, row, (key, "metrics"), place.notes)
        trace.standalone, trace.error = True, trace.error or error
        yield trace
        return
    path, order = place.path.absolute(), 0
    if path.parent.name in ("events", "event_cache"):
        if numbered := re.fullmatch(r"event-(\d+)-.*|(\d+)(-\d+)?\.json", path.name):
            order = row["id"] if type(row.get("id")) is int else int(numbered[1] or numbered[2])
            path = path.parent.parent
    elif path.name == _STATE:
        path = path.parent
    yield Fragment(_assemble, str(path), (order, place.where, row))


def _list_key(row: Json) -> str:
    lists = (key for key in _LISTS if isinstance(row.get(key), list))
    return next((key for key in lists if any(map(is_event, row[key][:3]))), "")


def _assemble(rows: Iterable[tuple[int, str, Json]]) -> Iterator[Trace]:
    ordered = sorted(rows, key=lambda row: row[0])
    yield _trace(ordered[0][1], [event for _, _, event in ordered])


def _trace(where: str, events: list[Json]) -> Trace:
    stream, seen = _Stream(), set()
    for at, event in enumerate(events):
        name = text(event.get("id", f"#{at}"))
        if (name, event.get("timestamp")) not in seen:
            seen.add((name, event.get("timestamp")))
            add = stream.add if "kind" in event or "agent" in event else stream.add_older
            add(event, name)
    stream.add_metrics()
    trace = Trace(where, stream.transcript.branches(), standalone=True, notes=stream.notes)
    trace.id, trace.error = text([events[0].get("id"), events[0].get("timestamp")]), stream.error
    return trace


class _Stream:
    def __init__(self) -> None:
        self.transcript, self.notes, self.error = Transcript(), Notes(), ""
        self._calls: dict[str, Call] = {}  # by the response's id
        self._tool_calls: dict[str, str] = {}  # their ids, by the action's
        self._after: dict[str, tuple[list[Entry], int]] = {}  # the history after each event
        self._delegating: list[list[Entry]] = []
        self._state: Json = {}

    def add(self, event: Json, name: str) -> None:
        """Add an event of the SDK, or its saved state."""
        self._go_to(text(event.get("parent_id")))
        kind = event.get("kind") if is_event(event) else None
        if kind == "SystemPromptEvent":
            parts = [event.get("system_prompt"), event.get("dynamic_context")]
            self.transcript.add(from_text("system", _text(parts)), id=name)
            tools = [obj(tool.get("mcp_tool")) or tool for tool in objects(event.get("tools"))]
            # Built-in tools are logged with the name of their arguments' class, not its schema.
            if not any("action_type" in tool for tool in tools):
                self.transcript.tools = read_tools(tools)
        elif kind == "MessageEvent":
            self._add_message(event, name)
        elif kind == "ActionEvent":
            self._add_action(event, name)
        elif kind in ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation"):
            call_id = event.get("tool_call_id") or self._tool_calls.get(
                text(event.get("action_id"))
            )
            if call_id:
                self.transcript.add(from_text("tool", _result(event), text(call_id)), id=name)
            self.notes.add(Drop(event, NOT_SENT))
        elif kind == "Condensation":
            forgotten = set(map(text, event.get("forgotten_event_ids") or ()))
            self._condense(forgotten.__contains__, event.get("summary"))
        elif kind == "ACPToolCallEvent":
            raise ValueError("OpenHands ran another agent, whose model calls it does not log")
        else:
            if kind == "ConversationErrorEvent":
                self.error = f"{text(event.get('code'))}: {text(event.get('detail'))}"
            if kind is None or event.get("key") == "full_state":
                self._state = obj(event.get("value", event))
            elif event.get("key") == "stats":
                self._state = self._state | {"stats": event.get("value")}
            self.notes.add(Drop(event, NOT_SENT))
        self._after[name] = self.transcript.entries, len(self.transcript.entries)

    def _go_to(self, parent: str) -> None:
        """Events form a tree, which branches where the user went back."""
        now = self.transcript.entries
        entries, end = ([], 0) if parent == "__root__" else self._after.get(parent, (now, len(now)))
        if entries is not now or end < len(now):
            self.transcript.rewrite(entries[:end])

    def _add_message(self, event: Json, name: str) -> None:
        raw = obj(event.get("llm_message"))
        role = text(raw.get("role")) or ("assistant" if event.get("source") == "agent" else "user")
        content = _text(raw.get("content"), event.get("extended_content"))
        if role == "assistant":
            reply = Message(role, _marked(content), reasoning=self._reasoning(raw))
            self.transcript.add(reply, self._call(event.get("llm_response_id"), event), name)
        else:
            self.transcript.add(from_text(role, content), id=name)

    def _add_action(self, event: Json, name: str) -> None:
        written = obj(event.get("tool_call"))
        function = obj(written.get("function")) or written
        if (arguments := function.get("arguments")) is None:
            self.notes.add(_REBUILT)
            arguments = {k: v for k, v in obj(event.get("action")).items() if k != "kind"}
        if not (tool := text(function.get("name") or event.get("tool_name"))):
            raise ValueError("a tool call has no name")
        self._tool_calls[name] = text(event.get("tool_call_id") or written.get("id") or name)
        calls = (ToolCall(self._tool_calls[name], tool, text(arguments)),)
        reply = Message("assistant", _marked(_text(event.get("thought"))), calls)
        reply = replace(reply, reasoning=self._reasoning(event))
        self.transcript.add(reply, self._call(event.get("llm_response_id"), event), name)
        self.notes.add(Drop([event.get("action"), event.get("critic_result")], NOT_SENT))

    def _reasoning(self, raw: Json) -> str:
        self.notes.add(Drop(raw.get("responses_reasoning_item"), SUMMARISED))
        blocks = (text(block.get("thinking")) for block in objects(raw.get("thinking_blocks")))
        return text(raw.get("reasoning_content")) or "\n\n".join(filter(None, blocks))

    def _call(self, response_id: Any, event: Json) -> Call:
        """The actions of one reply share a call. Some servers give every response the same id."""
        self.error, name = "", text(response_id)
        latest = self.transcript.entries[-1].call if self.transcript.entries else None
        if latest and name and latest.id == name:
            return latest
        call = Call(name, time=seconds(event.get("timestamp")))
        self._calls[name or f"#{len(self._calls)}"] = call
        return call

    def _condense(self, forgets: Callable[[str], bool], summary: Any) -> None:
        """The summary takes the place of the forgotten events, and of the summary before it."""
        kept: list[Entry] = []
        new = [Entry(Message("user", text(summary)), id=_SUMMARY)] if summary else []
        called: set[str | None] = {None}
        for entry in self.transcript.entries:
            if forgets(entry.id) or (summary and entry.id == _SUMMARY):
                kept, new = kept + new if new else kept, []
            elif entry.message.tool_call_id in called:
                called.update(call.id for call in entry.message.tool_calls)
                kept.append(entry)
        self.transcript.rewrite(kept + new)

    def add_metrics(self) -> None:
        """The SDK keeps models, tokens and cost in its state, apart from the events."""
        llm = obj(dig(self._state, "agent", "llm"))
        every = obj(dig(self._state, "stats", "usage_to_metrics"))
        metrics = obj(every.get(text(llm.get("usage_id"))) or first(every, "agent", "default"))
        for call in self._calls.values():
            call.model = call.model or text(llm.get("model") or metrics.get("model_name")) or None
        for counts in objects(metrics.get("token_usages")):
            if known := self._calls.get(text(counts.get("response_id"))):
                known.usage = read_usage(counts)
        for timing in objects(metrics.get("response_latencies")):
            if known := self._calls.get(text(timing.get("response_id"))):
                known.seconds = number(timing.get("latency"))
        if metrics and self._calls:
            next(reversed(self._calls.values())).cost = number(metrics.get("accumulated_cost"))

    def add_older(self, event: Json, name: str) -> None:
        """Add an event of versions 0.x."""
        kind, facts = first(event, "action", "observation"), obj(first(event, "args", "extras"))
        shown = {key: event.get(key) for key in ("message", "success")}
        self.notes.add(Drop([facts, shown], NOT_SENT))
        if kind == "agent_state_changed" and facts.get("agent_state") == "error":
            self.error = text(facts.get("reason")) or "the agent stopped with an error"
        elif kind == "recall" and "observation" in event:
            notes = [one.get("content") for one in objects(facts.get("microagent_knowledge"))]
            texts = map(text, filter(None, [*map(facts.get, _RECALLED), *notes]))
            if recalled := "\n\n".join(texts):
                self.transcript.add(Message("user", recalled), id=name)
        elif kind in _QUIET or facts.get("hidden"):
            self.notes.add(Drop(event, NOT_SENT))
        elif kind == "system":
            self.transcript.add(Message("system", text(facts.get("content"))), id=name)
            self.transcript.tools = self.transcript.tools or read_tools(facts.get("tools"))
        elif kind == "condensation":
            listed = set(map(text, facts.get("forgotten_event_ids") or ()))
            low, high = (facts.get(f"forgotten_events_{end}_id") for end in ("start", "end"))
            span = range(0) if low is None or high is None else range(low, high + 1)
            self._condense(
                lambda id_: id_ in listed or (id_.isdigit() and int(id_) in span),
                facts.get("summary"),
            )
        elif "observation" in event:
            self._add_older_result(event, facts, name)
        elif event.get("source") == "agent":
            self._add_older_reply(event, facts, name)
        elif content := _older_prompt(text(kind), facts):
            self.transcript.add(from_text("user", content), id=name)

    def _add_older_reply(self, event: Json, args: Json, name: str) -> None:
        kind, about = event["action"], obj(event.get("tool_call_metadata"))
        response = obj(about.get("model_response"))
        self._tool_calls[name] = text(about.get("tool_call_id")) or name
        if choices := objects(response.get("choices")):
            # Each action of a reply repeats the whole response.
            reply = read_message({"role": "assistant"} | choices[0]["message"], self.notes)[0]
            earlier = (entry.message for entry in reversed(self.transcript.entries) if entry.call)
            if reply != next(earlier, None) or text(response.get("id")) not in self._calls:
                self.transcript.add(reply, call := self._call(response.get("id"), event), name)
                call.model = text(response.get("model")) or None
                call.usage = read_usage(response.get("usage"))
                call.stop = "token_limit" if is_cut_off(choices[0].get("finish_reason")) else "end"
        elif kind in ("message", "finish"):
            if content := text(first(args, "content", "final_thought", "thought")):
                self.transcript.add(Message("assistant", content), self._call("", event), name)
        else:
            self.notes.add(_REBUILT)
            given = {k: v for k, v in args.items() if k != "thought" and v not in (None, "")}
            tool = text(about.get("function_name") or kind)
            calls = (ToolCall(self._tool_calls[name], tool, text(given)),)
            reply = Message("assistant", text(args.get("thought")), calls)
            self.transcript.add(reply, self._call("", event), name)
        if kind == "finish" and choices:  # if the user goes on, the model is shown only its text
            *before, last = self.transcript.entries
            said = replace(last.message, tool_calls=())
            self.transcript.rewrite([*before, *([Entry(said, id=name)] if said.content else [])])
        elif kind == "delegate":  # the other agent's events follow, and have a history of their own
            self._delegating.append(self.transcript.entries)
            self.transcript.rewrite([])

    def _add_older_result(self, event: Json, extras: Json, name: str) -> None:
        kind, content = event["observation"], text(event.get("content"))
        call_id = text(dig(event, "tool_call_metadata", "tool_call_id"))
        call_id = call_id or self._tool_calls.get(text(event.get("cause")), "")
        if kind == "delegate" and self._delegating:
            self.transcript.rewrite(self._delegating.pop())
            content = text(dig(extras, "outputs", "content")) or content
        content = _WRAPPED.get(kind, "{}").format(content)
        content = _with_shell_state(content, extras) if kind == "run" else content
        images = _images(extras)
        if extras.get("trigger_by_action") == "browse_interactive" and (
            shot := first(extras, "set_of_marks", "screenshot")
        ):
            self.notes.add(_SCREENSHOT)
            images.append(read_media(shot))
        content = join_texts([content, *images], "")
        if call_id:
            self.transcript.add(from_text("tool", content, call_id), id=name)
        else:
            lead = "\nObserved result of command executed by user:\n" if kind == "run" else ""
            self.transcript.add(from_text("user", join_texts([lead, content], "")), id=name)


def _older_prompt(kind: str, args: Json) -> str:
    if kind == "run":
        return f"User executed the command:\n{text(args.get('command'))}"
    said = text(args.get("content")) if kind == "message" else ""
    return join_texts([said, *_images(args)], "")


def _result(event: Json) -> str:
    if event["kind"] == "AgentErrorEvent":
        return text(event.get("error"))
    if event["kind"] == "UserRejectObservation":
        return f"Action rejected: {text(event.get('rejection_reason'))}"
    observation = obj(event.get("observation"))
    if (
        content := first(observation, "content", "output")
    ) is None and "content" not in observation:
        content = text({k: v for k, v in observation.items() if k not in ("kind", _SHOT)})
    header = _ERROR_HEADER if observation.get("is_error") else ""
    shown = join_texts([header, _with_shell_state(_text(content), observation)], "")
    shot = observation.get(_SHOT) and {"image_urls": [observation[_SHOT]]}
    return _text(shown, shot, event.get("extended_content"))


def _with_shell_state(output: str, result: Json) -> str:
    state = obj(result.get("metadata"))
    known = (key for key in _SHELL if state.get(key) not in (None, "", -1))
    lines = "".join(_SHELL[key].format(state[key]) for key in known)
    return join_texts([text(state.get("prefix")), output, text(state.get("suffix")), lines], "")


def _text(*contents: Any) -> str:
    parts = (p for one in contents for p in (one if isinstance(one, list) else [one]) if p)
    return join_texts([piece for part in parts for piece in _pieces(part) if piece], "\n")


def _pieces(part: Any) -> list[Part]:
    if isinstance(part, dict) and "text" not in part:
        return _images(part) or [read_media(part)]
    return [text(part["text"] if isinstance(part, dict) else part)]


def _images(holder: Json) -> list[Part]:
    return list(map(read_media, holder.get("image_urls") or ()))


def _marked(reply: str) -> str:
    return "\n".join(part if isinstance(part, str) else MEDIA for part in parts_in(reply))
