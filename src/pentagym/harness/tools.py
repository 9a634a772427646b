"""Tools: where a rollout's come from (`ToolSource`), and how they are run (`Toolbox`).

`ToolSet` is the source made from a user's `tools` argument. `Tool` wraps one Python function, with
a schema for the model and validated arguments for the function. `SchemaTool` is given its schema.
"""

import asyncio
import inspect
import operator
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import docstring_parser
import pydantic
import pydantic_core

from pentagym.core.description import Description
from pentagym.core.dialects.chat import read_tool
from pentagym.core.dialects.parts import read_media
from pentagym.core.errors import Crash, Failure, InputError, LimitReached, PentagymError, describe
from pentagym.core.media import Image, Media, Pdf, is_pillow
from pentagym.core.messages import (
    MediaText,
    Message,
    ToolCall,
    ToolSpec,
    from_text,
    join_texts,
    parts_in,
)
from pentagym.core.task import Task
from pentagym.harness.episode import Episode
from pentagym.harness.parameters import Parameters
from pentagym.system import threads
from pentagym.system.clock import TimeLimit

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__pentagym_tool__"
_PART_KEYS = {"type", "image_url", "detail", "source", "data", "mimeType", "cache_control"}
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolSource(Protocol):
    """Provides each rollout's tools, which may differ by task.

    Subclass it explicitly: a user's own tool class may well have an `open` and a `close` too.
    """

    differs_by_task: bool = True

    async def open(self, episode: Episode) -> "Toolbox":
        """This rollout's tools. What must be released after the reward goes on its `resources`."""

    async def close(self) -> None:
        """Release what rollouts share. Called when a run ends."""
        return


class RunnableTool(Protocol):
    @property
    def spec(self) -> ToolSpec: ...

    @property
    def origin(self) -> str:
        """Where the tool comes from, for error messages."""

    async def run(self, arguments: str, state: Any) -> str:
        """The text, or `MediaText`, to show the model. Its own mistakes are reported there too."""


class Done(MediaText):
    """Return `Done(result)` from a tool to end the rollout. The result is its last message."""

    def __new__(cls, result: Any = "") -> Self:
        return cls.of(parts_in(_text(result)))


@dataclass(slots=True)
class Observation:
    """The response to a reply, from the tools or from the user."""

    messages: Sequence[Message] = ()
    done: bool = False
    """Whether the rollout ends here, so that the messages are recorded but never answered."""


class Toolbox(ToolSource):
    """One rollout's tools. As a `ToolSource`, it gives the same tools for every task."""

    differs_by_task = False

    def __init__(self, tools: Iterable[RunnableTool], *, in_order: bool) -> None:
        self.in_order = in_order
        """Calls on shared state run in the order written, so that the outcome can be repeated."""
        self.tools: dict[str, RunnableTool] = {}
        for tool in tools:
            if (first := self.tools.setdefault(tool.spec.name, tool)) is not tool:
                raise InputError(
                    f"Two tools are named {tool.spec.name}: {first.origin} and {tool.origin}. "
                    "Rename a function, or choose a server's tools with pg.MCP(..., tools=[...])."
                )
        self.specs = tuple(tool.spec for tool in self.tools.values())

    async def open(self, episode: Episode) -> "Toolbox":
        return self

    def handles(self, reply: Message) -> bool:
        """Whether the tools respond to this reply. If not, the user does."""
        return bool(reply.tool_calls and self.tools)

    async def respond(self, episode: Episode, calls: Sequence[ToolCall]) -> Observation:
        """Run one reply's calls. In order, those after one that ends the rollout are not run."""
        texts: list[str] = []
        if len(calls) == 1 or self.in_order:
            for call in calls:
                texts.append(await self.run(episode, call.name, call.arguments))
                if isinstance(texts[-1], Done):
                    break
        else:
            async with asyncio.TaskGroup() as group:
                running = [group.create_task(self.run(episode, c.name, c.arguments)) for c in calls]
            texts = [task.result() for task in running]
        pairs = zip(calls, texts, strict=False)
        results = [from_text("tool", text, call.id) for call, text in pairs]
        return Observation(results, done=any(isinstance(text, Done) for text in texts))

    async def run(self, episode: Episode, name: str, arguments: str) -> str:
        """Run one call within the tool timeout. Returns the text to show the model."""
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


