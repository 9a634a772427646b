"""Spans, which every format that logs one call at a time is read into, and their assembly."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import chain, dropwhile
from typing import Any, TypeVar

from pentagym.core.messages import Message, ToolSpec, as_text, from_text, joined
from pentagym.core.rollout import Usage
from pentagym.runs.logs.call_types import own_name
from pentagym.runs.logs.targets import HIDDEN, INCOMPLETE
from pentagym.traces.records import (
    BAD_ROW,
    Branch,
    Call,
    Drop,
    Found,
    Fragment,
    Json,
    NamedScores,
    Notes,
    Place,
    Skip,
    Trace,
    cause_of,
)
from pentagym.traces.shapes import attributes as otel
from pentagym.traces.shapes.messages import plain, read_messages
from pentagym.traces.shapes.replies import FAILED, LIKE_AN_ERROR, Reply, read_reply
from pentagym.traces.shapes.requests import Request, read_request, read_system, with_system
from pentagym.traces.shapes.values import decoded, dig, elapsed, first, obj, text

T = TypeVar("T", Request, Reply)

TASK_IDS = ("task_id", "taskId", "example_id", "instance_id", "problem_id", "dataset_item_id")

_NO_CONTENT = (
    "a model call was logged without its messages. Turn on content capture, or export the input "
    "and output too"
)
_NO_CALLS = (
    "a trace holds no model call. In Langfuse, export the Observations table, not only Traces"
)
WHOLE_RUN = (
    "an agent's run was logged with its final answer, but without the model calls that led to it. "
    "Export the spans inside it too"
)
_ENDED_IN_ERROR = "from a call that ended in an error"
_NO_HISTORY = "whose request was logged without the tool results that the model saw"
_UNUSED_RESULT = "the model call that asked for it is not in the logs"
# smolagents, BeeAI and CrewAI put text of their own into the assistant's earlier messages.
_FRAMEWORK_TEXT = re.compile(r"\ACalling tools:\n\[|\n(?:Function Output|Observation): ")
_PLAIN_TEXT = "it was logged as plain text, and not as messages"
_UNKNOWN = "its reply is JSON in no known shape, and was kept as text"
# The Claude Agent SDK's instrumentation logs a span for each block of a reply, with no history.
_BLOCK = "claude.assistant.turn"
_DEEPEST = 100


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
    """As the span's fields have it. What the reply itself says takes precedence."""
    tools: tuple[ToolSpec, ...] | None = None
    system: str = ""
    problem: str = ""
    result: str | None = None
    """The result, in a tool's span."""
    tool_call_id: str = ""
    """The id of the tool call that it is the result of."""
    run: list[Message] = field(default_factory=list)
    """In an agent's span, what the model said over the whole run, a block at a time."""

    def read_call(self, inputs: Iterable[Any], outputs: Iterable[Any], notes: Notes) -> None:
        """Read the request and the reply, each from the best of the copies that were logged."""
        self.request = self._best(read_request, map(otel.with_blocks, inputs), notes)
        self.reply = self._best(read_reply, map(otel.with_blocks, outputs), notes)
        if self.request and self.request.response_format:
            self.call.response_format = self.request.response_format

    def as_call(self) -> Call:
        """What the span itself says of its model call."""
        model = self.request.model if self.request else None
        taken = elapsed(self.time, self.ended)
        return Call(self.id, model, name=self.name or None, time=self.time, seconds=taken)

    def read_attributes(self, attributes: Json, place: Place, *sides: Any) -> None:
        """`sides` are the input and output, where the format logs them beside the attributes."""
        sent, got = sides or (None, None)
        stated = otel.kind_of(attributes)
        # Platforms take any span that names a model for a model call.
        self.kind = (
            stated if not self.kind or (self.kind, stated) == ("call", "agent") else self.kind
        )
        sessions = ("session.id", "gen_ai.conversation.id", "langfuse.session.id")
        self.session = self.session or text(first(attributes, *sessions))
        instructions = decoded(attributes.get("gen_ai.system_instructions"))
        self.system = read_system({"system": instructions}, place.notes)
        if self.kind in ("call", "agent"):
            self.tools = self.tools or otel.tools_of(attributes)
            fill(self.call, otel.call_of(attributes))
            self._read_run(otel.listed_outputs(attributes), place.notes)
        inputs = chain([sent], otel.inputs(attributes))
        outputs = chain([got], otel.outputs(attributes, place.notes))
        if self.kind == "call":
            self.read_call(inputs, outputs, place.notes)
        elif self.kind == "agent":
            notes = place.notes if self.run else set()  # else its calls hold the same
            request = self._best(read_request, map(otel.with_blocks, inputs), notes)
            self.request = request if self.run else None
            self.problem = WHOLE_RUN if any(outputs) else ""
            invoked = attributes.get("gen_ai.operation.name") == "invoke_agent"
            if invoked and request and request.messages[0].role == "system":
                self.system = self.system or as_text(request.messages[0])
        elif self.kind == "tool":
            names = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name")
            self.name = text(first(attributes, *names)) or self.name
            ids = ("gen_ai.tool.call.id", "tool.id", "ai.toolCall.id")
            self.tool_call_id = text(first(attributes, *ids))
            self.read_result(otel.tool_result(attributes) if got is None else got, place.notes)

    def read_result(self, value: Any, notes: Notes) -> None:
        wrapper = obj(value := otel.with_blocks(value))
        # LangChain logs the whole message, and MCP servers wrap their parts.
        if "tool_call_id" in wrapper or (wrapper and wrapper.keys() <= {"content", "isError"}):
            self.tool_call_id = text(wrapper.get("tool_call_id")) or self.tool_call_id
            value = wrapper.get("content")
        self.result = None if value in (None, "null") else plain(value, notes)

    def note_failure(self, failed: Any) -> None:
        """The logged error is not repeated, as providers quote keys in theirs."""
        if failed and self.kind == "call" and (self.reply is None or self.reply.guessed):
            self.reply, self.problem = None, FAILED
        elif failed and self.kind == "call":  # a stream that broke leaves half a reply
            self.call.excluded = _ENDED_IN_ERROR

    def _read_run(self, listed: list[Json], notes: Notes) -> None:
        """Text that comes after a tool call is from a later turn, whatever the span's kind."""
        if self.kind == "call" and len(listed) < 2:
            return
        with suppress(*BAD_ROW):
            said = read_messages(listed, notes)
            later = list(dropwhile(lambda message: not message.tool_calls, said))[1:]
            if self.kind == "agent" or any(m.content and not m.tool_calls for m in later):
                self.kind, self.run = "agent", said

    def _best(
        self, read: Callable[[Any, Notes], T | None], candidates: Iterable[Any], notes: Notes
    ) -> T | None:
        guess, problem = None, ""
        for candidate in filter(lambda candidate: candidate is not None, candidates):
            try:
                found = read(candidate, notes)
            except BAD_ROW as error:
                found, problem = None, problem or cause_of(error)
            if found and not found.guessed:
                return found
            guess = guess or found
        if problem and (guess is None or problem == FAILED):
            self.problem = self.problem or problem
            return None
        return guess


