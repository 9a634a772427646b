"""The system prompt that a model was trained without, recorded in its chat template.

The renderer and the saved template both leave out that prompt, and no other.
"""

import re
from collections.abc import Sequence
from typing import Any

from pentagym.core.messages import Message
from pentagym.models.templates.chat_template import own_template

# In hex, since a template's abilities are found by searching its source for tags and names.
_OPENING = "{#- The system prompt that Pentagym drops: "
_RECORD = re.compile(re.escape(_OPENING) + r"((?:[0-9a-f]{2})+) #\}\n")


def dropped_system(tokenizer: Any) -> str | None:
    source = own_template(tokenizer) or ""
    found = _RECORD.search(source if isinstance(source, str) else "".join(source.values()))
    return bytes.fromhex(found[1]).decode(errors="replace") if found else None


def set_dropped_system(tokenizer: Any, prompt: str) -> None:
    """In place of any earlier one. Call it before a renderer is made of the tokenizer."""
    record, source = f"{_OPENING}{prompt.encode().hex()} #}}\n", own_template(tokenizer)
    if isinstance(source, str):
        tokenizer.chat_template = record + _RECORD.sub("", source)
    else:
        tokenizer.chat_template = {k: record + _RECORD.sub("", text) for k, text in source.items()}


def droppable_system(messages: Sequence[Message]) -> str | None:
    """A system prompt of text, with a user's message after it: a model must have a prompt left."""
    opens = len(messages) > 1 and (messages[0].role, messages[1].role) == ("system", "user")
    return messages[0].content if opens and not messages[0].media else None


def without_system(messages: Sequence[Message], dropped: str | None) -> Sequence[Message]:
    return messages[1:] if dropped and droppable_system(messages) == dropped else messages
