"""Python functions as tools: a schema for the model, and checked arguments for the function.

MERGED: The tools that a rollout may call, whoever provides them.
"""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

import docstring_parser
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from pentagym.core.errors import Crash, Failure, InputError, LimitReached, PentagymError, describe
from pentagym.core.messages import ToolSpec
from pentagym.harness.episode import Episode
from pentagym.system import threads
from pentagym.system.clock import TimeLimit

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__pentagym_tool__"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def tool(method: F, /) -> F:
    """Mark a method of a tool class as one that the model may call."""
    setattr(method, _MARK, True)
    return method


class Tool:
    def __init__(self, function: Callable[..., Any], *, is_method: bool = False) -> None:
        self.function = function
        self.is_method = is_method
        named = function.func if isinstance(function, partial) else function
        name = getattr(named, "__name__", "")
        if not callable(function) or not _NAME.fullmatch(name):
            raise InputError(
                f"{function!r} cannot be a tool: give a function whose name has at most 64 ASCII "
                "letters, digits and underscores, or a class (not an instance) with methods "
                "marked @pg.tool."
            )
        doc = docstring_parser.parse(inspect.getdoc(named) or "")
        try:
            self._parameters = _parameters(function)[is_method:]
            self._arguments = _arguments_model(name, self._parameters)
            schema = _schema(self._arguments, doc)
        except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
            cause = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
            raise InputError(f"Cannot make a schema for the tool {name}: {cause}") from None
        self.spec = ToolSpec(name, (doc.description or "").strip(), schema)

    @property
    def origin(self) -> str:
        return "a method" if self.is_method else "a function"

    async def run(self, arguments: str, state: Any) -> str:
        """The text to show the model, which is how it learns of its own mistakes too."""
        try:
            try:
                checked = self._arguments.model_validate_json(arguments.strip() or "{}")
            except pydantic.ValidationError as error:
                return f"Error: wrong arguments for {self.spec.name}: {_problems(error)}"
            args, kwargs = ([state] if self.is_method else []), {}
            for parameter, value in zip(self._parameters, vars(checked).values(), strict=True):
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    args.append(value)
                else:
                    kwargs[parameter.name] = value
            return _text(await threads.call(self.function, *args, **kwargs))
        except (Failure, LimitReached, PentagymError):
            raise
        except Exception as error:
            return f"Error: {describe(error)}"


def tools_of(kind: type) -> list[Tool]:
    """A class's marked methods, in the order written. An override keeps its parent's mark."""
    names = dict.fromkeys(
        name
        for parent in reversed(kind.__mro__)
        for name, member in vars(parent).items()
        if hasattr(member, _MARK) or hasattr(getattr(member, "__func__", None), _MARK)
    )
    if not names:
        raise InputError(f"{kind.__name__} has no tools. Mark its methods with @pg.tool.")
    return [
        Tool(getattr(kind, name), is_method=inspect.isfunction(inspect.getattr_static(kind, name)))
        for name in names
    ]


class _NoTitles(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    # What a partial has bound is the author's to set, and may be a secret.
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise TypeError("*args and **kwargs have no schema; name each parameter")
    return [p for p in parameters if p.name not in bound]


def _arguments_model(name: str, parameters: list[inspect.Parameter]) -> type[pydantic.BaseModel]:
    # Fields go by number, with the real names as aliases: pydantic reserves names such as `json`.
    fields: dict[str, Any] = {
        f"p{index}": (
            Any if p.annotation is p.empty else p.annotation,
            ... if p.default is p.empty else p.default,
        )
        for index, p in enumerate(parameters)
    }
    config = pydantic.ConfigDict(
        extra="forbid", alias_generator=lambda field: parameters[int(field[1:])].name
    )
    return pydantic.create_model(name, __config__=config, **fields)


def _schema(arguments: type[pydantic.BaseModel], doc: docstring_parser.Docstring) -> dict[str, Any]:
    schema = arguments.model_json_schema(schema_generator=_NoTitles)
    for described in doc.params:
        if described.arg_name in schema["properties"] and described.description:
            schema["properties"][described.arg_name].setdefault(
                "description", described.description
            )
    rest: dict[str, Any] = {key: schema[key] for key in ("required", "$defs") if key in schema}
    return {"type": "object", "properties": schema["properties"], **rest}


def _problems(error: pydantic.ValidationError) -> str:
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors()
    )


def _text(result: Any) -> str:
    if isinstance(result, str):
        return result
    try:
        return pydantic_core.to_json(result, fallback=str).decode()
    except ValueError:
        return str(result)


class Runnable(Protocol):
    @property
    def spec(self) -> ToolSpec: ...

    @property
    def origin(self) -> str:
        """Where it comes from, in words for an error."""

    async def run(self, arguments: str, state: Any) -> str: ...


class Toolbox:
    def __init__(self, tools: Iterable[Runnable], *, in_order: bool) -> None:
        self.in_order = in_order
        """Calls on shared state run in the order written, so that the outcome can be repeated."""
        self.tools: dict[str, Runnable] = {}
        for tool in tools:
            if (first := self.tools.setdefault(tool.spec.name, tool)) is not tool:
                raise InputError(
                    f"Two tools are named {tool.spec.name}: {first.origin} and {tool.origin}. "
                    "Rename a function, or choose a server's tools with pg.MCP(..., tools=[...])."
                )
        self.specs = tuple(tool.spec for tool in self.tools.values())

    async def run(self, episode: Episode, name: str, arguments: str) -> str:
        """The text to show the model."""
        if name not in self.tools:
            return refusal(name, self.tools)
        seconds = episode.limits.tool_timeout
        limit = TimeLimit(seconds)
        try:
            async with limit:
                return await self.tools[name].run(arguments, episode.state)
        except TimeoutError:
            # It may still be running and changing the state, so nothing after this can be trusted.
            kind = Failure if limit.stalled() else Crash
            raise kind(f"The tool {name} took over {seconds:g} s (--tool-timeout).") from None


def refusal(name: str, known: Iterable[str]) -> str:
    problem = f"unknown tool {name!r}" if name else "the call is not valid JSON with a name"
    return f"Error: {problem}. The tools are: {', '.join(known)}."