def assemble_or_defer(span: Span) -> Iterable[Found]:
    """Assemble a lone span now. Defer one that names its trace until all rows are read."""
    return [Fragment(assemble, span.trace, span)] if span.trace else assemble([span])


def assemble(fragments: Iterable[Span], notes: Notes | None = None) -> Iterator[Trace | Skip]:
    """Turn the spans of one trace into branches, with each model call once."""
    by_id, duplicates = _merged(fragments)
    spans = sorted(by_id.values(), key=lambda span: span.time or 0)
    _find_runs(spans, by_id)
    calls = _unique_calls([span for span in spans if span.kind == "call"], by_id)
    if not any(span.request for span in calls):
        calls += [span for span in spans if span.kind == "trace" and span.request][:1]
    holders = {outer.id for span in calls for outer in _around(span, by_id)}
    runs = [span for span in spans if span.run and span.request and span.id not in holders]
    calls = sorted(calls + runs, key=lambda span: span.time or 0)
    branches: list[Branch] = []
    results = _Results(spans)
    given: dict[str, NamedScores] = defaultdict(list)
    for span in (span for span in spans if span.scored):
        given[span.scored] += span.scores
    for span in calls:
        if span.name == _BLOCK and not span.request and span.reply and branches:
            _add_block(branches[-1], span, span.reply.messages[0], results)
        elif not span.run and (problem := _problem(span)):
            yield Skip(span.where, problem)
        else:
            branches.append(_to_branch(span, by_id, _nearest_scores(span, by_id, given)))
            if span.run:
                _add_run(branches[-1], span, results)
    if branches:
        branches[-1].messages += results.take(branches[-1].messages[-1], branches[-1].time)
        _mark_untrue_history(branches, spans)
    elif not calls and (whole := next((s for s in spans if s.problem == WHOLE_RUN), None)):
        yield Skip(whole.where, WHOLE_RUN)
    elif not calls and (whole := next((span for span in spans if span.kind == "trace"), None)):
        yield Skip(whole.where, _NO_CALLS)
    trace = replace(_trace(spans, branches, (calls or spans)[0]), duplicates=duplicates)
    trace.notes |= notes or set()
    if branches and (unused := results.without_calls(branches)):
        trace.notes.add(Drop(unused, _UNUSED_RESULT))
    yield trace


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


