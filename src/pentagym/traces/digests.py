"""Keys for messages, equal for a reply and for its echo in a later request.

They are Python's own hashes, several times faster than any other, and good for one process only.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate

import orjson

from pentagym.core.messages import Message


def digest(*parts: Hashable) -> int:
    return hash(parts)


def message_digest(message: Message) -> int:
    """Agents write arguments out again, rename calls, and drop reasoning and text beside calls."""
    if not message.tool_calls:
        return hash((message.role, message.content.strip()))
    return hash(tuple([(call.name, _meaning(call.arguments)) for call in message.tool_calls]))


def prefixes(digests: Iterable[Hashable]) -> Iterator[int]:
    """A key for the first message, for the first two, and so on."""
    keys = accumulate(digests, digest, initial=0)
    next(keys)
    return keys


def _meaning(arguments: str) -> str | bytes:
    try:
        return orjson.dumps(orjson.loads(arguments.strip() or "{}"), option=orjson.OPT_SORT_KEYS)
    except (ValueError, TypeError):
        return arguments
