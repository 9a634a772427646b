"""What every export of an environment to another framework shares."""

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
    """For an export that records how to load the environment.

    It calls no model, so few keys are known to `secrets`: names and variables are searched too.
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
    """JSON's text and numbers are TOML's too, but for this one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
