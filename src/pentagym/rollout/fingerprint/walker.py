"""Hash a harness or reward by walking what it is made of: the part that all versions share.

Users' functions count by their source, without comments or layout. Our own objects count by their
`Description`. Our public functions and classes, and Python's, count by name, so that an upgrade
does not end every run in progress.
"""

import ast
import dataclasses
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Hashable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import PurePath
from types import FunctionType
from typing import Any

from pentagym.core.description import Described, Description
from pentagym.core.media import Media
from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.models.scripted import ScriptedModel
from pentagym.runs.masking import mask_secrets

_PLAIN = (str, bytes, int, float, bool, type(None), PurePath, re.Pattern, Enum)
_METHODS = (FunctionType, classmethod, staticmethod, property, cached_property)


class Walker:
    """Computes one digest. Each version overrides the public methods after `digest`."""

    max_depth = 16

    def __init__(self) -> None:
        self._seen: dict[Hashable, int] = {}

    def digest(self, value: Any) -> str:
        text = "\0".join(self._tokens(value, 0))
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]

    def plain(self, value: Any) -> str:
        # A pattern's own repr is cut short.
        return repr((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)

    def substitute(self, value: Any) -> Any:
        """What is hashed in place of `value`."""
        if (description := description_of(value)) is None:
            return value
        subclass = [] if is_ours(type(value)) else [type(value), self.settings(value)]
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

    def function_parts(self, function: Any) -> list[Any]:
        """Of one of our functions, or Python's."""
        cells = cells_of(function).values()
        return [function.__qualname__, [c for c in cells if is_ours(function) or is_setting(c)]]

    def class_parts(self, kind: type) -> list[Any]:
        if is_ours(kind) or is_pythons(kind):
            return [kind.__qualname__]
        members = [item for item in vars(kind).values() if isinstance(item, _METHODS)]
        constants = {
            name: item
            for name, item in vars(kind).items()
            if (name[0] != "_" or name.isupper()) and is_setting(item)
        }
        return [kind.__qualname__, constants, members, kind.__bases__]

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
        if isinstance(value, Media):
            return [value.kind, value.sha256, value.name, value.detail]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if inspect.ismethod(value):
            return [value.__name__, value.__self__]
        if inspect.isfunction(value):
            return self.function_parts(value)
        if inspect.isclass(value):
            return self.class_parts(value)
        if isinstance(value, Environment):
            # One of a mixture. Its tasks have their own digest, and its folder does not count.
            return [value.harness, value.reward, value.max_tokens]
        if hasattr(value, "describe") and hasattr(value, "complete"):  # a judge's or a user's model
            script = [value.script] if isinstance(value, ScriptedModel) else []
            return [*identify_model(value).values(), *script]
        return [type(value), getattr(value, "__wrapped__", None), self.settings(value)]

    def settings(self, value: Any) -> dict[str, Any]:
        if not is_ours(type(value)):
            return own_settings(value)
        if dataclasses.is_dataclass(value):
            return self.fields(value)
        # It has no description, and missing a change would be worse than refusing to resume.
        return dict(getattr(value, "__dict__", {}))

    def _tokens(self, value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield self.plain(value)
            return
        if depth > self.max_depth:
            return
        value = self.substitute(value)
        if (key := self.key(value)) is not None:
            if key in self._seen:
                yield from self.repeated(self._seen[key])
                return
            self._seen[key] = len(self._seen)
        for part in self.parts(value):
            yield from self._tokens(part, depth + 1)


def identify_model(model: ChatModel) -> dict[str, str]:
    """A judge or a user may come back at another address, or with another key, and be the same."""
    described = model.describe()
    options = (name for name in ("extra_body", "template_args") if described.get(name))
    return {"model": described["model"]} | {name: mask_secrets(described[name]) for name in options}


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


def attributes_of(value: Any) -> dict[str, Any]:
    """Of a user's object, without those of any base class of ours."""
    inherited = inherited_attributes(value)
    attributes = getattr(value, "__dict__", {}).items()
    return {name: item for name, item in attributes if name not in inherited}


def own_settings(value: Any) -> dict[str, Any]:
    return {name: item for name, item in attributes_of(value).items() if is_setting(item)}


def inherited_attributes(value: Any) -> set[str]:
    """Those that our base classes keep on a user's subclass. Its description stands for them."""
    bases = filter(is_ours, type(value).__mro__) if description_of(value) else ()
    return {name for base in bases for name in _attributes_used(base)}


@cache
def _attributes_used(kind: type) -> list[str]:
    return re.findall(r"\bself\.(\w+)", inspect.getsource(kind))


def is_setting(value: Any) -> bool:
    """Whether it is code, or a value that cannot change in place."""
    return isinstance(value, (*_PLAIN, tuple, frozenset)) or callable(value)


def is_ours(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module.startswith(("pentagym.", "pydantic")) and not module.startswith("pentagym.envs")


def is_pythons(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return False
    # A user's own file may be called code.py or calendar.py.
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or PurePath(file).is_relative_to(PurePath(ast.__file__).parent)


def source_of(function: Any) -> str:
    """Its text or, failing that, its bytecode. A lambda's lines may hold more or less than it."""
    if function.__code__.co_name != "<lambda>":
        with suppress(OSError, SyntaxError):  # made at a prompt
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return Walker().digest(function.__code__)


def names_in(code: Any) -> list[str]:
    inner = [name for item in code.co_consts if inspect.iscode(item) for name in names_in(item)]
    return [*code.co_names, *inner]


def cells_of(function: Any) -> dict[str, Any]:
    cells = map(_cell, function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
