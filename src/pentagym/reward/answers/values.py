"""The values that rewards compare: a task's answer, the JSON in a reply, and their equality."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any

from pentagym.core.errors import RewardFailure
from pentagym.core.task import Task

_MAX_DEPTH = 64

_OPENING = re.compile(r'\{\s*["}]|\[\s*(?:[\[\]{"\d-]|true|false|null)')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_STEP = {"{": 1, "[": 1, "}": -1, "]": -1}


def unusable(task: Task, wanted: str) -> RewardFailure:
    """An answer that cannot be used is a defect of the task, so it is never scored as a zero."""
    if task.answer is None:
        return RewardFailure(f"Task {task.id!r} has no answer; this reward needs {wanted}.")
    return RewardFailure(f"The answer of task {task.id!r} is {task.answer!r:.80}, not {wanted}.")


def expected_text(task: Task, wanted: str = "some text") -> str:
    if not isinstance(task.answer, str) or not task.answer.strip():
        raise unusable(task, wanted)
    return task.answer.strip()


def expected_json(task: Task, wanted: str) -> Any:
    """A table's cell can hold only text, so JSON text stands for its value."""
    if task.answer is None:
        raise unusable(task, wanted)
    try:
        return parse_json(task.answer) if isinstance(task.answer, str) else task.answer
    except ValueError:
        raise unusable(task, wanted) from None


def parse_json(text: str) -> Any:
    """Parse strictly, or raise ValueError. A key given twice would be two answers for one field."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += _STEP.get(token[0], 0)
        if depth > _MAX_DEPTH:
            raise ValueError(f"the JSON is nested more than {_MAX_DEPTH} deep")
    return json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)


def find_json(reply: str) -> Any:
    """The whole reply, or the one object or array in its text. Raises ValueError if neither."""
    with suppress(ValueError):
        return parse_json(_FENCE.sub("", reply))
    spans = list(dict.fromkeys(_spans(reply)))
    # Beside an object, "[1]" is a footnote.
    spans = [span for span in spans if "{" in span] or spans
    if not spans:
        raise ValueError("the reply holds no JSON")
    first = parse_json(spans[0])
    if any(json.dumps(parse_json(span)) != json.dumps(first) for span in spans[1:]):
        raise ValueError("the reply holds several JSON values")
    return first


def _spans(text: str) -> Iterator[str]:
    """Outermost brackets only, so that part of a broken value is never taken for the whole."""
    end = 0
    while opening := _OPENING.search(text, end):
        depth, end = 0, len(text)
        for token in _TOKEN.finditer(text, opening.start()):
            depth += _STEP.get(token[0], 0)
            if not depth:
                end = token.end()
                break
        yield text[opening.start() : end]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("the JSON gives a key twice")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("the JSON holds a number that is not finite")
    return number


def same(expected: Any, actual: Any) -> bool:
    """2 is 2.0 and a tuple is a list, but true is not 1 and "2" is not 2."""
    expected, actual = _plain(expected), _plain(actual)
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(
            same(expected[k], actual[k]) for k in actual
        )
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(same, expected, actual))
    if isinstance(expected, list | Set) and isinstance(actual, list | Set):
        return same_in_any_order(expected, actual, same)
    if isinstance(expected, bool) or isinstance(actual, bool):
        return expected is actual
    if isinstance(expected, Real) and isinstance(actual, Real):
        return _same_number(expected, actual)
    return bool(expected == actual)


def same_in_any_order(
    expected: Collection[Any], actual: Collection[Any], match: Callable[[Any, Any], bool]
) -> bool:
    if len(expected) != len(actual):
        return False
    left = list(actual)
    for wanted in expected:
        index = next((i for i, item in enumerate(left) if match(wanted, item)), None)
        if index is None:
            return False
        del left[index]
    return True


def _same_number(expected: Any, actual: Any) -> bool:
    if any(isinstance(n, Integral) and abs(int(n)) > 10**11 for n in (expected, actual)):
        return bool(expected == actual)  # an id, where the last digit counts
    return math.isclose(expected, actual, rel_tol=1e-12)  # 0.1 + 0.2 is 0.3


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    return list(value) if isinstance(value, tuple) else value
