"""Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from pentagym.core.messages import Message, ToolCall, from_text
from pentagym.core.rollout import Stop
from pentagym.runs.logs.targets import FRAMEWORK
from pentagym.traces.formats.agents.transcript import NOT_SENT, Transcript
from pentagym.traces.records import Branch, Call, Drop, Found, Json, Notes, Place, Trace
from pentagym.traces.shapes import row_fields
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.messages import plain, read_message
from pentagym.traces.shapes.replies import read_usage
from pentagym.traces.shapes.requests import read_response_format, read_tools
from pentagym.traces.shapes.values import dig, first, number, obj, objects, text

NAME = "ATIF"

_LONGEST_SIDE_FILE = 1_000_000
_STOPS: dict[str, Stop] = {"token_limit": "token_limit", "context_limit": "context_limit"}


def matches(row: Json, place: Place) -> bool:
    return text(row.get("schema_version")).startswith("ATIF") and "steps" in row


def read(row: Json, place: Place) -> Iterator[Found]:
    branches = list(_branches(row, place.path.parent, place.notes))
    for order, branch in enumerate(branches):
        branch.time = order  # sub-agents first, so that the agent's own reply is the last
    trace = Trace(
        place.where, branches, text(first(row, "trajectory_id", "session_id")), standalone=True
    )
    if outcome := obj(dig(row, "extra", "pentagym")):
        _add_outcome(trace, outcome)
    elif (folder := place.path.resolve().parent).name == "agent":
        _add_trial(trace, folder.parent)
    yield trace


def _branches(row: Json, folder: Path, notes: Notes) -> Iterator[Branch]:
    for inner in objects(row.get("subagent_trajectories")):
        yield from _branches(inner, folder, notes)
    agent = obj(row.get("agent"))
    transcript = Transcript(read_tools(agent.get("tool_definitions")))
    for step in objects(row.get("steps")):
        message = _message(step | {"message": _with_files(step.get("message"), folder)}, notes)
        if dig(step, "extra", "context_management", "boundary") == "replace":
            # The step's results, and the steps after it, are all that the model sees from here on.
            opening = takewhile(lambda entry: entry.message.role == "system", transcript.entries)
            transcript.rewrite(opening)
            notes.add(Drop(message, NOT_SENT))
        else:
            copied = step.get("is_copied_context") or step.get("llm_call_count") == 0
            made = message.role == "assistant" and not copied
            transcript.add(message, _call(step, agent) if made else None)
        for result in _results(step, message, folder, notes):
            transcript.add(result)
        notes.add(Drop(step.get("extra"), NOT_SENT))
    branches = transcript.branches()
    # Terminus's model writes JSON or XML, which the log rewrites as prose and tool calls.
    if text(agent.get("name")).startswith("terminus") and any(
        message.tool_calls for branch in branches for message in branch.messages
    ):
        notes.add("Terminus rewrote the replies. To train on them, run it with raw_content")
        for call in (call for branch in branches for call in branch.calls.values()):
            call.excluded = FRAMEWORK
    yield from branches


def _call(step: Json, agent: Json) -> Call:
    model = text(step.get("model_name") or agent.get("model_name")) or None
    metrics, extra = obj(step.get("metrics")), obj(step.get("extra"))
    counts = read_usage(obj(metrics.get("extra")) | metrics)  # providers' own counts go in `extra`
    call = Call("", model, counts, number(metrics.get("cost_usd")))
    call.stop = _STOPS.get(text(extra.get("stop")), "end")
    call.response_format = read_response_format(extra)
    row_fields.describe_call(call, extra | step)
    return call


def _message(step: Json, notes: Notes) -> Message:
    """Our export keeps arguments that are no JSON object beside the call, which may lack a name."""
    raw_message = step | {"role": step.get("source"), "content": step.get("message")}
    calls = objects(step.get("tool_calls"))
    written = [dig(call, "extra", "raw_arguments") for call in calls]
    if all(raw is None for raw in written):
        return read_message(raw_message, notes)[0]
    exact = (
        ToolCall(
            text(call.get("tool_call_id")),
            text(call.get("function_name")),
            text(call.get("arguments") if raw is None else raw),
        )
        for call, raw in zip(calls, written, strict=True)
    )
    return replace(
        read_message(raw_message | {"tool_calls": []}, notes)[0], tool_calls=tuple(exact)
    )


def _with_files(content: Any, folder: Path) -> Any:
    """A part names a file beside the trajectory."""
    if not isinstance(content, list):
        return content
    return [
        part | {"source": read_media(part, folder)} if dig(part, "source", "path") else part
        for part in content
    ]


def _results(step: Json, message: Message, folder: Path, notes: Notes) -> Iterator[Message]:
    for result in objects(dig(step, "observation", "results")):
        content = plain(_with_files(result.get("content"), folder), notes)
        if message.tool_calls:
            yield from_text("tool", content, text(result.get("source_call_id")))
        elif content:
            yield from_text("user", content)


def _add_outcome(trace: Trace, outcome: Json) -> None:
    """Read the outcome as `pentagym export` writes it."""
    trace.task_id, trace.answer = text(outcome.get("task_id")), outcome.get("answer")
    trace.error = text(outcome.get("error"))
    for name, raw in (obj(outcome.get("parts")) | {"reward": outcome.get("reward")}).items():
        if (value := number(raw)) is not None:
            trace.scores.append((name, value))


def _add_trial(trace: Trace, trial: Path) -> None:
    """The format has no reward. Harbor keeps it, and the task's name, in the trial's folder."""
    trace.task_id = text(obj(_text_of(trial / "result.json")).get("task_name"))
    rewards = obj(_text_of(trial / "verifier/reward.json"))
    for name, raw in (rewards or {"reward": _text_of(trial / "verifier/reward.txt")}).items():
        if (value := number(raw)) is not None:
            trace.scores.append((name, value))


def _text_of(path: Path) -> str:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size < _LONGEST_SIDE_FILE:
            return path.read_text("utf-8-sig")
    return ""
