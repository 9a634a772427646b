"""Digests of a harness or reward, to notice when a resumed run would mix two environments.

They cover code, and the plain values that it was set up with. Comments and layout do not count.
"""

import ast
import dataclasses
import hashlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

from pentagym.environment import Environment

_PLAIN = (str, bytes, int, float, bool, type(None), PurePath, re.Pattern, Enum)
_MAX_DEPTH = 12


def describe_environment(env: Environment) -> dict[str, str]:
    return {"harness_digest": digest(env.harness), "reward_digest": digest(env.reward)}


def digest(value: Any) -> str:
    text = "\0".join(_describe(value, set(), 0))
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _describe(value: Any, seen: set[int], depth: int) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
        return
    if depth > _MAX_DEPTH:
        return
    if inspect.isfunction(value) or inspect.isclass(value):
        if id(value) in seen:
            return
        seen.add(id(value))
    for part in _parts(value):
        yield from _describe(part, seen, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__name__, value.__self__]
    if inspect.isfunction(value):
        return _function_parts(value)
    if inspect.isclass(value):
        return _class_parts(value)
    if hasattr(value, "describe") and hasattr(value, "complete"):  # a judge's or a user's model
        return [value.describe()["model"]]
    return [type(value), getattr(value, "__wrapped__", None), _settings(value)]


def _function_parts(function: Any) -> list[Any]:
    # Our own code is left out, so that an upgrade does not end every run in progress.
    code = function.__qualname__ if _is_ours(function) else _source(function)
    cells = [_cell(cell) for cell in function.__closure__ or ()]
    captured = [cell for cell in cells if _is_ours(function) or _is_setting(cell)]
    if _is_ours(function):
        return [code, captured]
    used = {name: function.__globals__.get(name) for name in _names(function.__code__)}
    # Other globals, such as counters and caches, change while a run goes on.
    helpers = [
        item
        for name, item in used.items()
        if (name.isupper() and _is_setting(item))
        or (callable(item) and getattr(item, "__module__", None) == function.__module__)
    ]
    return [code, function.__defaults__, function.__kwdefaults__, captured, helpers]


def _class_parts(kind: type) -> list[Any]:
    if _is_ours(kind) or kind.__module__ == "builtins":
        return [kind.__qualname__]
    members = [item for item in vars(kind).values() if inspect.isfunction(item)]
    constants = {n: item for n, item in vars(kind).items() if n[0] != "_" and _is_setting(item)}
    return [kind.__qualname__, constants, members, kind.__bases__]


def _settings(value: Any) -> dict[str, Any]:
    if not _is_ours(type(value)):
        fields = getattr(value, "__dict__", {})
        return {name: item for name, item in fields.items() if _is_setting(item)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _is_setting(value: Any) -> bool:
    """Containers that can change are taken for a function's working memory."""
    return isinstance(value, (*_PLAIN, tuple, frozenset)) or callable(value)


def _is_ours(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module.startswith(("pentagym.", "pydantic")) and not module.startswith("pentagym.envs")


def _source(function: Any) -> str:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):  # made at a prompt, or a lambda in the middle of a statement
        code = function.__code__
        constants = [item for item in code.co_consts if isinstance(item, _PLAIN)]
        return repr((code.co_code, code.co_names, constants))


def _names(code: Any) -> list[str]:
    inner = [name for item in code.co_consts if inspect.iscode(item) for name in _names(item)]
    return [*code.co_names, *inner]


def _cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