def _merged(fragments: Iterable[Span]) -> tuple[dict[str, Span], int]:
    """A span may be logged when it starts and again when it ends, or in two exports."""
    spans: dict[str, Span] = {}
    texts: dict[Message, Message] = {}
    duplicates = 0
    for number, span in enumerate(fragments):
        if span.request:  # each call repeats the history, which is held only once
            span.request.messages = [texts.setdefault(m, m) for m in span.request.messages]
        if (earlier := spans.setdefault(span.id or f"#{number}", span)) is not span:
            duplicates += bool(earlier.reply and span.reply and span.kind == "call")
            fill(earlier, span)
    return spans, duplicates


def _unique_calls(calls: list[Span], by_id: dict[str, Span]) -> list[Span]:
    """Of the spans that wrap one call, keep the most complete; of equals, the innermost."""
    inside = defaultdict(list)
    for span in calls:
        if outer := _owner(span, by_id, "call"):
            inside[id(outer)].append(span)

    def kept(span: Span, depth: int) -> list[Span]:
        inner = [s for child in inside[id(span)] if depth for s in kept(child, depth - 1)]
        better = (
            inner if inner and max(map(_completeness, inner)) >= _completeness(span) else [span]
        )
        if len(inner) == 1:
            named = (s for s in (span, *inner) if own_name(s.name, better[0].call.model))
            better[0].name = next(named, better[0]).name
            fill(better[0].call, (span if better is inner else inner[0]).call)
            better[0].tools = better[0].tools or _tools(span if better is inner else inner[0])
        return better

    wrapped = {id(span) for spans in inside.values() for span in spans}
    found = [one for span in calls if id(span) not in wrapped for one in kept(span, _DEEPEST)]
    return sorted(found, key=lambda span: span.time or 0)


def _around(span: Span, by_id: dict[str, Span]) -> Iterator[Span]:
    """The spans that it is inside, from the nearest."""
    outer = span
    for _ in range(_DEEPEST):
        if (outer := by_id.get(outer.parent, span)) is span:
            return
        yield outer


def _owner(span: Span, by_id: dict[str, Span], kind: str) -> Span | None:
    """The span of this kind that it is inside, unless one of another kind stands between them."""
    outer = next((outer for outer in _around(span, by_id) if outer.kind), None)
    return outer if outer and outer.kind == kind else None


def _find_runs(spans: list[Span], by_id: dict[str, Span]) -> None:
    """A span in which tools ran, although its reply calls none, is an agent's whole run."""
    tools = [span for span in spans if span.kind == "tool"]
    owners = [_owner(tool, by_id, "call") for tool in tools]
    for span in filter(None, [*owners, *(s for s in spans if tools and s.kind == "trace")]):
        if (
            span.name != _BLOCK
            and span.reply
            and not any(m.tool_calls for m in span.reply.messages)
        ):
            span.kind, span.problem, span.request, span.reply = "agent", WHOLE_RUN, None, None


