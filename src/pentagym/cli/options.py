"""Options that several commands have, defined once so that they mean the same everywhere."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pentagym.core.defaults import SFT_STEPS
from pentagym.core.errors import InputError

Env = Annotated[str, Argument(metavar="ENV", help="A bundled environment, or file.py[:name].")]
EnvArguments = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="An argument for the environment. Repeatable."),
]
Model = Annotated[str, Option(metavar="NAME", help="A Hugging Face id or a folder, run locally.")]
BaseUrl = Annotated[
    str | None,
    Option(metavar="URL", help="Use --model at this OpenAI-compatible endpoint instead."),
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


def api_key(variable: str | None) -> str | None:
    if variable is not None and not os.environ.get(variable):
        # The name is not repeated: people paste the key itself here by mistake.
        raise InputError("--api-key-env takes the name of a variable, and that one is not set.")
    return variable and os.environ[variable]
