"""The command that a user would run next, written so that a shell takes it as printed."""

import shlex
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.core.secrets import MASK

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""Where the next command needs a model and the user has named none. It runs on any CPU."""


def command(*words: str | Path) -> str:
    return shlex.join(["pentagym", *map(_word, words)])


def environment(
    address: str, arg: list[str] | None, harness: str | None = None, unsafe_host: bool = False
) -> list[str]:
    """The words that load the same environment again."""
    words = [_unless_secret(address, MASK)]
    for item in arg or ():
        words += ["--arg", _unless_secret(item, f"{item.partition('=')[0]}={MASK}")]
    words += ["--harness", harness] if harness else []
    return words + ["--unsafe-host"] * unsafe_host


def tasks(file: Path | None, column: list[str] | None) -> list[str]:
    if file is None:
        return []
    return ["--tasks", str(file), *(word for item in column or () for word in ("--column", item))]


def _word(word: str | Path) -> str:
    """A path that begins with a hyphen would be read as a flag."""
    return f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)


def _unless_secret(word: str, masked: str) -> str:
    """What a command prints often ends up in a log."""
    from pentagym.bridges.packaged import refuse_secrets

    try:
        refuse_secrets(word, {})
    except InputError:
        return masked
    return word
