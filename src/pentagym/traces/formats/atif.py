"""Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Stop
from pentagym.traces.records import Branch, Call, Found, Json, Notes, Place, Trace
from pentagym.traces.shapes import row_fields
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
    branches = list(_branches(row, place.notes))
    trace = Trace(
        place.where, branches, text(first(row, "trajectory_id", "session_id")), standalone=True
    )
    if outcome := obj(dig(row, "extra", "pentagym")):
        _add_outcome(trace, outcome)
    elif (folder := place.path.resolve().parent).name == "agent":
        _add_trial(trace, folder.parent)
    yield trace


def _branches(row: Json, notes: Notes) -> Iterator[Branch]:
    for inner in objects(row.get("subagent_trajectories")):
        yield from _branches(inner, notes)
    agent = obj(row.get("agent"))
    branch = Branch([], tools=read_tools(agent.get("tool_definitions")))
    for step in objects(row.get("steps")):
        message, at = _message(step, notes), len(branch.messages)
        if step.get("is_copied_context") or step.get("llm_call_count") == 0:
            branch.context.add(at)
        elif message.role == "assistant":
            model = text(step.get("model_name") or agent.get("model_name")) or None
            cost = number(dig(step, "metrics", "cost_usd"))
            stop = _STOPS.get(text(dig(step, "extra", "stop")), "end")
            metrics = obj(step.get("metrics"))
            extra = obj(metrics.get("extra"))  # where providers' own counts go
            call = Call("", model, read_usage(extra | metrics), cost, stop)
            call.response_format = read_response_format(step.get("extra"))
            row_fields.describe_call(call, obj(step.get("extra")) | step)
            branch.calls[at] = call
        branch.messages += [message, *_results(step, message, notes)]
    yield branch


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


def _results(step: Json, message: Message, notes: Notes) -> Iterator[Message]:
    for result in objects(dig(step, "observation", "results")):
        content = plain(result.get("content"), notes)
        if message.tool_calls:
            yield Message("tool", content, tool_call_id=text(result.get("source_call_id")))
        elif content:
            yield Message("user", content)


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
