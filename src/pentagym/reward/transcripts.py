"""Show a rollout to a judge so that nothing in it can pass for our own words."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout

# A judge's tokenizer would read these as the end of our message, and the start of another.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜]|/?s>|[be]os>|(?:start|end)_of_turn>|\w{1,20}\|>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_[A-Z]+)\])"
)


class Section(NamedTuple):
    title: str
    """Ours. Nothing that the policy wrote goes here."""
    text: str


def transcript(rollout: Rollout) -> tuple[Section, ...]:
    """Every turn, on any branch, so that rewriting its history hides nothing from the judge."""
    sections: list[Section] = []
    for index, turn in enumerate(rollout.turns):
        if index and turn.parent != index - 1:
            sections.append(Section("note", "The conversation branches or starts anew here."))
        sections += sections_of([*turn.inputs, turn.reply])
    return (*sections, *sections_of(rollout.tail))


def sections_of(messages: Iterable[Message]) -> Iterator[Section]:
    """Reasoning is left out: a policy that is judged on it learns to write it for the judge."""
    for message in messages:
        if message.content or not message.tool_calls:
            yield Section(
                "tool result" if message.role == "tool" else message.role, message.content
            )
        for call in message.tool_calls:
            yield Section("assistant tool call", f"{call.name}({call.arguments})")


def key_for(*content: Any) -> str:
    """A word that `content` cannot hold, being its digest. Unlike a random one, it repeats."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def fenced(sections: Iterable[Section], fence: str) -> str:
    lines = [f"=== {fence} {title} ===\n{_defuse(text)}" for title, text in sections]
    return "\n".join([*lines, f"=== {fence} end ==="])


def _defuse(text: str) -> str:
    return _CONTROL_TOKEN.sub(r"\g<0> ", text).encode(errors="replace").decode()
