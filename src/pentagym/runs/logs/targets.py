"""Which logged replies may be trained on, or used as the expected answer in an evaluation."""

import json
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pentagym.core import jsonio
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.schemas import first_problem
from pentagym.core.secrets import MASK
from pentagym.runs.logs.conversations import per_turn_data

SCORES_KEY = "call_scores"
"""The key in a task's data of each turn's score, stored only if they differ from the reward."""

EXCLUDED_KEY = "excluded_turns"
"""The key in a task's data of why the import excluded each turn, stored only if it excluded any."""

_SCALES = (5, 10, 100)


CUT = ("litellm_truncated", "<truncated due to size", "...[truncated]", "[TRUNCATED]")
HIDDEN = (
    *("__REDACTED__", "*REDACTED*", "redacted-by-litellm"),
    *("[REDACTED", "[Redacted", "<REDACTED", "<redacted", "{REDACTED"),  # as in [REDACTED_EMAIL]
)
MEDIA = "[media not imported]"
MEDIA_MARKS = (MEDIA, "@@@langfuseMedia:")

FAILED = "with a failure's score of its own"
DISTILLED = "answered by the small model of a hand-over"
CUT_OFF = "cut off by a token limit"
TAMPERED = "truncated or redacted by the logger"
MASKED = "with a secret masked in the reply"
NEEDS_MEDIA = "answering or holding media that was not imported"
NOT_AN_IMAGE = "answering a PDF or audio, which no model is trained on"
INCOMPLETE = "following or holding something that the import dropped"
SERIALISED = "holding a serialised structure, not the model's words"
FRAMEWORK = "written by a framework, not by the model"
BROKEN_OFF = "broken off by an error, a filter or the end of the log"
EMPTY = "with neither text nor a tool call"
NO_HISTORY = "continuing a call that is not in the logs"
REJECTED = "labelled as a reply to avoid"
BROKEN_CALL = "with arguments that are not a JSON object"
UNKNOWN_TOOL = "calling a tool that is not among the tools"
BAD_ARGUMENTS = "with arguments that the tool's schema rejects"

_WIDENING = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if"}


def objections(
    rollout: Rollout,
    current: Collection[ToolSpec] = (),
    fails: Callable[[float], object] | None = None,
) -> list[str | None]:
    """For each turn, why its reply is neither a target nor an answer key, or None.

    Calls must fit the tools that their turn offers, and the `current` ones if there are any.
    `fails` says whether a reply's own score is that of a failure.
    """
    reasons: list[str | None] = []
    scores, unseen = turn_scores(rollout), media_objections(rollout)
    turns = zip(rollout.turns, scores, exclusions(rollout), unseen, strict=True)
    for turn, score, excluded, media in turns:
        failed = fails and score is not None and fails(score)
        reason = FAILED if failed else _reply_problem(turn, current, rollout.inferred_tools)
        reasons.append(excluded or reason or media)
    return reasons


def media_objections(rollout: Rollout) -> list[str | None]:
    """For each turn, why a model in training could not be shown the media that it saw, or None."""
    reasons: list[str | None] = []
    for turn in rollout.turns:
        reason = None if turn.parent is None else reasons[turn.parent]
        media = [item for message in turn.inputs for _, item in message.media]
        if any(item.url for item in media) or _contains(MEDIA_MARKS, *turn.inputs, turn.reply):
            reason = NEEDS_MEDIA
        elif any(item.kind != "image" for item in media):
            reason = reason or NOT_AN_IMAGE
        reasons.append(reason)
    return reasons


def exclusions(rollout: Rollout) -> list[str | None]:
    """For each turn, why the import found that its reply must not be trained on, or None."""
    stored = per_turn_data(rollout, EXCLUDED_KEY) or [None] * len(rollout.turns)
    return [reason if isinstance(reason, str) else None for reason in stored]


def turn_scores(rollout: Rollout) -> list[float | None]:
    """Each reply's own score, where the logs scored calls or traces separately."""
    stored = per_turn_data(rollout, SCORES_KEY) or [None] * len(rollout.turns)
    return [score if isinstance(score, int | float) else None for score in stored]


@dataclass
class ScoreRange:
    """The range of a run's scores. Logs do not state their scale, so it is inferred from this."""

    low: float = math.inf
    high: float = -math.inf

    def add(self, *scores: float | None) -> None:
        for score in scores:
            if score is not None:
                self.low, self.high = min(self.low, score), max(self.high, score)

    def failure(self, reward: float | None) -> str | None:
        """Why a conversation with this score is a known failure, if it is one."""
        if reward is None:
            return None
        if self.low == self.high:  # nothing to compare with, so the scale is assumed to be 0 to 1
            return f"a known failure (score {reward:g})" if reward < 0.5 else None
        middle = self._middle()
        return f"a known failure (score below {middle:g})" if reward < middle else None

    def _middle(self) -> float:
        low, high = self.low, self.high
        if high <= 0:
            return (low + high) / 2
        if high <= 1:
            return max(0, (min(low, 0) + 1) / 2)
        if high > _SCALES[-1]:  # points or money, with no top
            return 1
        if low < 0 or high < 3:  # sums of rewards, on no usual scale
            return max(0, (min(low, 1) + high) / 2)
        top = next(top for top in _SCALES if high <= top)
        return 3 if top == 5 and low >= 1 else top / 2


def read_arguments(call: ToolCall) -> dict[str, Any] | None:
    try:
        arguments = jsonio.loads_exact((call.arguments.strip() or "{}").encode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _reply_problem(
    turn: Turn, current: Collection[ToolSpec], inferred: tuple[str, ...]
) -> str | None:
    if turn.distilled:
        return DISTILLED
    if turn.stop != "end":
        return CUT_OFF
    if _contains((*CUT, *HIDDEN), turn.reply):  # it is not what the agent said
        return TAMPERED
    if _contains([MASK], turn.reply):
        return MASKED
    guessed = inferred == tuple(tool.name for tool in turn.tools)
    # An agent that is sent no list of tools may have them described in its prompt.
    lists: list[Collection[ToolSpec]] = [turn.tools] if turn.tools or current else []
    lists += [current] if current and current != turn.tools else []
    for call in turn.reply.tool_calls:
        if (arguments := read_arguments(call)) is None:
            return BROKEN_CALL
        for tools in lists:
            if (tool := next((tool for tool in tools if tool.name == call.name), None)) is None:
                return UNKNOWN_TOOL
            exempt = guessed and tools is turn.tools
            if not exempt and argument_problem(tool, arguments):
                return BAD_ARGUMENTS
    return None


def argument_problem(tool: ToolSpec, arguments: dict[str, Any]) -> str | None:
    """How the arguments break the tool's schema, or None."""
    try:
        return first_problem(_without_extra_properties(json.dumps(tool.parameters)), arguments)
    except Exception:  # jsonschema raises all sorts for an invalid schema, which rejects nothing
        return None


@lru_cache(maxsize=256)
def _without_extra_properties(text: str) -> str:
    """A function takes no argument that it does not list, though JSON Schema allows any."""
    schema = json.loads(text)
    if schema.get("properties") and _WIDENING.isdisjoint(schema):
        return json.dumps(schema | {"additionalProperties": False})
    return text


def _contains(marks: Iterable[str], *messages: Message) -> bool:
    texts = [
        text
        for message in messages
        for text in (message.content, message.reasoning, *(c.arguments for c in message.tool_calls))
    ]
    joined = "\0".join(texts)
    return any(mark in joined for mark in marks)
