"""Digests of a harness or reward, to notice when a resumed run would mix two environments.

They cover code, and the plain values that it was set up with. Comments and layout do not count.
Of our own objects they cover the names of classes, functions and attributes, private ones too, so
renaming one stops users' runs from resuming. tests/rollout/test_identity.py pins typical digests.
"""

import ast
import dataclasses
import hashlib
import inspect
import linecache
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import FunctionType
from typing import Any

from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.models.scripted import ScriptedModel
from pentagym.reward.scoring import name_of
from pentagym.tasks.source import TaskSource

_PLAIN = (str, bytes, int, float, bool, type(None), PurePath, re.Pattern, Enum)
_METHODS = (FunctionType, classmethod, staticmethod, property, cached_property)
_MAX_DEPTH = 16
_MADE_BY_CODE = re.compile(r"(the \S+ side of )*(the task list|generate\()")


def describe_environment(env: Environment) -> dict[str, str]:
    return {"harness_digest": digest(env.harness), "reward_digest": digest(env.reward)}


def describe_tasks(env: Environment) -> dict[str, str | None]:
    held_out = None if env.eval_tasks is None else env.eval_tasks.scan().digest
    return {"tasks_digest": env.tasks.scan().digest, "eval_tasks_digest": held_out}


def name_stages(env: Environment, tasks: TaskSource) -> dict[str, str]:
    """For people to read. Unlike the digests, these may change when a run is resumed."""
    parts = list(env._parts.values()) or [env]
    harnesses: list[Any] = [part.harness for part in parts]
    # Tasks that code makes have no name but that of their environment's file.
    made = _MADE_BY_CODE.match(tasks.name)
    return {
        "tasks_name": ", ".join(env._parts) or (made and env._file_name) or tasks.name,
        "harness_name": ", ".join(dict.fromkeys(map(name_of, harnesses))),
        "reward_name": ", ".join(dict.fromkeys(name_of(part.reward) for part in parts)),
    }


def describe_script(model: ChatModel) -> dict[str, str]:
    """Every scripted model has the same name, so it is the script that tells them apart."""
    script = _script(model)
    return {"script_digest": digest(script)} if script else {}


def digest(value: Any) -> str:
    text = "\0".join(_describe(value, set(), 0))
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _describe(value: Any, seen: set[int], depth: int) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        # A pattern's own repr is cut short.
        yield repr((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)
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
    if inspect.iscode(value):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__name__, value.__self__]
    if inspect.isfunction(value):
        return _function_parts(value)
    if inspect.isclass(value):
        return _class_parts(value)
    if isinstance(value, Environment):
        # One of a mixture. Its tasks have their own digest, and where it lies does not count.
        return [value.harness, value.reward, value.max_tokens]
    if hasattr(value, "describe") and hasattr(value, "complete"):  # a judge's or a user's model
        return [value.describe()["model"], *_script(value)]
    return [type(value), getattr(value, "__wrapped__", None), _settings(value)]


def _script(model: object) -> list[Any]:
    return [getattr(model, "_script", None)] if isinstance(model, ScriptedModel) else []


def _function_parts(function: Any) -> list[Any]:
    # Our own code and Python's are left out, so that an upgrade does not end every run in progress.
    named_only = _is_ours(function) or _is_pythons(function)
    code = function.__qualname__ if named_only else _source(function)
    cells = [_cell(cell) for cell in function.__closure__ or ()]
    captured = [cell for cell in cells if _is_ours(function) or _is_setting(cell)]
    if named_only:
        return [code, captured]
    used = {name: function.__globals__.get(name) for name in _names(function.__code__)}
    # Other globals, such as counters and caches, change while a run goes on.
    helpers = [
        item
        for name, item in used.items()
        if (name.isupper() and _is_setting(item))
        or (callable(item) and getattr(item, "__module__", None) == function.__module__)
    ]
    written = _assignments(function, list(used))
    return [code, function.__defaults__, function.__kwdefaults__, captured, helpers, written]


def _assignments(function: Any, names: list[str]) -> list[str]:
    """How the file sets these globals. Unlike their values, that stays the same during a run."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    statements = _top_level_assignments("".join(linecache.getlines(file)))
    return [text for targets, text in statements if not targets.isdisjoint(names)]


@lru_cache(maxsize=16)
def _top_level_assignments(source: str) -> list[tuple[set[str], str]]:
    try:
        body = ast.parse(source).body
    except SyntaxError:  # a notebook's cell
        return []
    found = []
    for statement in body:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            targets = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            found.append((targets, ast.unparse(statement)))
    return found


def _class_parts(kind: type) -> list[Any]:
    if _is_ours(kind) or _is_pythons(kind):
        return [kind.__qualname__]
    members = [item for item in vars(kind).values() if isinstance(item, _METHODS)]
    constants = {
        name: item
        for name, item in vars(kind).items()
        if (name[0] != "_" or name.isupper()) and _is_setting(item)
    }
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


def _is_pythons(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return False
    # A user's own file may be called code.py or calendar.py.
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or PurePath(file).is_relative_to(PurePath(ast.__file__).parent)


def _source(function: Any) -> Any:
    """Its text or, failing that, its bytecode. A lambda's lines may hold more or less than it."""
    if function.__code__.co_name != "<lambda>":
        with suppress(OSError, SyntaxError):  # made at a prompt
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return digest(function.__code__)


def _names(code: Any) -> list[str]:
    inner = [name for item in code.co_consts if inspect.iscode(item) for name in _names(item)]
    return [*code.co_names, *inner]


def _cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
