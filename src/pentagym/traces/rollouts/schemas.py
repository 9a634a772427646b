"""Tool schemas for logs that have none: given in a file, or worked out from the calls."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError
from pentagym.core.messages import ToolSpec
from pentagym.traces.files import read_rows
from pentagym.traces.records import BAD_ROW, Branch, Json, Skip
from pentagym.traces.shapes.requests import read_tools
from pentagym.traces.shapes.values import decoded, obj

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_MOST_TOOLS, _MOST_FIELDS, _DEEPEST, _MOST_AGENTS = 500, 100, 5, 10_000


def read_tools_file(path: Path) -> tuple[ToolSpec, ...]:
    """Read a list of schemas in any dialect, or an object that has one under `tools`."""
    listed: list[Any] = []
    try:
        with path.open("rb") as file:
            for row in read_rows(file, str(path)):
                if isinstance(row, Skip):
                    raise InputError(f"{row.where}: {row.cause}.")
                found = obj(row[1]).get("tools", row[1])
                listed += found if isinstance(found, list) else [found]
        tools = [read_tools([raw]) for raw in listed]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except BAD_ROW:
        tools = []
    if not tools or not all(tools):
        raise InputError(
            f'{path} must list tools, each as {{"name", "description", "parameters"}}.'
        )
    return tuple(tool for found in tools for tool in found or ())


class Schemas:
    """Gives every branch all the tools: listing only those it called would leak the answer."""

    def __init__(self, given: tuple[ToolSpec, ...]) -> None:
        self._given = given
        self._shapes: dict[str, _Shape] = {}
        self._agents: set[str] = set()

    def observe(self, branch: Branch) -> None:
        if branch.tools or self._given:
            return
        for call in (call for message in branch.messages for call in message.tool_calls):
            if call.name in self._shapes or len(self._shapes) < _MOST_TOOLS:
                shape = self._shapes.setdefault(call.name, _Shape())
                if isinstance(arguments := decoded(call.arguments or "{}"), dict):
                    shape.add(arguments, _DEEPEST)
        if _has_calls(branch) and len(self._agents) < _MOST_AGENTS:
            self._agents.add(_agent(branch))

    def supply(self, branch: Branch) -> bool:
        """Give the branch tools if it needs them. Return whether they are inferred."""
        if branch.tools:
            return False
        if self._given:
            branch.tools = self._given
        elif _has_calls(branch) or (branch.tools is None and _agent(branch) in self._agents):
            branch.tools = self.inferred
            return True
        return False

    @cached_property
    def inferred(self) -> tuple[ToolSpec, ...]:
        empty = {"type": "object", "properties": {}}
        shapes = sorted(self._shapes.items())
        return tuple(ToolSpec(name, "", empty | shape.schema()) for name, shape in shapes)


@dataclass
class _Shape:
    """The types and fields that have been seen at one place in a tool's arguments."""

    types: Counter[str] = field(default_factory=Counter)
    fields: dict[str, "_Shape"] = field(default_factory=dict)
    items: "_Shape | None" = None

    def add(self, value: Any, depth: int) -> None:
        self.types[_TYPES[type(value)]] += 1
        if depth and isinstance(value, dict):
            for name, inner in value.items():
                if name not in self.fields and len(self.fields) < _MOST_FIELDS:
                    self.fields[name] = _Shape()
                if name in self.fields:
                    self.fields[name].add(inner, depth - 1)
        elif depth and isinstance(value, list):
            for inner in value:
                self.items = self.items or _Shape()
                self.items.add(inner, depth - 1)

    def schema(self) -> Json:
        types = sorted(self.types.keys() - ({"integer"} if "number" in self.types else set()))
        found: Json = {"type": types[0] if len(types) == 1 else types} if types else {}
        if "object" in types:
            found["properties"] = {name: inner.schema() for name, inner in self.fields.items()}
            always = self.types["object"]
            found["required"] = [n for n, s in self.fields.items() if s.types.total() == always]
        if "array" in types:
            found["items"] = self.items.schema() if self.items else {}
        return found


def _has_calls(branch: Branch) -> bool:
    return any(message.tool_calls for message in branch.messages)


def _agent(branch: Branch) -> str:
    """How its system prompt begins, which tells an agent from the router or judge beside it."""
    system = next((m.content for m in branch.messages[:1] if m.role == "system"), "")
    return re.sub(r"\d", "", system[:60])
