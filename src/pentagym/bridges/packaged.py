"""Shared by the exports of an environment to other frameworks."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pentagym.core import secrets
from pentagym.core.errors import InputError

_SECRET_ARGUMENT = re.compile(
    r"(api.?key|secret|password|(\b|access.|api.|auth.|hf.)token)[\"']?[=:]"
    r"|https?://[^/\s]*@|://[^/\s]*:[^/\s]*@",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Packaged:
    out: str
    tasks: int
    next: str
    """The other framework's command that runs it."""


def refuse_secrets(address: str | Path, arguments: Mapping[str, Any]) -> None:
    """Raise InputError if the address or arguments, which an export writes down, hold a secret.

    An export calls no model, so `secrets` knows few keys. Argument names and the values of
    environment variables are therefore checked too.
    """
    given = " ".join(
        [str(address), *(f"{name}={text}" for name, text in arguments.items() if text)]
    )
    keys = (v for n, v in os.environ.items() if n.endswith(("_KEY", "_TOKEN")) and len(v) >= 16)
    known = secrets.redact_text(given) != given or any(key in given for key in keys)
    if known or _SECRET_ARGUMENT.search(given):
        raise InputError(
            "The address or an --arg holds a key or password, which would be written to a file. "
            "Have the environment read it from a variable."
        )


def toml_value(value: object) -> str:
    """JSON strings and numbers are valid TOML, except for an unescaped DEL character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
