"""The prompt of a NeMo Gym row, which holds a request in the OpenAI Responses dialect."""

from collections.abc import Mapping
from typing import Any

from pentagym.core.messages import Message
from pentagym.core.responses import read_conversation


def read_prompt(request: Any) -> str | list[Message]:
    items = request.get("input") if isinstance(request, Mapping) else None
    if not isinstance(items, str | list):
        raise ValueError("responses_create_params needs an 'input': text or a list of messages")
    if not items or (isinstance(items, str) and not request.get("instructions")):
        return items
    return read_conversation(dict(request))
