"""The tools that a rollout may call, whoever provides them."""

from collections.abc import Iterable
from typing import Any, Protocol

from pentagym.core.clock import TimeLimit
from pentagym.core.errors import Crash, Failure, InputError
from pentagym.core.messages import ToolSpec
from pentagym.harness.episode import Episode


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
        seconds = episode._limits.tool_timeout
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