class SchemaTool:
    """A tool whose schema is given, as a benchmark or a log has it.

    Args:
        schema: An OpenAI-style tool: a name, a description and a JSON schema as `parameters`.
        function: Sync or async. It gets the model's arguments as keywords, and checks them itself.
    """

    origin = "a SchemaTool"

    def __init__(self, schema: ToolSpec | Mapping[str, Any], function: Callable[..., Any]) -> None:
        try:
            self.spec = read_tool(schema)
        except (ValueError, TypeError) as error:
            raise InputError(f"pg.SchemaTool cannot read {schema!r:.80}: {error}") from None
        if not _NAME.fullmatch(self.spec.name):
            raise InputError(
                f"{self.spec.name!r} cannot be a tool's name: use at most 64 ASCII letters, "
                "digits, hyphens and underscores."
            )
        if not callable(function):
            raise InputError(f"The tool {self.spec.name} needs a function, not {function!r:.80}.")
        self.function = function

    def __fingerprint__(self) -> Description:
        return Description("SchemaTool", spec=self.spec, function=self.function)

    async def run(self, arguments: str, state: Any) -> str:
        try:
            keywords = parse_arguments(arguments)
        except ValueError as error:
            return wrong_arguments(self.spec.name, error)
        return await _result_of(threads.call(self.function, **keywords))


_Listed = Callable[..., Any] | SchemaTool | ToolSource
Tools = Iterable[_Listed] | _Listed


class DynamicTools(ToolSource):
    """Tools that are made for each rollout, so that they can differ by task or share its state.

    `make`, sync or async, takes the `Episode` and returns functions, `SchemaTool`s or a class.
    """

    def __init__(self, make: Callable[[Episode], Tools | Awaitable[Tools]]) -> None:
        if not callable(make):
            raise InputError(f"pg.DynamicTools takes a function of the episode, not {make!r:.80}.")
        self.make = make

    def __fingerprint__(self) -> Description:
        return Description("DynamicTools", make=self.make)

    async def open(self, episode: Episode) -> Toolbox:
        tools = ToolSet(await threads.call(self.make, episode))
        if tools.sources:
            raise InputError(f"List {tools.sources[0]!r} beside pg.DynamicTools, not inside it.")
        return await tools.open(episode)


class ToolSet(ToolSource):
    """A user's `tools` argument: functions, at most one tool class, and other sources."""

    def __init__(self, tools: Tools) -> None:
        self.listed: list[Any] = [tools]
        if isinstance(tools, Iterable) and not isinstance(tools, str):
            self.listed = list(tools)
        self.sources: list[ToolSource] = [item for item in self.listed if _is_source(item)]
        local = [item for item in self.listed if not _is_source(item)]
        classes = [item for item in local if isinstance(item, type)]
        if len(classes) > 1:
            raise InputError("A ToolLoop takes one tool class, as a rollout has one state.")
        made = [tool for item in local for tool in _runnable(item)]
        self._made = [tool for tool in made if isinstance(tool, Tool)]
        self.toolbox = Toolbox(made, in_order=bool(classes))
        """The functions and the class's methods, without the tools of `sources`."""
        self.differs_by_task = any(source.differs_by_task for source in self.sources)
        self.state_class = classes[0] if classes else None
        self._takes_task = bool(classes) and _takes_task(classes[0])

    def describe_tools(self) -> dict[str, Any]:
        """For a `Description`: the tools as given, and specs, which cover the parameters' types."""
        specs = [(t.spec.name, t.spec.description, t.parameters.checked_schema) for t in self._made]
        # Version 1 of the digest sees only the tools that have one of those specs.
        others = [item for item in self.listed if isinstance(item, SchemaTool | DynamicTools)]
        return {"tools": self.listed, "specs": specs, "others": others or None}

    async def make_state(self, task: Task) -> Any:
        """A new instance of the tool class."""
        assert self.state_class is not None
        return await threads.call(self.state_class, *([task] if self._takes_task else []))

    async def open(self, episode: Episode) -> Toolbox:
        if self.state_class or any(isinstance(source, DynamicTools) for source in self.sources):
            episode.resources.enter_context(threads.one_thread())
        if self.state_class is not None:
            episode.state = await self.make_state(episode.task)
            close = getattr(episode.state, "close", None)
            if callable(close) and "close" not in self.toolbox.tools:
                episode.resources.push_async_callback(threads.call, close)
        if not self.sources:
            return self.toolbox
        opened = [self.toolbox, *[await source.open(episode) for source in self.sources]]
        return Toolbox([tool for box in opened for tool in box.tools.values()], in_order=True)

    async def close(self) -> None:
        await asyncio.gather(*(source.close() for source in self.sources))


