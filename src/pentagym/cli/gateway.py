"""`pentagym gateway`."""

import json
import os
import re
import shlex
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, TextIO

from typer import Option

from pentagym.cli import options
from pentagym.cli.console import working
from pentagym.core import defaults
from pentagym.core.errors import InputError

_SHORTEST_KEY = 16


def gateway_command(
    model: options.Model,
    base_url: options.BaseUrl = None,
    api: options.Api = "chat",
    api_key_env: options.ApiKeyEnv = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Record the calls in this run folder.")
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free port.")] = 8400,
    key_env: Annotated[
        str | None,
        Option(metavar="NAME", help="The variable with the key for agents. [default: a new key]"),
    ] = None,
    call_timeout: options.CallTimeout = defaults.CALL_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Serve a model in the OpenAI and Anthropic APIs, and record its calls.

    \b
    Examples:
      pentagym gateway --model runs/trained
      pentagym gateway --model NAME --base-url https://api.openai.com/v1 --out runs/traffic
    """
    from pentagym.models.named import open_model
    from pentagym.rollout.event_loop import run_sync
    from pentagym.rollout.recording import Recording
    from pentagym.rollout.standalone import Served, serve

    # The address is this command's result, and is due while `working` diverts standard output.
    with os.fdopen(os.dup(1), "w") as stdout, working(as_json), ExitStack() as stack:
        key = _key(key_env)
        chat = open_model(model, base_url, options.api_key(api_key_env), call_timeout, api)
        recording = stack.enter_context(closing(Recording(out, chat.describe()))) if out else None
        announce = partial(_announce, stdout, model, out, key_env, as_json)
        run_sync(serve(Served(chat, recording), host, port, key, announce))
    if recording is not None:
        counts = f"calls: {recording.calls:,}, conversations: {recording.conversations:,}"
        print(f"Recorded in {recording.path} ({counts}).", file=sys.stderr)


def _key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        # The name is not repeated: people paste the key itself here by mistake.
        raise InputError("--key-env takes the name of a variable, and that one is not set.")
    if len(key) < _SHORTEST_KEY or not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"The key needs {_SHORTEST_KEY} or more ASCII characters, and no spaces.")
    return key


def _announce(
    stdout: TextIO,
    model: str,
    out: Path | None,
    key_env: str | None,
    as_json: bool,
    url: str,
    key: str,
) -> None:
    """A key that the user supplied is not printed, as this output often ends up in a log."""
    if as_json:
        facts = {"url": url, "key": None if key_env else key, "out": out and str(out)}
        print(json.dumps(facts), file=stdout, flush=True)
        return
    shown = f'"${key_env}"' if key_env else key
    lines = [
        f"Serving {model} at {url}. In your agent's shell:\n",
        f"  export OPENAI_BASE_URL={shlex.quote(f'{url}/v1')} OPENAI_API_KEY={shown}",
        f"  export ANTHROPIC_BASE_URL={shlex.quote(url)} ANTHROPIC_API_KEY={shown}\n",
        f"Recording to {out}. Ctrl-C stops." if out else "Ctrl-C stops.",
    ]
    print("\n".join(lines), file=stdout, flush=True)
