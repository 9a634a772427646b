"""Short keys for messages, equal for a reply and for its echo in a later request."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b

import orjson

from pentagym.core.messages import Message


def digest(*parts: str | bytes) -> bytes:
    data = (p if isinstance(p, bytes) else p.encode(errors="surrogatepass") for p in parts)
    return blake2b(b"\0".join(data), digest_size=12).digest()


def message_digest(message: Message) -> bytes:
    """Agents write arguments out again, rename calls, and drop reasoning and text beside calls."""
    if not message.tool_calls:
        return digest(message.role, message.content.strip())
    calls = message.tool_calls
    return digest("calls", *(part for c in calls for part in (c.name, _meaning(c.arguments))))


def prefixes(digests: Iterable[bytes]) -> Iterator[bytes]:
    """A key for the first message, for the first two, and so on."""
    key = b""
    for one in digests:
        yield (key := blake2b(key + one, digest_size=12).digest())


def _meaning(arguments: str) -> str | bytes:
    with suppress(ValueError, TypeError):
        return orjson.dumps(orjson.loads(arguments.strip() or "{}"), option=orjson.OPT_SORT_KEYS)
    return arguments
