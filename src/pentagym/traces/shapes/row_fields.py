"""The fields that people log beside a conversation, under their usual names."""

import hashlib
import re
from collections.abc import Collection

from pentagym.core import jsonio
from pentagym.system.readers import check_depth
from pentagym.traces.records import REWARD_NAMES, Call, Json, Notes, Trace
from pentagym.traces.shapes.spans import TASK_IDS, fill
from pentagym.traces.shapes.values import elapsed, first, number, obj, seconds, snake, text

_SCORE = re.compile(
    r"(is|was)?_?(reward|score|success(ful)?|(re)?solved|passed|correct|rating)", re.IGNORECASE
)
_STARTS = ("timestamp", "requested_at", "created_at", "created", "start_time", "time")
_LONGEST_FIELD = 20_000


def task_id(row: Json) -> str:
    return text(first(obj(row.get("metadata")) | row, *TASK_IDS, "_ng_task_index"))


def scores(row: Json, notes: Notes) -> list[tuple[str, float]]:
    labels = (obj(row.get("metadata")) | row).items()
    own = {name: raw for name, raw in labels if raw is not None and _SCORE.fullmatch(name)}
    named = (obj(row.get("metrics")) if "reward" in row else {}) | obj(row.get("scores")) | own
    if any(
        raw and _score(raw) is None for name, raw in own.items() if name.lower() in REWARD_NAMES
    ):
        notes.add("its reward or score is not a number")
    return [(name, value) for name, raw in named.items() if (value := _score(raw)) is not None]


def cost(row: Json) -> float | None:
    return number(first(row, "cost", "cost_usd", "total_cost", "agent_cost"))


def describe_call(call: Call, row: Json) -> None:
    """Add the name, time and latency that a row or a message gives, unless they are known."""
    labels = snake(obj(row.get("metadata")) | row)
    time = seconds(first(labels, *_STARTS))
    millis = number(first(labels, "latency_ms", "duration_ms", "response_time_ms", "elapsed_ms"))
    taken = number(first(labels, "latency_s", "latency_seconds", "duration_s", "duration_seconds"))
    taken = taken or elapsed(time, seconds(first(labels, "end_time", "received_at")))
    taken = taken or (millis and millis / 1000) or number(first(labels, "latency", "duration"))
    name = first(labels, "span_name", "generation_name", "name")
    fill(call, Call(name=name if isinstance(name, str) else None, time=time, seconds=taken))


def label(trace: Trace, row: Json, used: Collection[str], notes: Notes) -> None:
    """Copy a conversation row's labels to its trace. `used` names the fields of its messages."""
    trace.id = hashlib.sha256(jsonio.dumps(row)).hexdigest()
    trace.task_id, trace.scores, trace.answer = task_id(row), scores(row, notes), row.get("answer")
    trace.standalone = bool(trace.scores or trace.task_id or row.get("id") is not None)
    trace.error = text(row.get("error") or None)
    rest = {key: value for key, value in row.items() if key not in used and value is not None}
    check_depth(rest)
    # The long ones are token ids and copies of the conversation.
    trace.data = {
        key: value
        for key, value in rest.items()
        if key not in ("answer", "task_id", "reward", "error") and len(text(value)) < _LONGEST_FIELD
    }


def _score(raw: object) -> float | None:
    return number({"true": 1, "false": 0}.get(raw.lower(), raw) if isinstance(raw, str) else raw)
