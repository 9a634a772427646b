"""A rollout's text as the search index takes it, and a search as the index's query."""

import re

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout

PLACES = {"model": "Model's text", "tools": "Tool results", "other": "The rest"}

# A private-use character is a word to the index, so no phrase runs on into the next message.
_BETWEEN = " \ue000 "
# These scripts put no spaces between words, so each character is indexed as one.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff])"
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt\\])")
_WORD = re.compile(r"[^\W_]+")
_SHORTEST_PREFIX = 3
_LONGEST_SEARCH = 500


def searchable(rollout: Rollout) -> tuple[str, ...]:
    """Its text in each of the PLACES."""
    model: list[str] = []
    tools: list[str] = []
    other = [rollout.error or "", *(rollout.score.reasons.values() if rollout.score else ())]
    messages = [message for turn in rollout.turns for message in (*turn.inputs, turn.reply)]
    for message in [*(messages or rollout.task.messages), *rollout.tail]:
        if message.role == "assistant":
            model += [message.reasoning, message.content]
            model += [f"{call.name} {_unescaped(call.arguments)}" for call in message.tool_calls]
        elif message.role == "tool":
            is_json = message.content[:1] in '{["'
            tools.append(_unescaped(message.content) if is_json else message.content)
        else:
            other.append(message.content)
    places = (dict.fromkeys(filter(None, texts)) for texts in (model, tools, other))
    return tuple(_BETWEEN.join(map(_spaced, texts)) for texts in places)


def as_query(text: str, place: str = "") -> str:
    """The words in order, the last perhaps unfinished. Nothing in `text` acts as an operator."""
    if len(text) > _LONGEST_SEARCH:
        raise InputError(f"A search may have up to {_LONGEST_SEARCH} characters.")
    text = _spaced(text).replace('"', " ").replace("\0", " ")
    if not (words := _WORD.findall(text)):
        raise InputError("The search goes by letters and digits, and this has none.")
    unfinished = len(words[-1]) >= _SHORTEST_PREFIX and text.endswith(words[-1])
    return (f"{place}: " if place else "") + f'"{text}"' + "*" * unfinished


def _spaced(text: str) -> str:
    if text.isascii():
        return text
    return " ".join(_UNSPACED.split(text.encode(errors="replace").decode()))


def _unescaped(text: str) -> str:
    """In JSON, a word that starts a line would otherwise begin with the n of its line break."""
    if "\\" not in text:
        return text
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)
