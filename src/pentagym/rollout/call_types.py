"""The kinds of model call in an agent's logs, such as its router's and its summariser's."""

import hashlib
import re

from pentagym.core import jsonio
from pentagym.core.rollout import Rollout


_PLAIN_WORD = re.compile(r"\W*([^\W\d_]+(?:['’/-][^\W\d_]+)*)\W*")  # noqa: RUF001


def wording(text: str) -> list[str]:
    """A text's words, without those that look like names, ids, numbers or dates."""
    kept = []
    for line in text.splitlines():
        opens = True
        for token in line.split():
            word = match[1] if (match := _PLAIN_WORD.fullmatch(token)) else ""
            if word and (opens or not word[0].isupper() or word[:2] in ("I", "I'")):
                kept.append(word.casefold())
            opens = token[-1] in ".!?"
    return kept


def call_type(rollout: Rollout, index: int) -> str:
    """A turn's logged span or observation name, or else one for its system prompt and tools."""
    turn, first = rollout.turns[index], rollout.branch(index)[0]
    if turn.name:
        return turn.name
    system = [wording(message.content) for message in first.inputs if message.role == "system"]
    key = jsonio.dumps([system, sorted(tool.name for tool in turn.tools)])
    return f"prompt-{hashlib.sha256(key).hexdigest()[:6]}"


def turn_types(rollout: Rollout) -> list[str]:
    return [call_type(rollout, index) for index in range(len(rollout.turns))]
