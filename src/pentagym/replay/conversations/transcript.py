"""A conversation, logged or played, as its calls and what the user and the assistant said."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pentagym.core.messages import (
    Message,
    ToolCall,
    ToolSpec,
    after_reasoning,
    as_text,
    from_text,
    joined,
)
from pentagym.replay.conversations.tools import (
    Kind,
    ToolRule,
    call_key,
    essential,
    is_error,
    normal_arguments,
    results_of,
    scalars,
)

Rules = Mapping[str, ToolRule]

_UNKNOWN = ToolRule(Kind.WRITE)
# Ids, dates and amounts: three or more characters, one of them a digit.
_FACT = re.compile(r"[\w-]{3,}")
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True, slots=True)
class Step:
    """One call, and its result if it has one."""

    call: ToolCall
    rule: ToolRule
    arguments: dict[str, Any]
    """Those that tell it from other calls."""
    key: bytes
    """Equal for equivalent calls."""
    subject: str
    """Its first parameter's value, which usually names what it acts on."""
    result: str | None = None
    """A `MediaText` if it has media."""
    state: int = 0
    """How many calls had changed state before it."""

    @property
    def succeeded(self) -> bool:
        return self.result is None or not is_error(self.result)

    @property
    def is_lookup(self) -> bool:
        return self.rule.kind is Kind.READ and not self.rule.scratchpad

    @property
    def changes_state(self) -> bool:
        return self.rule.kind is Kind.WRITE and self.succeeded


class Line(NamedTuple):
    """What the user said after a reply."""

    messages: tuple[Message, ...]
    state: int
    """How many calls had changed state before it."""
    echoes: frozenset[str]
    """Facts in it that the user had from the assistant, which had them from a tool."""
    answers: list[str]
    """What the assistant had said since the line before."""


@dataclass
class Transcript:
    opening: Sequence[Message]
    tools: tuple[ToolSpec, ...]
    steps: list[Step] = field(default_factory=list)
    writes: list[Step] = field(default_factory=list)
    """The steps that changed state."""
    lines: list[Line] = field(default_factory=list)
    """Those that the assistant answered."""
    replies: list[Message] = field(default_factory=list)
    dialogue: list[Message] = field(default_factory=list)
    """What the user saw and wrote, from the opening on."""
    last_words: list[str] = field(default_factory=list)
    """What the assistant said after the last of `lines`."""
    reported: bool = False
    """The assistant said something after its last change of state."""
    interrupted: bool = False
    """The user spoke when the assistant had said nothing to answer."""

    @property
    def said(self) -> list[str]:
        """The assistant's words to the user, after the opening."""
        start = len(dialogue_of(self.opening))
        return [m.content for m in self.dialogue[start:] if m.role == "assistant" and m.content]

    @property
    def hand_over(self) -> Step | None:
        return next((s for s in self.steps if s.rule.kind is Kind.HAND_OVER and s.succeeded), None)

    @property
    def handed_over(self) -> bool:
        return self.hand_over is not None

    @property
    def lookups(self) -> frozenset[bytes]:
        return frozenset(step.key for step in self.steps if step.is_lookup and step.succeeded)

    @property
    def changes(self) -> tuple[bytes, ...]:
        """Equal for equal outcomes. Order counts only among one tool's calls on one subject."""
        return tuple(s.key for s in sorted(self.writes, key=lambda s: (s.call.name, s.subject)))

    def includes(self, writes: Sequence[Step]) -> bool:
        return Counter(s.key for s in writes) <= Counter(s.key for s in self.writes)


def read_step(call: ToolCall, tools: Sequence[ToolSpec], rules: Rules) -> Step:
    spec = next((tool for tool in tools if tool.name == call.name), None)
    rule = rules.get(call.name, _UNKNOWN)
    if (given := normal_arguments(call, spec)) is None:
        return Step(call, rule, {}, call_key(call.name, call.arguments), "")
    arguments = essential(given, spec, rule.prose)
    listed = spec.parameters.get("properties") or () if spec else ()
    subject = " ".join(scalars(arguments.get(next(iter(listed), ""))))
    return Step(call, rule, arguments, call_key(call.name, arguments), subject)


