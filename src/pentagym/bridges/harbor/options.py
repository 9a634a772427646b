"""What the user has allowed and chosen."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pentagym.core import secrets
from pentagym.core.errors import InputError

Images = Literal["auto", "podman", "buildah", "docker", "host"]
Network = Literal["none", "build", "all"]

_HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


class Unsupported(InputError):
    """The task is sound, but asks for what it cannot have here."""


@dataclass(frozen=True, kw_only=True)
class Options:
    images: Images
    network: Network
    variables: tuple[str, ...]
    as_root: bool
    guard_programs: bool
    reward: str | None
    command_timeout: float
    disk_mb: int

    def withheld(self, variables: Mapping[str, str]) -> set[str]:
        """The user's variables that Harbor would fill in, and that were not allowed."""
        wanted = filter(None, map(_HOST_VARIABLE.fullmatch, variables.values()))
        return {each[1] for each in wanted if each[1] in os.environ} - set(self.variables)

    def expand(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self._value(text) for name, text in variables.items()}

    def _value(self, text: str) -> str:
        if not (wanted := _HOST_VARIABLE.fullmatch(text)):
            return text
        name, default = wanted[1], wanted[2]
        if name in self.variables and name in os.environ:
            secrets.remember(os.environ[name])
            return os.environ[name]
        if default is not None:
            return default
        fix = "It is not set" if name in self.variables else f"Allow it with --arg variables={name}"
        raise Unsupported(f"it wants your variable {name}. {fix}")
