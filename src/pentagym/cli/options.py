"""Options that several commands have, defined once so that they mean the same everywhere.

MERGED: From the text of a flag to what the library takes.
"""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, BadParameter, Option

import pentagym as pg
from pentagym.core import secrets
from pentagym.core.defaults import SFT_STEPS
from pentagym.core.errors import InputError, unknown

if TYPE_CHECKING:
    from pentagym.environment.environment import Environment


def one_of(kind: str, names: Collection[str]) -> Callable[[str], str]:
    """A parser that, unlike Typer's own, says which choice a mistyped one is close to."""

    def parse(word: str) -> str:
        if word not in names:
            raise BadParameter(unknown(kind, word, names))
        return word

    return parse


_Harness = Literal["opencode", "mini-swe-agent"]
_Api = Literal["chat", "responses", "anthropic", "tokens"]
_Split = Literal["train", "eval"]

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
    Option(metavar="FIELD=NAME", help="Which column of --tasks is the prompt, answer or id."),
]
Split = Annotated[
    _Split | None,
    Option(
        parser=one_of("split", get_args(_Split)),
        help="Which of the environment's tasks. [default: eval, if it has them]",
    ),
]
Model = Annotated[str, Option(metavar="NAME", help="A Hugging Face id or a folder, run locally.")]
BaseUrl = Annotated[
    str | None,
    Option(metavar="URL", help="Use --model at this endpoint instead."),
]
Api = Annotated[
    _Api,
    Option(
        parser=one_of("API", get_args(_Api)),
        help="The API that --base-url speaks. tokens: ids, to vLLM, SGLang or llama.cpp.",
    ),
]
ApiKeyEnv = Annotated[
    str | None, Option(metavar="NAME", help="The environment variable with the endpoint's key.")
]
Out = Annotated[
    Path | None,
    Option(
        metavar="DIR", help="The run folder; the same command resumes it. [default: under runs/]"
    ),
]
TasksPerStep = Annotated[int, Option(metavar="N", help="Tasks behind each GRPO update.")]
Samples = Annotated[int, Option(metavar="N", help="Rollouts for each task.")]
Concurrency = Annotated[int, Option(metavar="N", help="Rollouts in flight at once.")]
MaxTokens = Annotated[
    int | None,
    Option(metavar="N", help="Token limit for one turn. [default: the environment's or model's]"),
]
Seed = Annotated[int, Option(metavar="N", help="Fixes a local model's random choices.")]
LoraRank = Annotated[int, Option(metavar="N", help="Rank of a new adapter.")]
Full = Annotated[bool, Option("--full", help="Train all weights, not an adapter.")]
EvalLimit = Annotated[int | None, Option(metavar="N", help="Only N of the held-out tasks.")]
SftSteps = Annotated[
    int | None,
    Option(metavar="N", help=f"Supervised updates. [default: one pass, or {SFT_STEPS} if more]"),
]
BatchSize = Annotated[int, Option(metavar="N", help="Conversations behind a supervised update.")]
MinReward = Annotated[
    float | None, Option(metavar="R", help="Only conversations with at least this reward.")
]
MaxLoggedTurns = Annotated[
    int | None, Option(metavar="N", help="Only conversations of at most N assistant turns.")
]
DropErrors = Annotated[
    bool, Option("--drop-errors", help="Leave out conversations with a failed or broken call.")
]
Price = Annotated[
    str | None,
    Option(
        metavar="IN,OUT[,CACHED]",
        help="What a million tokens cost with --model. [default: its list price, if known]",
    ),
]
PricePerHour = Annotated[
    float | None,
    Option(metavar="PRICE", help="What an hour costs of the machine that serves --model."),
]
Margin = Annotated[
    float, Option(metavar="REWARD", help="The loss that you accept: 0.05 is 5 points.")
]
Ray = Annotated[
    str | None,
    Option(
        metavar="[ADDRESS]",
        help="With --base-url: run rollouts on a Ray cluster (HOST:PORT), or start a local one.",
    ),
]
CallTimeout = Annotated[float, Option(metavar="SECONDS", help="Time limit for a model call.")]
ToolTimeout = Annotated[float, Option(metavar="SECONDS", help="Time limit for a tool call.")]
RewardTimeout = Annotated[float, Option(metavar="SECONDS", help="Time limit for a reward.")]
RolloutTimeout = Annotated[float, Option(metavar="SECONDS", help="Time limit for a rollout.")]
MaxFailures = Annotated[
    float, Option(metavar="SHARE", help="Stop when more than this share of rollouts fail.")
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
