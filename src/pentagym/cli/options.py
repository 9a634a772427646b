"""Options that several commands have, defined once so that they mean the same everywhere."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import pentagym as pg
from pentagym.core.defaults import SFT_STEPS
from pentagym.core.errors import InputError

if TYPE_CHECKING:
    from pentagym.environment import Environment

Env = Annotated[
    str, Argument(metavar="ENV", help="A name from `list`, file.py[:name], or SCHEME:ADDRESS.")
]
EnvArguments = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="An argument for the environment. Repeatable."),
]
Harness = Annotated[
    Literal["opencode", "mini-swe-agent"] | None,
    Option(help="Run this agent in a sandbox, in place of the environment's harness."),
]
TaskFile = Annotated[
    Path | None, Option(metavar="FILE", help="Use these tasks, not the environment's.")
]
Columns = Annotated[
    list[str] | None,
    Option(metavar="FIELD=NAME", help="Which column of --tasks is the prompt, answer or id."),
]
Model = Annotated[str, Option(metavar="NAME", help="A Hugging Face id or a folder, run locally.")]
BaseUrl = Annotated[
    str | None,
    Option(metavar="URL", help="Use --model at this endpoint instead."),
]
Api = Annotated[
    Literal["chat", "responses", "anthropic", "tokens"],
    Option(help="The API that --base-url speaks. tokens: ids, to vLLM, SGLang or llama.cpp."),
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
MaxTurns = Annotated[
    int | None, Option(metavar="N", help="Only conversations of at most N assistant turns.")
]
DropErrors = Annotated[
    bool, Option("--drop-errors", help="Leave out conversations with a failed or broken call.")
]
Margin = Annotated[
    float, Option(metavar="REWARD", help="The loss that you accept: 0.05 is 5 points.")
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


def environment(address: str, arguments: list[str] | None, harness: str | None) -> "Environment":
    env = pg.load_environment(address, **pairs(arguments, "--arg"))
    if harness is None:
        return env
    from pentagym.rollout.swapping import with_harness

    return with_harness(env, harness)


def task_file(path: Path | None, column: list[str] | None) -> Any:
    columns: dict[str, Any] = pairs(column, "--column")
    if unknown := columns.keys() - {"prompt", "answer", "id"}:
        raise InputError(f"--column sets prompt, answer or id, not {min(unknown)}.")
    if columns and path is None:
        raise InputError("--column goes with --tasks FILE.")
    return path and pg.tasks.from_file(path, **columns)


def prices(text: str, flag: str) -> tuple[float, float]:
    try:
        price_in, price_out = map(float, text.split(","))
    except ValueError:
        raise InputError(f"{flag} takes two numbers, as in 2.5,10, not {text!r}.") from None
    return price_in, price_out


def api_key(variable: str | None) -> str | None:
    if variable is not None and not os.environ.get(variable):
        # The name is not repeated: people paste the key itself here by mistake.
        raise InputError("--api-key-env takes the name of a variable, and that one is not set.")
    return variable and os.environ[variable]
