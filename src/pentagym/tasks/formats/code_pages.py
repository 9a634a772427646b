"""Telling Windows-1252 from other code pages, though nearly any bytes decode as Windows-1252."""

import re
from collections.abc import Iterable

_NOT_WESTERN = re.compile(
    "|".join(
        [
            r"[À-ÖØ-öø-ÿ]{4}",  # a word of Cyrillic, Greek, Hebrew or Arabic
            r"[Â-ß][€-™\x80-\x9f¡-¿]",  # UTF-8
        ]
    )
)


def is_western(chunks: Iterable[bytes]) -> bool:
    return not any(_NOT_WESTERN.search(chunk.decode("cp1252")) for chunk in chunks)
