"""What a mistyped name was probably meant to be."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence to end an error with, or nothing if no name is close."""
    by_folded = {name.casefold(): name for name in known}
    close = get_close_matches(str(word).casefold(), by_folded, 1)
    return f"Did you mean {by_folded[close[0]]}?" if close else ""


def near_path(path: Path, pattern: str = "*") -> str:
    """The same for a path that is missing, among the names beside it."""
    try:
        beside = [] if path.exists() else [each.name for each in path.parent.glob(pattern)]
    except (OSError, ValueError):
        return ""
    return did_you_mean(path.name, beside)


def unknown(kind: str, word: object, known: Iterable[str]) -> str:
    """The whole error for a name that is not one of a few."""
    names = list(known)
    choices = f"{did_you_mean(word, names)} Choose from: {', '.join(names)}."
    return f"There is no {kind} {word!r}. {choices.lstrip()}"
