"""Hash a harness or reward by walking all that it is made of.

Users' code counts by its source, without comments or layout, and by the plain values that it was
set up with. Our own objects count by their `Description`. Our public functions and classes, and
Python's, count by name, so that an upgrade does not end every run in progress.

Any change to what is hashed here needs a new version of the digest.
"""

import ast
import dataclasses
import hashlib
import inspect
import linecache
import re
import sys
import textwrap
from collections.abc import Hashable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from pathlib import PurePath
from types import FunctionType
from typing import Any

from pentagym.core.description import Described, Description
from pentagym.environment.environment import Environment
from pentagym.models.scripted import ScriptedModel

_PLAIN = (str, bytes, int, float, bool, type(None), PurePath, re.Pattern, Enum)
_METHODS = (FunctionType, classmethod, staticmethod, property, cached_property)
_MAX_DEPTH = 16


class Walker:
    """Computes one digest. An older version overrides the public methods after `digest`."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, int] = {}

    def digest(self, value: Any) -> str:
        text = "\0".join(self._tokens(value, 0))
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]

    def substitute(self, value: Any) -> Any:
        """What is hashed in place of `value`."""
        if (description := description_of(value)) is None:
            return value
        subclass = [] if is_ours(type(value)) else [type(value), own_settings(value)]
        given = sorted(item for item in description.arguments.items() if item[1] is not None)
        return [*subclass, description.name, *(part for item in given for part in item), "end"]

    def key(self, value: Any) -> Hashable | None:
        """A value with a key is walked only once, which also ends cycles."""
        return id(value) if inspect.isfunction(value) or inspect.isclass(value) else None

    def repeated(self, position: int) -> list[str]:
        """The tokens for a value that was walked before."""
        return [f"#{position}"]

    def fields(self, record: Any) -> dict[str, Any]:
        """Of one of our dataclasses. Defaults do not count, so that a field can be added."""
        values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
        return {
            field.name: value
            for field, value in values
            if type(value) is not type(field.default) or value != field.default
        }

    def code_of(self, function: Any) -> Any:
        """The function without `functools.wraps`, which gives it another's module and source."""
        if not hasattr(function, "__wrapped__"):
            return function
        bare = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        bare.__defaults__, bare.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return bare

    def parts(self, value: Any) -> list[Any]:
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
            return _function_parts(self.code_of(value))
        if inspect.isclass(value):
            return _class_parts(value)
        if isinstance(value, Environment):
            # One of a mixture. Its tasks have their own digest, and its folder does not count.
            return [value.harness, value.reward, value.max_tokens]
        if hasattr(value, "describe") and hasattr(value, "complete"):  # a judge's or a user's model
            script = [value.script] if isinstance(value, ScriptedModel) else []
            return [value.describe()["model"], *script]
        return [type(value), getattr(value, "__wrapped__", None), self._settings(value)]

    def _settings(self, value: Any) -> dict[str, Any]:
        if not is_ours(type(value)):
            return own_settings(value)
        if dataclasses.is_dataclass(value):
            return self.fields(value)
        # It has no description, and missing a change would be worse than refusing to resume.
        return dict(getattr(value, "__dict__", {}))

    def _tokens(self, value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            # A pattern's own repr is cut short.
            yield repr((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)
            return
        if depth > _MAX_DEPTH:
            return
        value = self.substitute(value)
        if (key := self.key(value)) is not None:
            if key in self._seen:
                yield from self.repeated(self._seen[key])
                return
            self._seen[key] = len(self._seen)
        for part in self.parts(value):
            yield from self._tokens(part, depth + 1)


def description_of(value: Any) -> Description | None:
    # The type is asked, since a user's proxy may pass every attribute on to one of our objects.
    if not issubclass(type(value), Described):
        return None
    described: Described = value
    try:
        return described.__fingerprint__()
    except AttributeError:
        if is_ours(type(value)):
            raise
        return None  # a user's subclass that never calls our constructor


def own_settings(value: Any) -> dict[str, Any]:
    """The attributes of a user's object, without those of any base class of ours."""
    inherited = inherited_attributes(value)
    attributes = getattr(value, "__dict__", {}).items()
    return {name: item for name, item in attributes if name not in inherited and is_setting(item)}


def inherited_attributes(value: Any) -> set[str]:
    """Those that our base classes keep on a user's subclass. Its description stands for them."""
    bases = filter(is_ours, type(value).__mro__) if description_of(value) else ()
    return {name for base in bases for name in _attributes_used(base)}


@cache
def _attributes_used(kind: type) -> list[str]:
    return re.findall(r"\bself\.(\w+)", inspect.getsource(kind))


def is_setting(value: Any) -> bool:
    """Containers that can change are taken for a function's working memory."""
    return isinstance(value, (*_PLAIN, tuple, frozenset)) or callable(value)


def is_ours(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module.startswith(("pentagym.", "pydantic")) and not module.startswith("pentagym.envs")


def _is_pythons(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return False
    # A user's own file may be called code.py or calendar.py.
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or PurePath(file).is_relative_to(PurePath(ast.__file__).parent)


def _class_parts(kind: type) -> list[Any]:
    if is_ours(kind) or _is_pythons(kind):
        return [kind.__qualname__]
    members = [item for item in vars(kind).values() if isinstance(item, _METHODS)]
    constants = {
        name: item
        for name, item in vars(kind).items()
        if (name[0] != "_" or name.isupper()) and is_setting(item)
    }
    return [kind.__qualname__, constants, members, kind.__bases__]


def _function_parts(function: Any) -> list[Any]:
    cells = [_cell(cell) for cell in function.__closure__ or ()]
    captured = [cell for cell in cells if is_ours(function) or is_setting(cell)]
    if is_ours(function) or _is_pythons(function):
        return [function.__qualname__, captured]
    used = {name: function.__globals__.get(name) for name in _names(function.__code__)}
    # Other globals, such as counters and caches, change while a run goes on.
    helpers = [
        item
        for name, item in used.items()
        if (name.isupper() and is_setting(item))
        or (callable(item) and getattr(item, "__module__", None) == function.__module__)
    ]
    code, written = _source(function), _assignments(function, list(used))
    return [code, function.__defaults__, function.__kwdefaults__, captured, helpers, written]


def _source(function: Any) -> str:
    """Its text or, failing that, its bytecode. A lambda's lines may hold more or less than it."""
    if function.__code__.co_name != "<lambda>":
        with suppress(OSError, SyntaxError):  # made at a prompt
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return Walker().digest(function.__code__)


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


def _names(code: Any) -> list[str]:
    inner = [name for item in code.co_consts if inspect.iscode(item) for name in _names(item)]
    return [*code.co_names, *inner]


def _cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
