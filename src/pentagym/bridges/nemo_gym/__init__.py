"""`nemo-gym:ADDRESS`: one of NeMo Gym's resources servers as an environment.

`harness` runs a row through `client`. In the other direction, `server` serves ours to NeMo Gym.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pentagym.bridges.nemo_gym.client import Client, locate, parse_address
from pentagym.bridges.nemo_gym.harness import Loop, nemo_gym_reward
from pentagym.core import secrets
from pentagym.core.description import named
from pentagym.core.errors import InputError
from pentagym.core.settings import check_count
from pentagym.environment.environment import Environment
from pentagym.system.threads import run_sync
from pentagym.tasks.loaders import as_source
from pentagym.tasks.rows import Located
from pentagym.tasks.source import TaskSource


def find(address: str) -> Callable[..., Environment]:
    """The addresses `nemo-gym:URL`, `nemo-gym:NAME@URL` and `nemo-gym:NAME`."""
    return partial(_environment, *parse_address(address))


def _environment(
    name: str | None,
    url: str,
    /,
    tasks: str | Path | None = None,
    eval_tasks: str | Path | None = None,
    max_turns: int | None = None,
    key_env: str | None = None,
) -> Environment:
    check_count(max_turns=max_turns)
    token = "" if key_env is None else secrets.from_variable(key_env, "key_env")
    client, stepped = run_sync(locate(Client(url, token), name))
    here = Path.cwd()
    return Environment(
        TaskSource("a NeMo Gym server", _no_tasks) if tasks is None else as_source(tasks, here),
        eval_tasks=None if eval_tasks is None else as_source(eval_tasks, here),
        harness=Loop(client, stepped, max_turns),
        reward=named("nemo_gym_reward", nemo_gym_reward),
    )


def _no_tasks(base: Path | None) -> Iterator[Located]:
    raise InputError(
        "A NeMo Gym server holds no tasks. Give its data rows with --tasks FILE, or with "
        "--arg tasks=FILE."
    )
