"""How long things may take, and how much may fail."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

from pentagym.core import defaults
from pentagym.core.errors import InputError


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Times are in seconds, and leave out waiting in a queue."""

    call_timeout: float = defaults.CALL_TIMEOUT
    tool_timeout: float = defaults.TOOL_TIMEOUT
    reward_timeout: float = defaults.REWARD_TIMEOUT
    rollout_timeout: float = defaults.ROLLOUT_TIMEOUT
    max_failures: float = defaults.MAX_FAILURES
    """The run stops when more than this share of its rollouts fail."""

    def __post_init__(self) -> None:
        for name in ("call_timeout", "tool_timeout", "reward_timeout", "rollout_timeout"):
            check_seconds(**{name: getattr(self, name)})
        if not (isinstance(self.max_failures, Real) and 0 <= self.max_failures <= 1):
            raise InputError(f"max_failures is a share from 0 to 1, not {self.max_failures!r}.")


def check_count(**settings: int | None) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, int | None):
            raise InputError(f"{name} must be a whole number (an int), not {value!r}.")
    check_positive(**settings)


def check_positive(**settings: float | None) -> None:
    for name, value in _numbers(settings):
        if not 0 < value < float("inf"):
            raise InputError(f"{name} must be more than 0, not {value}.")


def check_seconds(**settings: float) -> None:
    """For time limits that cannot be left unset."""
    for name, value in settings.items():
        if value is None:
            raise InputError(f"{name} must be a number of seconds, not None.")
    check_positive(**settings)


def check_not_negative(**settings: float | None) -> None:
    for name, value in _numbers(settings):
        if not 0 <= value < float("inf"):
            raise InputError(f"{name} must be 0 or more, not {value}.")


def _numbers(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Those that are set."""
    for name, value in settings.items():
        if not isinstance(value, Real | None):
            raise InputError(f"{name} must be a number, not {value!r}.")
        if isinstance(value, int) and value > sys.maxsize:
            raise InputError(f"{name} must be at most {sys.maxsize:,}.")
        if value is not None:
            yield name, value
