"""`nemo-gym:ADDRESS`: one of NeMo Gym's resources servers as an environment.

`launcher` starts a server of an `installation`, or `client` finds one that is running. Gym's
`config` names its agent and its `rows`, and `harness` runs a row as that agent would. In the other
direction, `server` serves our environments to NeMo Gym.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pentagym.bridges.nemo_gym import config
from pentagym.bridges.nemo_gym.client import Client, Found, is_listening, locate, parse_address
from pentagym.bridges.nemo_gym.config import Agent, Refused
from pentagym.bridges.nemo_gym.harness import Loop, Verifier
from pentagym.bridges.nemo_gym.installation import find_gym
from pentagym.bridges.nemo_gym.launcher import Plan, Server, read_plan
from pentagym.bridges.nemo_gym.rows import Datasets
from pentagym.core import secrets
from pentagym.core.errors import InputError
from pentagym.core.settings import check_count
from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.replay.environment import open_judge
from pentagym.system.progress import waiting
from pentagym.system.threads import run_sync
from pentagym.tasks.source import TaskSource

USUAL_HEAD = "http://127.0.0.1:11000"


def find(address: str) -> Callable[..., Environment]:
    """The addresses `nemo-gym:NAME`, `nemo-gym:NAME@URL` and `nemo-gym:URL`."""
    return partial(_environment, *parse_address(address))


def _environment(
    name: str | None,
    url: str | None,
    /,
    tasks: str | Path | None = None,
    eval_tasks: str | Path | None = None,
    max_turns: int | None = None,
    key_env: str | None = None,
    agent: str | None = None,
    gym: str | Path | None = None,
    python: str | None = None,
    judge: str | None = None,
    judge_base_url: str | None = None,
    judge_api_key_env: str | None = None,
) -> Environment:
    check_count(max_turns=max_turns)
    for_starting = gym, python, judge, judge_base_url, judge_api_key_env
    if url is None and not any(for_starting) and is_listening(USUAL_HEAD):
        url = USUAL_HEAD
    if url is None:
        plan = _plan(str(name), gym, python, agent).with_max_turns(max_turns)
        train, held_out = _splits(plan.datasets, tasks, eval_tasks)
        if tasks is None:
            plan.datasets.check_first_rows()
        model = open_judge(judge, judge_base_url, judge_api_key_env)
        harness = _start(plan, model)
        return Environment(train, eval_tasks=held_out, harness=harness, reward=Verifier(model))
    if any(for_starting):
        raise InputError(
            "gym, python and judge are for a server that Pentagym starts: give no URL."
        )
    token = "" if key_env is None else secrets.from_variable(key_env, "key_env")
    found = run_sync(locate(Client(url, token), name))
    chosen = _agent_of(found, agent)
    datasets = _datasets_of(found, chosen)
    train, held_out = _splits(datasets, tasks, eval_tasks)
    harness = Loop(found.client, chosen.kind, max_turns or chosen.max_steps, datasets)
    return Environment(train, eval_tasks=held_out, harness=harness, reward=Verifier())


def _plan(name: str, gym: str | Path | None, python: str | None, agent: str | None) -> Plan:
    if (installation := find_gym(gym)) is None:
        raise InputError(
            f"NeMo Gym is not on PATH, and no head server is at {USUAL_HEAD}. Give --arg "
            "gym=FOLDER: a checkout of it, or a virtual environment with the package nemo-gym."
        )
    return read_plan(installation, name, python, agent)


def _start(plan: Plan, judge: ChatModel | None) -> Loop:
    if judge is None and plan.server.needs_judge:
        raise Refused(
            f"{plan.name} needs a judge. Give --arg judge=MODEL, and for an endpoint --arg "
            "judge_base_url=URL and --arg judge_api_key_env=VARIABLE."
        )
    server, agent = Server(plan), plan.agent
    with waiting(f"Starting {plan.name}"):
        server.start()
    return Loop(server, agent.kind, agent.max_steps, plan.datasets, plan.digest(), judge)


def _splits(
    datasets: Datasets, tasks: str | Path | None, eval_tasks: str | Path | None
) -> tuple[TaskSource, TaskSource | None]:
    """With `tasks`, none of Gym's rows are used: `eval` would run its held-out ones instead."""
    train, held_out = datasets.splits() if tasks is None else (datasets.given(tasks), None)
    return train, held_out if eval_tasks is None else datasets.given(eval_tasks)


def _agent_of(found: Found, wanted: str | None) -> Agent:
    instance = str((found.listing or {}).get("config_path"))
    if candidates := config.agents_in(found.config, instance):
        chosen = config.choose_agent(candidates, wanted, instance)
        config.check_agent(chosen.kind, instance)
        return chosen
    if wanted is not None:
        config.check_agent(wanted, str(found.client))
        return Agent(wanted)
    if found.is_gyms:
        raise Refused(
            f"{found.client} does not say which agent it needs, and its rewards depend on that. "
            "Write nemo-gym:NAME or nemo-gym:NAME@HEAD_URL, or give what its config says: --arg "
            "agent=TYPE, and its max_steps as --arg max_turns=N."
        )
    return Agent(config.STEPPED if found.stepped else config.SIMPLE)


def _datasets_of(found: Found, agent: Agent) -> Datasets:
    """A head server names its folders, which are of use if it is on this machine."""
    listing = found.listing or {}
    roots = [Path.cwd(), *Path(str(listing.get("dir_path") or "")).parents[1:2]]
    return Datasets(agent.server or "A NeMo Gym server", agent.datasets, roots, agent.instances)
