"""From the text of a flag to what the library takes."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pentagym as pg
from pentagym.core import secrets
from pentagym.core.errors import InputError
from pentagym.core.suggest import unknown

if TYPE_CHECKING:
    from pentagym.environment import Environment

_FIELDS = ("prompt", "answer", "id")
_SHORTEST_KEY = 16


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE, not {item!r}.")
        if name in found:
            raise InputError(f"{flag} {name} is given twice.")
        found[name] = value
    return found


def environment(
    address: str, arguments: list[str] | None, harness: str | None = None
) -> "Environment":
    env = pg.load_environment(address, **pairs(arguments, "--arg"))
    if harness is None:
        return env
    from pentagym.rollout.swapping import with_harness

    return with_harness(env, harness)


def task_file(path: Path | None, column: list[str] | None) -> Any:
    columns: dict[str, Any] = pairs(column, "--column")
    if others := columns.keys() - _FIELDS:
        raise InputError(f"--column: {unknown('field', min(others), _FIELDS)}")
    if columns and path is None:
        raise InputError("--column goes with --tasks FILE.")
    return path and pg.tasks.from_file(path, **columns)


def prices(text: str, flag: str) -> tuple[float, ...]:
    with suppress(ValueError):
        if len(numbers := tuple(map(float, text.split(",")))) in (2, 3):
            return numbers
    raise InputError(
        f"{flag} takes two numbers, as in 2.5,10, and a third for cached input, not {text!r}."
    )


def number(text: str, flag: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{flag} takes a number, not {text!r}.") from None


def ray(address: str | None) -> bool | str:
    return address == "local" or address or False


def api_key(variable: str | None) -> str | None:
    """The key that Pentagym sends to an endpoint."""
    return None if variable is None else secrets.from_variable(variable, "--api-key-env")


def server_key(variable: str | None) -> str | None:
    """The key that clients must send to Pentagym."""
    if variable is None:
        return None
    key = secrets.from_variable(variable, "--key-env")
    if len(key) < _SHORTEST_KEY or not secrets.fits_header(key):
        raise InputError(f"The key needs {_SHORTEST_KEY} or more ASCII characters, and no spaces.")
    secrets.remember(key)
    return key
