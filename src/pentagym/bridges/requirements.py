"""Requirements of the virtual environments in which other frameworks run."""

import hashlib
import sys

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pentagym.core.errors import InputError


def requirement(line: str) -> Requirement:
    """With its canonical name."""
    try:
        found = Requirement(line.strip())
    except ValueError:
        raise InputError(f"{line!r:.80} is not a requirement.") from None
    found.name = canonicalize_name(found.name)
    return found


def digest_of(*words: str) -> str:
    """For the name of what is installed in the cache. It differs between versions of Python."""
    text = "\0".join([*words, sys.implementation.cache_tag])
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
