"""Find the variables that outlive a rollout, and tell when their contents change."""

import inspect
import itertools
import sqlite3
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from pentagym.models.protocols import ChatModel

CLASS_ATTRIBUTE = "the class attribute"

_SCALARS = (str, bytes, int, float, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_MAX_VALUES = 20_000
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def snapshot(root: object) -> dict[str, int]:
    """A digest of each global, class attribute and captured variable that `root`'s code names."""
    digests: dict[str, int] = {}
    seen: dict[int, object] = {}  # holding the objects keeps their ids from being used again
    pending: list[tuple[Any, str | None]] = [(root, None)]
    while pending:
        value, package = pending.pop()
        if id(value) in seen or isinstance(value, (*_SCALARS, ChatModel)):
            continue
        seen[id(value)] = value
        if _is_authors(value, package):
            package = _package(value)
            for name, item in _variables(value):
                digests[name] = _digest(item)
                pending.append((item, package))
        pending += [(part, package) for part in _wrapped(value)]
    return digests


def _wrapped(value: Any) -> list[Any]:
    """The code that our own objects, and Python's, hold on an author's behalf."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in list(items)[:200] if callable(item) or _is_ours(item)]
    if isinstance(value, type):
        return [] if _is_ours(value) else list(value.__bases__)
    if isinstance(value, FunctionType):
        return [value.__dict__.get("__wrapped__")]
    return list(getattr(value, "__dict__", {}).values()) if _is_ours(value) else [type(value)]


def _variables(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        yield from _function_variables(value)
        return
    is_class = isinstance(value, type)
    label = CLASS_ATTRIBUTE if is_class else "the attribute"
    owner = (value if is_class else type(value)).__name__
    for name, item in list(getattr(value, "__dict__", {}).items()):
        if not name.startswith("__") or isinstance(item, FunctionType):
            yield f"{label} {owner}.{name}", item


def _function_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, names = function.__code__, _names(function.__code__)
    for name in names & function.__globals__.keys():
        item = function.__globals__[name]
        if not inspect.ismodule(item):
            yield f"the global {name}", item
        elif _is_authors(item, _package(function)):
            yield from ((f"the global {name}.{n}", vars(item)[n]) for n in names & set(vars(item)))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f"the captured variable {name}", cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    yield f"a default argument of {function.__qualname__}", defaults


def _names(code: CodeType) -> set[str]:
    inner = [_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    return set(code.co_names).union(*inner)


def _digest(value: Any) -> int:
    """Breadth first and bounded, so that a large table costs little and its size still counts."""
    marks: list[object] = []
    pending = deque([value])
    while pending and len(marks) < _MAX_VALUES:
        mark, parts = _opened(pending.popleft())
        marks.append(mark)
        pending.extend(parts[: max(0, _MAX_VALUES - len(marks) - len(pending))])
    return hash(tuple(marks))


def _opened(value: Any) -> tuple[object, list[Any]]:
    if isinstance(value, (*_SCALARS, itertools.count)):
        return repr(value), []
    if isinstance(value, dict):
        return len(value), [part for item in list(value.items())[:_MAX_VALUES] for part in item]
    if isinstance(value, _COLLECTIONS):
        return len(value), list(value)
    if isinstance(value, sqlite3.Connection):
        try:
            return value.total_changes, []
        except sqlite3.ProgrammingError:  # closed
            return None, []
    # What other libraries keep inside, such as a logger's cache, is their own affair.
    plain = not callable(value) and not isinstance(value, ChatModel) and _is_authors(value, "")
    return type(value).__name__, list(getattr(value, "__dict__", {}).values()) if plain else []


def _module(value: Any) -> str:
    if inspect.ismodule(value):
        return value.__name__
    owner = value if isinstance(value, type | FunctionType) else type(value)
    return owner.__module__ or ""


def _package(value: Any) -> str:
    return _module(value).partition(".")[0]


def _is_ours(value: Any) -> bool:
    return _package(value) == "pentagym" and not _module(value).startswith("pentagym.envs.")


def _is_authors(value: Any, reached_from: str | None) -> bool:
    """Code handed to us is the author's, and so is what it uses, short of other packages."""
    if _is_ours(value) or _package(value) in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(_module(value)), "__file__", None) or ""
    return reached_from in (None, _package(value)) or not file.startswith(_INSTALLED)