def _completeness(span: Span) -> tuple[int, int]:
    sides = [side for side in (span.request, span.reply) if side]
    return len(sides), bool(span.request and not span.request.guessed)


def _tools(span: Span) -> tuple[ToolSpec, ...] | None:
    found = [side.tools for side in (span.request, span.reply, span) if side]
    return next(filter(None, found), () if () in found else None)


def _problem(span: Span) -> str:
    if span.problem and not (span.request and span.reply):
        return span.problem
    if span.request is None:
        return _NO_CONTENT
    messages = span.reply.messages if span.reply else span.request.messages
    hidden = messages[-1].content in HIDDEN and not messages[-1].tool_calls
    return "a model call's messages were redacted" if hidden else ""


def _nearest_scores(
    span: Span, by_id: dict[str, Span], given: dict[str, NamedScores]
) -> NamedScores:
    """A call's own scores, or else those of the closest span around it that has some."""
    found = ([*s.scores, *given.get(s.id, ())] for s in chain([span], _around(span, by_id)))
    return next(filter(None, found), [])


def _to_branch(span: Span, by_id: dict[str, Span], scores: NamedScores) -> Branch:
    request, reply = span.request, span.reply
    assert request is not None
    agent = _owner(span, by_id, "agent")
    inherited = agent.system if agent and agent.id == span.parent else ""
    tools = agent.tools if (own := _tools(span)) is None and agent else own
    span.call.scores = scores
    sent = with_system(request.messages, (reply and reply.system) or span.system or inherited)
    branch = Branch(list(sent), tools=tools, time=span.time, continues=request.continues)
    branch.guesses = (_PLAIN_TEXT,) * request.guessed + (_UNKNOWN,) * bool(reply and reply.unknown)
    if reply:
        branch.continues = branch.continues or reply.continues
        call = replace(reply.call)
        fill(call, span.call)
        fill(call, span.as_call())
        asked = obj(dig(call.response_format, "json_schema", "schema", "properties"))
        if call.excluded == LIKE_AN_ERROR and obj(reply.messages[0].content).keys() <= asked.keys():
            call.excluded = ""
        call.excluded = call.excluded or (INCOMPLETE if request.incomplete else "")
        if sent[-1].role == "assistant" and not sent[-1].tool_calls:  # a prefill
            branch.context.add(len(sent) - 1)
        # Some log the whole conversation as the output.
        echoed = len(sent) if reply.messages[: len(sent)] == sent else 0
        for message in reply.messages[echoed:]:
            if message.role == "assistant":
                branch.calls[len(branch.messages)] = Call(call.id, call.model, name=call.name)
            branch.messages.append(message)
        if branch.calls:
            branch.calls[max(branch.calls)] = call
    return branch


class _Results:
    """Tool results from the tools' own spans, for calls whose result no later request shows."""

    def __init__(self, spans: list[Span]) -> None:
        self._by_id: dict[str, Span] = {}
        self._by_name: dict[str, deque[Span]] = defaultdict(deque)
        for span in spans:
            if span.kind == "tool" and span.result is not None:
                self._by_id[span.tool_call_id or span.id] = span
                self._by_name[span.name].append(span)

    def ready(self, reply: Message, before: float | None) -> bool:
        waiting = (self._by_name[call.name] for call in reply.tool_calls)
        return any((spans[0].time or 0) <= (before or 0) for spans in waiting if spans)

    def without_calls(self, branches: list[Branch]) -> list[str | None]:
        """The results of tools that no logged message calls, such as a subagent's."""
        called = {call.name for b in branches for m in b.messages for call in m.tool_calls}
        return [span.result for span in self._by_id.values() if span.name not in called]

    def overlap(self, reply: Message, block: Message) -> bool:
        """Whether the block's first tool started before all of the reply's had ended."""
        spans = [self._by_id.get(call.id) for call in (*reply.tool_calls, *block.tool_calls[:1])]
        ended = max((span.ended or 0 for span in spans[:-1] if span), default=0)
        return bool(spans[-1] and spans[-1].time and spans[-1].time < ended)

    def take(self, reply: Message, after: float | None) -> list[Message]:
        found = []
        for call in reply.tool_calls:
            named = self._by_name[call.name]
            while named and (named[0].time or 0) < (after or 0):
                named.popleft()
            next_named = named.popleft() if named else None
            if span := self._by_id.get(call.id, next_named):
                found.append(from_text("tool", span.result or "", call.id))
        return found


