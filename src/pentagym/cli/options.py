"""Flags: those made from settings records, others that commands share, and their parsers."""

import inspect
import os
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args, get_origin

from typer import Argument, BadParameter, Option

import pentagym as pg
from pentagym.core import secrets
from pentagym.core.errors import InputError, unknown
from pentagym.core.settings import Limits, Setting

if TYPE_CHECKING:
    from pentagym.environment.environment import Environment

_Command = TypeVar("_Command", bound=Callable[..., None])

_FIELDS = ("prompt", "answer", "id", "media")
_SHORTEST_KEY = 16


def with_flags(*settings: Setting) -> Callable[[_Command], _Command]:
    """Give a command a flag for each setting, which it takes as `**flags`.

    The help lists them before the command's keyword-only parameters. Of two with one name, the
    later is used.
    """

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        at = sum(each.kind is not each.KEYWORD_ONLY for each in own)
        own[at:at] = {each.name: _parameter(each) for each in settings}.values()
        command.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        return command

    return decorate


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Turn the values of those flags into the keywords that the library takes."""
    limits = {each.name for each in Limits.declared()} & flags.keys()
    found = {name: value for name, value in flags.items() if name not in limits}
    if limits:
        found["limits"] = Limits.pick(flags)
    if "api_key_env" in found:
        variable = found.pop("api_key_env")
        found["api_key"] = (
            None if variable is None else secrets.from_variable(variable, "--api-key-env")
        )
    if "ray" in found:
        found["ray"] = found["ray"] == "local" or found["ray"] or False
    if "log" in found:
        found["log"] = found["log"] or ()
    for name in found.keys() & {"price", "logged_price"}:
        found[name] = prices(found[name], flag(name)) if found[name] else None
    if (text := found.get("backend_price")) is not None:
        found["backend_price"] = tuple(number(part, "--backend-price") for part in text.split(","))
    return found


def with_server(command: str, flags: dict[str, Any]) -> str:
    """The next command after training. A model's folder does not choose where a key goes."""
    url = flags["backend_url"]
    return f"TINKER_BASE_URL={shlex.quote(url)} {command}" if url else command


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parameter(setting: Setting) -> inspect.Parameter:
    name = "api_key_env" if setting.name == "api_key" else setting.name  # a key is never a flag
    kind, parser = _flag_type(setting), None
    for each in (kind, *get_args(kind)):
        if get_origin(each) is Literal:
            parser = one_of("API" if name == "api" else name, get_args(each))
    option = Option(flag(name), metavar=setting.metavar or None, help=setting.help, parser=parser)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=setting.default if kind == setting.type else None,
        annotation=Annotated[kind, option],
    )


def _flag_type(setting: Setting) -> Any:
    """Where Python takes several forms, such as a function or its address, a flag takes text."""
    forms = get_args(setting.type)
    if Sequence[str] in forms:
        return list[str] | None
    if setting.metavar == "FILE":
        return Path | None
    return str | None if str in forms or Sequence[float] in forms else setting.type


def one_of(kind: str, names: Collection[str]) -> Callable[[str], str]:
    """A parser that, unlike Typer's own, says which choice a mistyped one is close to."""

    def parse(word: str) -> str:
        if word not in names:
            raise BadParameter(unknown(kind, word, names))
        return word

    return parse


_Harness = Literal["opencode", "mini-swe-agent"]

Env = Annotated[
    str, Argument(metavar="ENV", help="A name from `list`, file.py[:name], or SCHEME:ADDRESS.")
]
EnvArguments = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="An argument for the environment. Repeatable."),
]
Harness = Annotated[
    _Harness | None,
    Option(
        parser=one_of("harness", get_args(_Harness)),
        help="Run this agent in a sandbox, in place of the environment's harness.",
    ),
]
TaskFile = Annotated[
    Path | None, Option(metavar="FILE", help="Use these tasks, not the environment's.")
]
Columns = Annotated[
    list[str] | None,
    Option(metavar="FIELD=NAME", help="--tasks' column for prompt, answer, id or media."),
]
Model = Annotated[str, Option(metavar="NAME", help="A Hugging Face id or a folder, run locally.")]
Out = Annotated[
    Path | None,
    Option(
        metavar="DIR", help="The run folder; the same command resumes it. [default: under runs/]"
    ),
]


def _allow_host(allowed: bool) -> bool:
    if allowed:
        os.environ["PENTAGYM_UNSAFE_HOST"] = "1"
    return allowed


UnsafeHost = Annotated[
    bool,
    Option("--unsafe-host", callback=_allow_host, help="Let model-written code run unsandboxed."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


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
    from pentagym.environment.presets import with_harness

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


def server_key(variable: str | None) -> str | None:
    """The key that clients must send to Pentagym."""
    if variable is None:
        return None
    key = secrets.from_variable(variable, "--key-env")
    if len(key) < _SHORTEST_KEY or not secrets.fits_header(key):
        raise InputError(f"The key needs {_SHORTEST_KEY} or more ASCII characters, and no spaces.")
    secrets.remember(key)
    return key
