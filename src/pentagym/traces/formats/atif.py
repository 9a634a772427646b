"""Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pentagym.core.messages import Message
from pentagym.traces.found import Call, Found, Json, Notes, Place, Thread, Trace
from pentagym.traces.shapes.messages import read_message
from pentagym.traces.shapes.parts import plain
from pentagym.traces.shapes.replies import read_usage
from pentagym.traces.shapes.tools import read_tools
from pentagym.traces.values import dig, first, number, obj, objects, text

NAME = "ATIF"

_LONGEST_SIDE_FILE = 1_000_000


def matches(row: Json, place: Place) -> bool:
    return text(row.get("schema_version")).startswith("ATIF") and "steps" in row


def read(row: Json, place: Place) -> Iterator[Found]:
    threads = list(_threads(row, place.notes))
    trace = Trace(place.where, threads, text(first(row, "trajectory_id", "session_id")), whole=True)
    if (folder := place.path.resolve().parent).name == "agent":
        _add_trial(trace, folder.parent)
    yield trace


def _threads(row: Json, notes: Notes) -> Iterator[Thread]:
    for inner in objects(row.get("subagent_trajectories")):
        yield from _threads(inner, notes)
    agent = obj(row.get("agent"))
    thread = Thread([], tools=read_tools(agent.get("tool_definitions")))
    for step in objects(row.get("steps")):
        said = step | {"role": step.get("source"), "content": step.get("message")}
        message, at = read_message(said, notes)[0], len(thread.messages)
        if step.get("is_copied_context") or step.get("llm_call_count") == 0:
            thread.context.add(at)
        elif message.role == "assistant":
            model = text(step.get("model_name") or agent.get("model_name")) or None
            cost = number(dig(step, "metrics", "cost_usd"))
            thread.calls[at] = Call("", model, read_usage(step.get("metrics")), cost)
        thread.messages += [message, *_results(step, message, notes)]
    yield thread


def _results(step: Json, message: Message, notes: Notes) -> Iterator[Message]:
    for result in objects(dig(step, "observation", "results")):
        content = plain(result.get("content"), notes)
        if message.tool_calls:
            yield Message("tool", content, tool_call_id=text(result.get("source_call_id")))
        elif content:
            yield Message("user", content)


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
