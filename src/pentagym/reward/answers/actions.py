"""Rewards for what the policy did, not what it said."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pentagym.core.description import named
from pentagym.core.errors import InputError
from pentagym.core.messages import ToolCall, ToolSpec
from pentagym.core.rollout import Rollout, Score
from pentagym.core.task import Task
from pentagym.reward.answers.values import (
    expected_json,
    parse_json,
    same,
    same_in_any_order,
    unusable,
)
from pentagym.reward.reply import own_text
from pentagym.reward.scoring import Reward

_CALLS = "a list of calls, each with a name and an object of arguments"
_Call = tuple[str, Mapping[str, Any]]


def tool_calls_match(rollout: Rollout) -> float:
    """1 if the policy made the calls in `task.answer` and no others.

    Turns must come in that order; calls within one turn may come in any. An empty list asks for a
    text reply.
    """
    expected = _expected_calls(rollout.task)
    if len(rollout.tool_calls) != len(expected):
        return 0.0
    if not expected:
        return float(bool(own_text(rollout)))
    for turn in rollout.turns:
        made = turn.reply.tool_calls
        due, expected = expected[: len(made)], expected[len(made) :]
        if not same_in_any_order(due, made, partial(_same_call, tools=turn.tools)):
            return 0.0
    return 1.0


def final_state(read: Callable[[Any], Any]) -> Reward:
    """1 if `read(rollout.state)` is the same data as `task.answer`."""
    if not callable(read) or inspect.iscoroutinefunction(read):
        raise InputError(
            "final_state takes a sync function of the state, as in `lambda s: s.cart`."
        )
    return named("final_state", _final_state, read=read)


def _final_state(rollout: Rollout, read: Callable[[Any], Any]) -> Score:
    expected = rollout.task.answer
    if expected is None:
        raise unusable(rollout.task, "the state to end in")
    actual = read(rollout.state)
    if same(expected, actual) or (not isinstance(actual, str) and _same_as_text(expected, actual)):
        return Score(1.0)
    return Score(0.0, reasons={"state": f"it ended as {actual!r:.300}"})


def _same_as_text(expected: Any, actual: Any) -> bool:
    """Tasks keep numbers and truth values as text, and tables keep everything so."""
    try:
        return isinstance(expected, str) and same(parse_json(expected), actual)
    except ValueError:
        return False


def _expected_calls(task: Task) -> list[_Call]:
    answer = expected_json(task, _CALLS)
    calls = [answer] if isinstance(answer, Mapping) else answer
    try:
        if isinstance(calls, list | tuple):
            return [_read_call(call) for call in calls]
    except ValueError:
        pass
    raise unusable(task, _CALLS)


def _read_call(raw: Any) -> _Call:
    call = raw.get("function", raw) if isinstance(raw, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise ValueError("a call needs a name")
    # Arguments under another key, such as "args", would silently be expected to be absent.
    if "arguments" not in call and call.keys() - {"name", "id", "type"}:
        raise ValueError("a call's arguments go under `arguments`")
    return call["name"], _read_arguments(call.get("arguments"))


def _read_arguments(raw: Any) -> Mapping[str, Any]:
    arguments = parse_json(raw.strip() or "{}") if isinstance(raw, str) else raw
    if not isinstance(arguments, Mapping | None):
        raise ValueError("arguments must be an object")
    return arguments or {}


def _same_call(expected: _Call, made: ToolCall, tools: Sequence[ToolSpec]) -> bool:
    name, wanted = expected
    if made.name != name:
        return False
    try:
        given = _read_arguments(made.arguments)
    except ValueError:
        return False
    return same(*with_defaults(name, wanted, given, tools))


def with_defaults(
    name: str, wanted: Mapping[str, Any], given: Mapping[str, Any], tools: Sequence[ToolSpec]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Leaving an argument out is the same as passing its default, or null where it has none."""
    left_out = dict.fromkeys([*wanted, *given]) | _defaults(name, tools)
    return {**left_out, **wanted}, {**left_out, **given}


def _defaults(name: str, tools: Sequence[ToolSpec]) -> dict[str, Any]:
    properties = next((t.parameters.get("properties") for t in tools if t.name == name), None) or {}
    return {key: p.get("default") for key, p in properties.items() if isinstance(p, Mapping)}
