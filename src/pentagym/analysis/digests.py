"""Short digests, stable across processes, for texts that are too many to keep in memory."""

import hashlib
from collections.abc import Iterable

from pentagym.core.messages import Message, text_with_hashes


def short_digest(content: str | bytes) -> bytes:
    raw = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.blake2b(raw, digest_size=12).digest()


def words_digest(texts: Iterable[str]) -> bytes:
    """The same however the words are spaced, or divided among the texts."""
    return short_digest(" ".join(word for text in texts for word in text.split()))


def user_texts(messages: Iterable[Message]) -> list[str]:
    return [text_with_hashes(message) for message in messages if message.role == "user"]