def tool(method: F, /) -> F:
    """Mark a method of a tool class as one that the model may call."""
    setattr(method, _MARK, True)
    return method


class Tool:
    """A Python function or method as a `RunnableTool`."""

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
            self.parameters = Parameters(function, name, doc, is_method=is_method)
        except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
            cause = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
            raise InputError(f"Cannot make a schema for the tool {name}: {cause}") from None
        self.spec = ToolSpec(name, (doc.description or "").strip(), self.parameters.schema)

    @property
    def origin(self) -> str:
        return "a method" if self.is_method else "a function"

    async def run(self, arguments: str, state: Any) -> str:
        return await _result_of(self._call(arguments, state))

    async def _call(self, arguments: str, state: Any) -> Any:
        try:
            args, kwargs = self.parameters.bind(arguments)
        except pydantic.ValidationError as error:
            return wrong_arguments(self.spec.name, _problems(error))
        args = [state, *args] if self.is_method else args
        return await threads.call(self.function, *args, **kwargs)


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


def refusal(name: str, known: Iterable[str]) -> str:
    """The result of a call to a tool that does not exist."""
    problem = f"unknown tool {name!r}" if name else "the call is not valid JSON with a name"
    return f"Error: {problem}. The tools are: {', '.join(known)}."


def wrong_arguments(name: str, problem: object) -> str:
    return f"Error: wrong arguments for {name}: {problem}"


def parse_arguments(arguments: str) -> dict[str, Any]:
    """Parse with the MCP SDK's own parser, so that what passes can be sent. Raises ValueError."""
    try:
        parsed = pydantic_core.from_json((arguments.strip() or "{}").encode(), allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"Invalid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError("Input should be an object")
    return parsed


def safe_name(name: str) -> str:
    """Model APIs refuse the dots and long names that MCP allows."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


async def _result_of(call: Awaitable[Any]) -> str:
    try:
        return _text(await call)
    except (Failure, LimitReached, PentagymError):
        raise
    except Exception as error:
        return f"Error: {describe(error)}"


def _runnable(item: Any) -> Sequence[RunnableTool]:
    if isinstance(item, type):
        return tools_of(item)
    return [item if isinstance(item, SchemaTool) else Tool(item)]


def _is_source(item: object) -> bool:
    return ToolSource in type(item).__mro__


def _takes_task(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(needed) > 1:
        raise InputError(
            f"{kind.__name__}() must take the task or nothing, not {len(needed)} values."
        )
    return bool(needed) or next((p.name == "task" for p in parameters), False)


def _problems(error: pydantic.ValidationError) -> str:
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors()
    )


def _text(result: Any) -> str:
    if isinstance(result, str):
        return result
    if type(result) is int:
        return str(result)
    if isinstance(result, list | tuple):
        if any(map(operator.is_not, read := list(map(_as_media, result)), result)):
            result = [p["text"] if _is_text_part(p) else p for p in read]
    else:
        result = _as_media(result)
    held: list[Any] = []

    def label(value: Any) -> str:
        if not _is_media(value):
            return str(value)
        held.append(value)
        return f"[attachment {len(held)}]"

    try:
        text = pydantic_core.to_json(result, fallback=label).decode()
    except ValueError:
        text = str(result)
    if not held:
        return text
    parts = [result] if _is_media(result) else result
    if not (isinstance(parts, list | tuple) and any(map(_is_media, parts))):
        parts = [text, *held]
    media = (Image(part) if is_pillow(part) else part for part in parts)
    return join_texts([p if isinstance(p, Media) else _text(p) for p in media], "\n\n")


def _as_media(value: Any) -> Any:
    """A file's bytes, or an API's part that holds them, would reach the model as noise."""
    if isinstance(value, bytes):
        with suppress(ValueError):
            return Pdf(value) if value.startswith(b"%PDF-") else Image(value)
    elif type(value) is dict and "type" in value and value.keys() <= _PART_KEYS:
        with suppress(ValueError):
            if (media := read_media(value)) is not None and not media.url:
                return media
    return value


def _is_text_part(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"type", "text"} and value["type"] == "text"


def _is_media(value: Any) -> bool:
    return isinstance(value, Media) or is_pillow(value)
