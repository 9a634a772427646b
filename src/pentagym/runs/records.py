"""What a run folder stores: `run.json`, and a rollout as a line of `rollouts.jsonl`.

docs/run-folder.md lists the fields.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from itertools import repeat
from typing import Any

from pentagym.core import jsonio
from pentagym.core.dialects.chat import read_message, read_tool, write_message, write_tool
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import NOT_STORED, Rollout, Score, Tokens, Turn, Usage
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.runs.media import NO_FOLDER, MediaStore

FORMAT_VERSION = 2
"""It adds references to media. A folder with none stays at 1, which older releases open."""

Record = dict[str, Any]

_EXACT = frozenset({str, int, bool, type(None)})


@dataclass
class Timing:
    """Totals over the invocations of an evaluation."""

    seconds: float = 0.0
    attempts: int = 0


@dataclass
class RunRecord:
    """The contents of `run.json`. The keys of `settings` and `results` depend on `kind`."""

    kind: str
    created: str
    settings: dict[str, Any]
    fixed: list[str] = field(default_factory=list)
    """The settings that must match on resume."""
    versions: dict[str, str] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    timing: Timing | None = None
    stopped_at_max_failures: float | None = None
    """The limit that ended the last invocation, if one did."""
    unfinished: str | None = None
    """Why the last invocation did not reach its end. Empty while it runs, and so after a kill."""
    code_changes: list[Record] | None = None
    """Each change that `allow_code_change` let pass: its `time`, and what `changed`."""
    old_scores: bool | None = None
    """Whether this evaluation holds scores of Pentagym 0.1 that may follow its rules."""
    format_version: int = 1

    @classmethod
    def read(cls, stored: Record) -> "RunRecord":
        """Raises ValueError naming a field that is damaged."""
        required = {"kind": str, "created": str, "settings": dict, "fixed": list, "results": dict}
        for name, kind in required.items():
            if not isinstance(stored.get(name), kind):
                raise ValueError(f"its {name!r} is missing or of the wrong type")
        return cls(
            **{name: stored[name] for name in required},
            versions=stored.get("versions", {}),
            timing=Timing(**stored["timing"]) if stored.get("timing") else None,
            code_changes=stored.get("code_changes"),
            old_scores=stored.get("old_scores"),
            stopped_at_max_failures=stored.get("stopped_at_max_failures"),
            unfinished=stored.get("unfinished"),
            format_version=stored.get("format_version", 1),
        )

    def write(self) -> Record:
        stored = vars(self) | {"timing": self.timing and asdict(self.timing)}
        present = {name: value for name, value in stored.items() if value is not None}
        return {"format_version": self.format_version} | present


@dataclass(frozen=True, slots=True)
class InexactTask(Task):
    """A task that was read back with values that were masked, or changed by JSON as sets are."""

    inexact: tuple[str, ...] = ()
    """The changed fields: `answer`, `data.NAME`, or `data` if its keys changed."""


def write_rollout(rollout: Rollout, media: MediaStore = NO_FOLDER) -> Record:
    score = rollout.score
    record = {
        "task_id": rollout.task.id,
        "sample": rollout.sample,
        "status": rollout.status.value,
        "reward": rollout.reward,
    }
    rest = {
        "error": rollout.error,
        "crashed": rollout.crashed or None,
        "ending": rollout.ending and rollout.ending.value,
        "phase": None if rollout.step is None else rollout.phase,
        "step": rollout.step,
        "parts": score and (score.parts or None),
        "reasons": score and (score.reasons or None),
        "seconds": round(rollout.seconds, 4),
        "cost": rollout.cost,
        "inferred_tools": rollout.inferred_tools or None,
        "source": rollout.source,
        "masked_reply": rollout.masked_reply or None,
        "side_usage": {name: write_usage(u) for name, u in rollout.side_usage.items()} or None,
        "task": _write_task(rollout.task, media),
        "turns": [
            write_turn(turn, _inherited_tools(turn.parent, rollout.turns), media)
            for turn in rollout.turns
        ],
        "tail": [write_message(message, media.write) for message in rollout.tail] or None,
    }
    return record | _without_none(rest)


def read_rollout(record: Record, media: MediaStore = NO_FOLDER) -> Rollout:
    reward = record["reward"]
    score = Score(reward, record.get("parts", {}), record.get("reasons", {}))
    turns: list[Turn] = []
    for turn in record["turns"]:
        turns.append(_read_turn(turn, turns, media))
    return Rollout(
        task=_read_task(record["task"], record["task_id"], media),
        sample=record["sample"],
        turns=turns,
        tail=_read_messages(record.get("tail", ()), media),
        status=Status(record["status"]),
        ending=Status(record["ending"]) if "ending" in record else None,
        crashed=record.get("crashed", False),
        score=None if reward is None else score,
        error=record.get("error"),
        seconds=record["seconds"],
        phase=record.get("phase", "eval"),
        step=record.get("step"),
        cost=record.get("cost"),
        inferred_tools=tuple(record.get("inferred_tools", ())),
        source=record.get("source"),
        masked_reply=record.get("masked_reply", False),
        side_usage={name: Usage(**u) for name, u in record.get("side_usage", {}).items()},
        _state=NOT_STORED,
    )


def parse_rollout(line: bytes, media: MediaStore = NO_FOLDER) -> Rollout:
    return read_rollout(jsonio.loads_exact(line), media)


def _read_messages(stored: Any, media: MediaStore) -> tuple[Message, ...]:
    return tuple([_read_message(raw, media) for raw in stored])


def _read_message(raw: Record, media: MediaStore) -> Message:
    return read_message(media.read_within(raw) if type(raw.get("content")) is list else raw)


def _write_task(task: Task, media: MediaStore) -> Record:
    prompt: Any = task.prompt
    if not isinstance(prompt, str):
        prompt = [write_message(message, media.write) for message in prompt]
    record = _without_none(
        {"prompt": prompt, "answer": task.answer, "data": dict(task.data) or None}
    )
    plain = type(task) is Task and type(task.answer) in _EXACT and not task.data
    if not plain and (inexact := _inexact(task)):
        # JSON has no form for media either, so only such a task can hold any.
        own = {name: record[name] for name in ("answer", "data") if name in record}
        if (stored := media.write_within(own)) is not own:
            record |= stored | {"media": True}
            inexact = _inexact(replace(task, **stored))
        if inexact:
            record["inexact"] = inexact
    return record


def _read_task(record: Record, id_: str, media: MediaStore) -> Task:
    prompt = record["prompt"]
    if type(prompt) is list:
        prompt = _read_messages(prompt, media)
    answer, data = record.get("answer"), record.get("data", {})
    if "media" in record:
        answer, data = media.read_within([answer, data])
    given = prompt, answer, id_, data
    return InexactTask(*given, tuple(record["inexact"])) if "inexact" in record else Task(*given)


def _inexact(task: Task) -> list[str]:
    if isinstance(task, InexactTask):
        return list(task.inexact)
    # Any other answer, such as NumPy's True, would be read back as text.
    exact = isinstance(task.answer, str | list | dict | None) and _is_exact(task.answer)
    names = [] if exact else ["answer"]
    for name, value in task.data.items():
        if type(name) is not str:
            return [*names, "data"]
        if not _is_exact(value):
            names.append(f"data.{name}")
    return names


def _is_exact(value: Any) -> bool:
    """Whether the value survives a round trip through JSON."""
    kind = type(value)
    if kind in _EXACT:
        return True
    if kind is list:
        return all(map(_is_exact, value))
    if kind is dict:
        return all(type(key) is str and _is_exact(item) for key, item in value.items())
    if isinstance(value, float):
        return math.isfinite(value)
    # NumPy's boolean, integer and string scalars.
    single = kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return single and value.dtype.kind in "biuU"


def write_turn(turn: Turn, parents_tools: tuple[ToolSpec, ...], media: MediaStore) -> Record:
    """Most fields are empty, and adding those that are not is quicker than dropping the others."""
    record: Record = {} if turn.parent is None else {"parent": turn.parent}
    record["inputs"] = [*map(write_message, turn.inputs, repeat(write := media.write))]
    record["reply"] = write_message(turn.reply, write)
    record["stop"] = turn.stop
    if turn.tools != parents_tools:
        record["tools"] = [write_tool(tool) for tool in turn.tools]
    if turn.usage:
        record["usage"] = write_usage(turn.usage)
    if turn.tokens:
        record["tokens"] = _write_tokens(turn.tokens)
    if turn.model is not None:
        record["model"] = turn.model
    if turn.from_history:
        record["from_history"] = True
    for name in ("name", "time", "seconds", "response_format"):
        if (value := getattr(turn, name)) is not None:
            record[name] = value
    if turn.distilled:
        record["distilled"] = True
    if turn.weight != 1:
        record["weight"] = turn.weight
    return record


def _read_turn(record: Record, turns: list[Turn], media: MediaStore) -> Turn:
    parent, tools = record.get("parent"), record.get("tools")
    return Turn(
        parent=parent,
        inputs=_read_messages(record["inputs"], media),
        reply=_read_message(record["reply"], media),
        tools=_inherited_tools(parent, turns) if tools is None else tuple(map(read_tool, tools)),
        stop=record["stop"],
        usage=Usage(**record["usage"]) if "usage" in record else None,
        tokens=Tokens(**record["tokens"]) if "tokens" in record else None,
        model=record.get("model"),
        from_history=record.get("from_history", False),
        name=record.get("name"),
        time=record.get("time"),
        seconds=record.get("seconds"),
        response_format=record.get("response_format"),
        distilled=record.get("distilled", False),
        weight=record.get("weight", 1.0),
    )


def _inherited_tools(parent: int | None, turns: list[Turn]) -> tuple[ToolSpec, ...]:
    return () if parent is None else turns[parent].tools


def write_usage(usage: Usage) -> Record:
    record = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
    if usage.cached_tokens:
        record["cached_tokens"] = usage.cached_tokens
    if usage.cache_write_tokens:
        record["cache_write_tokens"] = usage.cache_write_tokens
    return record


def _write_tokens(value: Tokens) -> Record:
    return {name: getattr(value, name) for name in value.__slots__}


def _without_none(record: Record) -> Record:
    return {key: value for key, value in record.items() if value is not None}