def _add_block(branch: Branch, span: Span, block: Message, results: _Results) -> None:
    last = branch.messages[-1]
    if len(branch.messages) - 1 in branch.calls and not results.ready(last, span.time):
        branch.messages[-1] = joined([last, block])
        call, more = branch.calls[len(branch.messages) - 1], span.call
        call.cost = (call.cost or 0) + more.cost if more.cost else call.cost
        if call.usage and more.usage:
            tokens = call.usage.completion_tokens + more.usage.completion_tokens
            call.usage = replace(call.usage, completion_tokens=tokens)
    else:
        branch.messages += [*results.take(last, branch.time), block]
        branch.calls[len(branch.messages) - 1] = call = replace(span.call, id=span.id)
        fill(call, span.as_call())


def _add_run(branch: Branch, span: Span, results: _Results) -> None:
    """Cut a run's blocks into turns, and put the tools' results between them."""
    messages, lacking = branch.messages, False
    for block in span.run:
        last = messages[-1]
        if block.role == "assistant" and len(messages) - 1 in branch.calls:
            only_calls = block.tool_calls and not (block.content or block.reasoning)
            if not last.tool_calls or (only_calls and results.overlap(last, block)):
                messages[-1] = joined([last, block])
                continue
            messages += (found := results.take(last, span.time))
            lacking = lacking or len(found) < len(last.tool_calls)
        if block.role == "assistant":
            call = Call(model=span.call.model, name=span.name or None, scores=span.call.scores)
            branch.calls[len(messages)] = replace(call, excluded=INCOMPLETE if lacking else "")
        messages.append(block)
    if calls := list(branch.calls.values()):  # the run's tokens and time are no one turn's
        calls[0].time, calls[-1].cost = span.time, span.call.cost
        if len(calls) == 1:
            fill(calls[0], span.call)


def _mark_untrue_history(branches: list[Branch], spans: list[Span]) -> None:
    """Keep out of training what a framework wrote, and replies whose requests lack something."""
    replies = {branch.messages[at] for branch in branches for at in branch.calls}
    history = {m for b in branches for m in b.messages if m.role == "assistant"} - replies
    written = {message for message in history if _FRAMEWORK_TEXT.search(message.content)}
    shows_results = any(m.role == "tool" for b in branches for m in b.messages[:-1])
    ran = min((span.time or 0 for span in spans if span.kind == "tool"), default=None)
    callers: dict[tuple[Message, ...], Call] = {}
    for branch in branches:
        for at, message in enumerate(branch.messages if written else ()):
            if message in written:  # with the edited copy of the reply before it
                before = {at - 1} if branch.messages[at - 1] in history else set()
                branch.context |= {at, *before}
        if shows_results or len(branch.calls) != 1:
            continue
        ((at, call),) = branch.calls.items()
        sent = tuple(branch.messages[:at])
        if (earlier := callers.get(sent)) and _saw_more(call, earlier, ran):
            call.excluded = _NO_HISTORY
        elif branch.messages[at].tool_calls:
            callers[sent] = call


def _saw_more(call: Call, earlier: Call, tool_started: float | None) -> bool:
    """Some loggers leave tool calls and results out of a request, which then looks like a retry."""
    if call.usage and earlier.usage and call.model == earlier.model:
        return call.usage.prompt_tokens > earlier.usage.prompt_tokens
    return tool_started is not None and tool_started < (call.time or 0)


def _trace(spans: list[Span], branches: list[Branch], opening: Span) -> Trace:
    own = next((call.id for branch in branches for call in branch.calls.values()), "")
    session = next((span.session for span in spans if span.session), "")
    about = {"trace_id": opening.trace, "session_id": session}
    return Trace(
        opening.where,
        branches,
        id=opening.trace or own or str(opening.time or ""),
        session=session,
        scores=[score for span in spans for score in span.scores],
        task_id=next((span.task_id for span in spans if span.task_id), ""),
        data={key: value for key, value in about.items() if value},
    )
