"""When two values are the same data, though one of them went through JSON."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Set
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any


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
