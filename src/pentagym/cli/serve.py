"""`pentagym serve`."""

import os
from pathlib import Path
from typing import Annotated, Literal, TextIO

from typer import Option

import pentagym as pg
from pentagym.bridges.serving import PROTOCOLS, Setup
from pentagym.cli import options
from pentagym.cli.console import show, working
from pentagym.core import defaults, secrets

_PORT = 8765


def serve_command(
    env: options.Env,
    protocol: Annotated[str, Option(metavar="NAME", help=f"One of: {', '.join(PROTOCOLS)}.")],
    host: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Any but loopback needs --key-env. [default: 127.0.0.1]"),
    ] = None,
    port: Annotated[
        int | None, Option(metavar="N", help=f"0 picks a free one. [default: {_PORT}]")
    ] = None,
    key_env: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The environment variable with a token that clients must send."
        ),
    ] = None,
    stdio: Annotated[
        bool, Option("--stdio", help="Serve one session on standard input and output.")
    ] = False,
    arg: options.EnvArguments = None,
    split: Annotated[
        Literal["train", "eval"] | None,
        Option(help="Which of the environment's tasks. [default: eval, if it has them]"),
    ] = None,
    task: Annotated[
        str | None, Option(metavar="ID", help="Give every session this task, not the next one.")
    ] = None,
    idle_timeout: Annotated[
        float, Option(metavar="SECONDS", help="End an HTTP session that is silent for this long.")
    ] = 1800.0,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="nemo-gym: the folder for its YAML and data rows. [default: under runs/nemo-gym/]",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="nemo-gym: the model behind /run. [default: Gym's policy]"),
    ] = None,
    base_url: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="nemo-gym: the endpoint of --model. Without one, where Gym's model server is to "
            "listen. [default: http://127.0.0.1:8766/v1]",
        ),
    ] = None,
    api: options.Api = "chat",
    api_key_env: options.ApiKeyEnv = None,
    call_timeout: options.CallTimeout = defaults.CALL_TIMEOUT,
    tool_timeout: options.ToolTimeout = defaults.TOOL_TIMEOUT,
    reward_timeout: options.RewardTimeout = defaults.REWARD_TIMEOUT,
    rollout_timeout: options.RolloutTimeout = defaults.ROLLOUT_TIMEOUT,
    unsafe_host: options.UnsafeHost = False,
) -> None:
    """Offer an environment to other agents and frameworks.

    \b
    Examples:
      pentagym serve calculator --protocol mcp
      pentagym serve calculator --protocol openenv
      pentagym serve calculator --protocol nemo-gym --out gym
    """
    from pentagym.bridges.serving.running import serve
    from pentagym.harness.listening import Access

    pipes = _take_pipes() if stdio else None
    with working(as_json=False):
        if stdio and (host, port, key_env) != (None, None, None):
            raise pg.InputError("--stdio does not go with --host, --port or --key-env.")
        access = Access(host or "127.0.0.1", _PORT if port is None else port, _token(key_env))
        serve(
            pg.load_environment(env, **options.pairs(arg, "--arg")),
            protocol,
            pipes or access,
            split=split,
            task_id=task,
            limits=pg.Limits(
                call_timeout=call_timeout,
                tool_timeout=tool_timeout,
                reward_timeout=reward_timeout,
                rollout_timeout=rollout_timeout,
            ),
            idle_timeout=idle_timeout,
            say=lambda line: show(None, line, as_json=False),
            setup=Setup(env, out, model, base_url, api, options.api_key(api_key_env)),
        )


def _token(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not (token := os.environ.get(variable, "").strip()):
        # The name is not repeated: people paste the token itself here by mistake.
        raise pg.InputError("--key-env takes the name of a variable, and that one is not set.")
    secrets.remember(token)
    return token


def _take_pipes() -> tuple[TextIO, TextIO]:
    """Private copies, so that the environment's code can neither read nor write the protocol."""
    stdin = os.fdopen(os.dup(0), encoding="utf-8", errors="replace")
    stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    return stdin, stdout
