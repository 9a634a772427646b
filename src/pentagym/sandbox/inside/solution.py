"""Runs beside the solution, and serves the tests' requests. Nothing that it returns is trusted."""
# ruff: noqa: PTH109 (importing pathlib would slow every start)

from __future__ import annotations

import importlib
import json
import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pentagym.sandbox.inside.values import Channel, decode, encode

_objects: dict[int, Any] = {}


def _public_names(module: ModuleType) -> list[str]:
    found = vars(module).items()
    return [name for name, item in found if name[0] != "_" and not isinstance(item, ModuleType)]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "import": importlib.import_module,
    "names": _public_names,
    "call": lambda function, kwargs, *args: function(*args, **kwargs),
    "has instance": lambda kind, value: isinstance(value, kind),
    **{f.__name__: f for f in (getattr, setattr, operator.getitem, operator.setitem)},
    **{f.__name__: f for f in (iter, next, len, bool, str, repr)},
}


def _reference(value: Any) -> list[Any]:
    _objects[id(value)] = value
    if not (isinstance(value, type) and issubclass(value, Exception)):
        return ["object", id(value)]
    if value.__module__ == "builtins":
        return ["builtin error", value.__name__]
    base = next(base for base in value.__bases__ if issubclass(base, Exception))
    return ["error", [id(value), value.__name__, _reference(base)]]


def _answer(operation: str, encoded: Any) -> dict[str, Any]:
    arguments = decode(encoded, lambda _, key: _objects[key])
    try:
        answer = {"value": encode(_OPERATIONS[operation](*arguments), _reference)}
    except Exception as error:
        answer = {"raised": _reference(type(error)), "message": str(error)}
    after = encode(arguments, _reference)
    return answer if after == encoded else {**answer, "arguments": after}


def main() -> None:
    channel = Channel()
    sys.path.insert(0, os.getcwd())
    answer: Any = "ready"
    while request := channel.exchange(answer):
        answer = _answer(*json.loads(request))