def read_transcript(
    messages: Sequence[Message], opening: int, tools: tuple[ToolSpec, ...], rules: Rules
) -> Transcript:
    """The first `opening` messages are the task's prompt."""
    reader = _Reader(Transcript(messages[:opening], tools), rules)
    reply: list[Message] = []
    responses: list[Message] = []
    for message in messages[opening:]:
        if message.role == "assistant" and responses:
            reader.add(reply, responses, answered=True)
            reply, responses = [], []
        (reply if message.role == "assistant" else responses).append(message)
    if reply:
        reader.add(reply, responses, answered=False)
    return reader.transcript


def speaks(reply: Message, rules: Rules) -> bool:
    """Whether it is the user's turn after this reply."""
    return all(rules.get(call.name, _UNKNOWN).kind is Kind.SPEAK for call in reply.tool_calls)


def dialogue_of(opening: Sequence[Message]) -> list[Message]:
    spoken = (m for m in opening if m.role in ("user", "assistant") and not m.tool_calls)
    return [Message(message.role, message.content, media=message.media) for message in spoken]


def facts_in(text: str) -> set[str]:
    return {word for word in _FACT.findall(text.casefold()) if _DIGIT.search(word)}


class _Reader:
    def __init__(self, transcript: Transcript, rules: Rules) -> None:
        self.transcript, self._rules = transcript, rules
        transcript.dialogue += dialogue_of(transcript.opening)
        self._known = facts_in(" ".join(m.content for m in transcript.opening if m.role == "user"))
        self._told: set[str] = set()

    def add(self, parts: list[Message], responses: list[Message], *, answered: bool) -> None:
        """One reply, and all that came before the next."""
        made, reply = self.transcript, parts[0] if len(parts) == 1 else joined(parts)
        made.replies.append(reply)
        steps = [read_step(call, made.tools, self._rules) for call in reply.tool_calls]
        results = results_of(reply.tool_calls, [m for m in responses if m.role == "tool"])
        heard = [message for message in responses if message.role != "tool"]
        said = [after_reasoning(reply.content).strip()]
        made.reported |= bool(said[0])
        for step, result in zip(steps, results, strict=True):
            if step.rule.kind is Kind.SPEAK and (result is None or not is_error(result)):
                said.append(_spoken(step, made.tools))
                made.reported |= bool(said[-1])
                heard += [from_text("user", result)] if step.rule.asks and result else []
                continue
            if result is None and step.rule.as_user and heard:
                result = as_text(heard.pop(0))
            made.steps.append(step := replace(step, result=result, state=len(made.writes)))
            if step.changes_state:
                made.writes.append(step)
                made.reported = False
        if text := "\n\n".join(filter(None, said)):
            made.dialogue.append(Message("assistant", text))
            made.last_words.append(text)
            self._told |= facts_in(text)
        if heard and answered:
            made.interrupted |= not speaks(reply, self._rules)
            self._hear(heard)

    def _hear(self, heard: list[Message]) -> None:
        made, facts = self.transcript, facts_in(" ".join(message.content for message in heard))
        echoed = (facts & self._told) - self._known
        echoes = {f for f in echoed if any(f in (s.result or "").casefold() for s in made.steps)}
        self._known |= facts
        made.lines.append(Line(tuple(heard), len(made.writes), frozenset(echoes), made.last_words))
        made.last_words = []
        made.dialogue += dialogue_of(heard)


def _spoken(step: Step, tools: Sequence[ToolSpec]) -> str:
    spec = next((tool for tool in tools if tool.name == step.call.name), None)
    return " ".join(scalars(normal_arguments(step.call, spec))).strip()
