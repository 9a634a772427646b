"""A span of a trace, as every envelope that logs one call at a time is read into."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Any, TypeVar

from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Usage
from pentagym.traces.found import BAD_ROW, Call, Json, Notes, Place, cause_of
from pentagym.traces.shapes import attributes as otel
from pentagym.traces.shapes.parts import plain
from pentagym.traces.shapes.replies import FAILED, Reply, read_reply
from pentagym.traces.shapes.requests import Request, read_request, read_system
from pentagym.traces.values import decoded, elapsed, first, obj, text

T = TypeVar("T", Request, Reply)

TASK_IDS = ("task_id", "taskId", "example_id", "instance_id", "problem_id", "dataset_item_id")


@dataclass(slots=True)
class Span:
    where: str
    trace: str = ""
    id: str = ""
    parent: str = ""
    kind: str = ""
    """One of call, tool, agent and trace, or nothing for a span that only holds others."""
    name: str = ""
    time: float | None = None
    ended: float | None = None
    session: str = ""
    task_id: str = ""
    scores: list[tuple[str, float]] = field(default_factory=list)
    scored: str = ""
    """The id of the span that its scores are for, if that is another."""
    request: Request | None = None
    reply: Reply | None = None
    call: Call = field(default_factory=Call)
    """As the envelope has it. The reply's own account comes first."""
    tools: tuple[ToolSpec, ...] | None = None
    system: str = ""
    problem: str = ""
    result: str | None = None
    """A tool's."""
    answers: str = ""
    """The id of the tool call that it is the result of."""

    def read_call(self, inputs: Iterable[Any], outputs: Iterable[Any], notes: Notes) -> None:
        """Take the best of the accounts that the envelope gives of each side."""
        self.request = self._best(read_request, inputs, notes)
        self.reply = self._best(read_reply, outputs, notes)
        if self.request and self.request.response_format:
            self.call.response_format = self.request.response_format

    def as_call(self) -> Call:
        """What the span itself says of its model call."""
        model = self.request.model if self.request else None
        taken = elapsed(self.time, self.ended)
        return Call(self.id, model, name=self.name or None, time=self.time, seconds=taken)

    def read_attributes(self, attributes: Json, place: Place, *sides: Any) -> None:
        """`sides` are the input and output, where the envelope has them beside the attributes."""
        sent, got = sides or (None, None)
        self.kind = self.kind or otel.kind_of(attributes)
        sessions = ("session.id", "gen_ai.conversation.id", "langfuse.session.id")
        self.session = self.session or text(first(attributes, *sessions))
        instructions = decoded(attributes.get("gen_ai.system_instructions"))
        self.system = read_system({"system": instructions}, place.notes)
        if self.kind == "call":
            self.tools = self.tools or otel.tools_of(attributes)
            fill(self.call, otel.call_of(attributes))
            inputs, outputs = otel.inputs(attributes), otel.outputs(attributes)
            self.read_call(chain([sent], inputs), chain([got], outputs), place.notes)
        elif self.kind == "agent" and not self.system:
            asked = self._best(read_request, chain([sent], otel.inputs(attributes)), set())
            if asked and asked.messages[0].role == "system":
                self.system = asked.messages[0].content
        elif self.kind == "tool":
            names = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name")
            self.name = text(first(attributes, *names)) or self.name
            self.answers = text(first(attributes, "gen_ai.tool.call.id", "ai.toolCall.id"))
            keys = ("gen_ai.tool.call.result", "output.value", "ai.toolCall.result")
            self.read_result(first(attributes, *keys) if got is None else got, place.notes)

    def read_result(self, value: Any, notes: Notes) -> None:
        wrapper = obj(value)
        # LangChain logs the whole message, and MCP servers wrap their parts.
        if "tool_call_id" in wrapper or (wrapper and wrapper.keys() <= {"content", "isError"}):
            self.answers = text(wrapper.get("tool_call_id")) or self.answers
            value = wrapper.get("content")
        self.result = None if value in (None, "null") else plain(value, notes)

    def note_failure(self, failed: Any) -> None:
        """The logged error is not repeated, as providers quote keys in theirs."""
        if failed and self.kind == "call" and (self.reply is None or self.reply.guessed):
            self.reply, self.problem = None, FAILED

    def _best(
        self, read: Callable[[Any, Notes], T | None], accounts: Iterable[Any], notes: Notes
    ) -> T | None:
        guess, problem = None, ""
        for account in filter(lambda account: account is not None, accounts):
            try:
                found = read(account, notes)
            except BAD_ROW as error:
                found, problem = None, problem or cause_of(error)
            if found and not found.guessed:
                return found
            guess = guess or found
        if problem and (guess is None or problem == FAILED):
            self.problem = self.problem or problem
            return None
        return guess


def fill(record: Span | Call, other: Span | Call) -> None:
    """Give `record` what `other` has and it lacks."""
    for name in (entry.name for entry in fields(record)):
        mine, theirs = getattr(record, name), getattr(other, name)
        if isinstance(mine, Call):
            fill(mine, theirs)
        elif (
            mine in (None, "", [])
            or (name == "stop" and mine == "end")
            or (name == "usage" and theirs and _cached(theirs) and not _cached(mine))
        ):
            setattr(record, name, theirs)


def _cached(usage: Usage) -> int:
    return usage.cached_tokens + usage.cache_write_tokens
