"""The parts of reading a reply that every tool format shares."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from pentagym.core.messages import Message, ToolCall

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def split_reasoning(text: str, prompt_end: str) -> tuple[str, str]:
    """The reasoning that opens a reply, and the rest. The prompt may hold the opening tag."""
    for opening, closing in _REASONING_TAGS:
        if text.lstrip().startswith(opening) or prompt_end.rstrip().endswith(opening):
            reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
            return reasoning.strip(), rest.lstrip()
    return "", text


def give_ids(calls: Sequence[ToolCall], earlier: Sequence[Message]) -> tuple[ToolCall, ...]:
    """Ids that are new to the conversation, of nine letters and digits as Mistral demands.

    A usable id that the model wrote is kept, so that the result cites what the model can see.
    """
    taken = {call.id for message in earlier for call in message.tool_calls}
    fresh = (id_ for n in count(len(taken)) if (id_ := f"call{n:05d}") not in taken)
    named = []
    for call in calls:
        usable = len(call.id) == 9 and call.id.isalnum() and call.id not in taken
        named.append(call if usable else replace(call, id=next(fresh)))
        taken.add(named[-1].id)
    return tuple(named)
