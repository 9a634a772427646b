"""The API keys that this process knows, so that they can be kept out of what it writes."""

import json
import os
import re
import threading
from urllib.parse import quote

from pentagym.core.errors import InputError

MASK = "[redacted]"

# Local servers take any key, so people pass words like these, which also occur in ordinary text.
_FILLER = re.compile(
    r"(sk|no|not|none|needed|required|used|unused|empty|dummy|fake|placeholder|any|anything"
    r"|your|my|api|key|token|here|test|local|lm|studio|ollama|vllm|x|[-_ ])+",
    re.IGNORECASE,
)

_forms: tuple[bytes, ...] = ()
_lock = threading.Lock()


def remember(secret: str | None) -> None:
    """Have `redact` hide this from now on, unless it looks like a placeholder."""
    global _forms
    if not secret or _is_placeholder(secret):
        return
    escaped = json.dumps(secret)[1:-1]
    spellings = (secret, escaped, escaped.replace("/", "\\/"), quote(_encode(secret), safe=""))
    with _lock:
        # Longest first, or a key that begins with another key would be only half hidden.
        _forms = tuple(sorted({*_forms, *map(_encode, spellings)}, key=len, reverse=True))


def from_variable(variable: str, argument: str) -> str:
    """The key in the environment variable that the user named with `argument`."""
    if not (key := os.environ.get(variable, "").strip()):
        # The name is not repeated: people paste the key itself here by mistake.
        raise InputError(f"{argument} takes the name of a variable, and that one is not set.")
    return key


def fits_header(key: str) -> bool:
    """Whether it is all visible ASCII, and not empty."""
    return re.fullmatch(r"[!-~]+", key) is not None


def redact(data: bytes) -> bytes:
    for form in _forms:
        data = data.replace(form, MASK.encode())
    return data


def redact_text(text: str) -> str:
    return redact(_encode(text)).decode(errors="surrogatepass") if _forms else text


def _is_placeholder(secret: str) -> bool:
    word_or_number = len(secret) < 16 and (secret.isalpha() or secret.isdigit())
    return len(secret) < 8 or word_or_number or _FILLER.fullmatch(secret) is not None


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
