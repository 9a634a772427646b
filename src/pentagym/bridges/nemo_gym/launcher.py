"""Start one of Gym's resources servers ourselves: on loopback, with a token, and without Ray."""

import hashlib
import os
import re
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pentagym.bridges.nemo_gym.client import Client
from pentagym.bridges.nemo_gym.config import (
    OWN_CODE,
    Agent,
    Block,
    Lacks,
    Refused,
    agents_in,
    blocks,
    choose_agent,
)
from pentagym.bridges.nemo_gym.installation import Installation, requirements_of, with_requirements
from pentagym.bridges.nemo_gym.outside import gym_main
from pentagym.bridges.nemo_gym.rows import Datasets
from pentagym.bridges.server_process import (
    FAILED_DOWNLOAD,
    FailedStart,
    ServerProcess,
    inherited,
    last_error,
)
from pentagym.core import jsonio
from pentagym.core.dialects.base import Json
from pentagym.core.errors import InputError
from pentagym.sandbox.outside_servers import SECRET, check_runs_no_code
from pentagym.system import install, process, threads

_MAIN = Path(gym_main.__file__)
_AGENTS = "responses_api_agents"
_RAY_CALL = re.compile(r"\bray\.([\w.]+)\(")
_RAY_OFFERS = {"remote", "get", "cancel", "init", "is_initialized", "shutdown"}
_WALL_CLOCKS = {"max_time_seconds", "max_rollout_time_seconds", "model_call_timeout"}
"""Settings that would count our queues against the model. Our own time limits apply instead."""


@dataclass(frozen=True)
class Plan:
    """A server whose config has been read and accepted. Nothing of its own has run yet."""

    name: str
    gym: Installation
    python: Path
    described: Json
    """What `gym_main.read_config` returned."""
    agent: Agent
    server: Block
    folder: Path

    @property
    def datasets(self) -> Datasets:
        entries = [*self.agent.datasets, *self.server.datasets]
        if not any(each.get("type") in ("example", "benchmark") for each in entries):
            usual = f"resources_servers/{self.folder.name}/data/example.jsonl"
            entries.append({"type": "example", "jsonl_fpath": usual})
        return Datasets(self.name, entries, self.gym.roots, self.agent.instances)

    @property
    def programs(self) -> dict[str, tuple[Block, Path]]:
        """The config and the folder of each program to start, by its host."""
        found = {gym_main.SERVER: (self.server, self.folder)}
        if (own := self.agent.own) is not None:
            found[gym_main.AGENT] = own, self.gym.server_folder(own.implementation, _AGENTS)
        return found

    @property
    def requirements(self) -> list[str]:
        return [line for _, folder in self.programs.values() for line in requirements_of(folder)]

    def digest(self) -> str:
        """Of the programs' code and settings, which decide the rewards."""
        parts: list[Any] = []
        for block, folder in self.programs.values():
            kept = {k: v for k, v in block.settings.items() if not SECRET.search(k)}
            parts += [kept, _source(folder)]
        return hashlib.sha256(jsonio.dumps(parts)).hexdigest()[:16]

    def with_max_turns(self, max_turns: int | None) -> "Plan":
        if max_turns is None:
            return self
        if (own := self.agent.own) is not None:
            own = replace(own, settings=own.settings | {OWN_CODE[own.implementation]: max_turns})
        return replace(self, agent=replace(self.agent, max_steps=max_turns, own=own))


def read_plan(gym: Installation, name: str, python: str | None, wanted: str | None) -> Plan:
    file, interpreter = gym.config_file(name), gym.interpreter(python)
    job, variables = jsonio.dumps({"config": str(file)}), _variables(gym)
    try:
        output = process.run([interpreter, _MAIN, "config"], stdin=job, env=variables)
    except process.ProgramFailed as error:
        raise InputError(f"NeMo Gym cannot read {file}: {last_error(error.stderr)}") from None
    described = jsonio.loads(output)
    agent = choose_agent(agents_in(described["config"]), wanted, name)
    servers = {each.instance: each for each in blocks(described["config"], "resources_servers")}
    if (server := servers.get(agent.server)) is None:
        raise Refused(f"{file} does not define the resources server of its agent.")
    plan = Plan(
        name, gym, interpreter, described, agent, server, gym.server_folder(server.implementation)
    )
    _check_supported(plan)
    return plan


def _check_supported(plan: Plan) -> None:
    settings, name = plan.server.settings, plan.name
    if others := sorted(set(_RAY_CALL.findall(_source(plan.folder))) - _RAY_OFFERS):
        message = f"{name} needs a Ray cluster (ray.{others[0]}). Start it with `gym env start`."
        raise Refused(message, "a Ray cluster")
    if "poll_for_status(" in _source(plan.folder):  # our judge exists only during a rollout
        message = f"{name} waits for a model server as it starts. Use `gym env start`."
        raise Refused(message, "waits for a model server")
    if helpers := plan.server.references("resources_servers"):
        message = f"{name} calls another resources server, {helpers[0]}. Use `gym env start`."
        raise Refused(message, "a second resources server")
    if settings.get("num_rollouts_per_prompt", 1) != 1 or settings.get(
        "zero_reward_incorrect_groups"
    ):
        message = f"{name} scores a group of rollouts together, which is not supported."
        raise Refused(message, "scores a group together")


def _check_needs(plan: Plan) -> None:
    """Without these, a server starts, and then scores every rollout 0."""
    for setting, why in plan.server.unset().items():
        raise Lacks(_needs(plan, setting, why), "a key")
    host, port = (plan.server.settings.get(f"sandbox_{part}") for part in ("host", "port"))
    if not host and "NEMO_SKILLS_SANDBOX_HOST" in _source(plan.folder):
        host = os.environ.get("NEMO_SKILLS_SANDBOX_HOST", "127.0.0.1")
        port = os.environ.get("NEMO_SKILLS_SANDBOX_PORT", "6000")
    if host and port:
        try:
            socket.create_connection((host, int(port)), timeout=10).close()
        except OSError:
            message = f"{plan.name} needs its sandbox service at {host}:{port}. Start that first."
            raise Lacks(message, "a sandbox service's image") from None


def _needs(plan: Plan, setting: str, why: str) -> str:
    return (
        f"{plan.name} needs a value for {setting} ({why}). Set it in an env.yaml in the working "
        "folder, as for Gym."
    )


class Server:
    """The process starts on first use, and ends with this object. A pickled copy starts its own."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._process = ServerProcess(plan.name)
        self._client: Client | None = None
        self._token = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self._plan,)

    def start(self) -> None:
        """Blocks. A server that has died is started again."""
        plan = self._plan
        check_runs_no_code(plan.name, _source(plan.folder), "nemo-gym")
        _check_needs(plan)
        site, installed = plan.described["site"], plan.described["installed"]
        python = with_requirements(
            plan.python, site, installed, plan.folder.name, plan.requirements, plan.folder
        )
        try:
            self._process.start(
                [python, _MAIN, "serve"], _job(plan), plan.folder, _server_variables(plan, python)
            )
        except FailedStart as error:
            if FAILED_DOWNLOAD.search(error.output):
                message = f"{plan.name} could not download what it needs: "
                raise Lacks(message + last_error(error.output), "a download at its start") from None
            if key := re.search(r"(\w*api_key)\s+Field required", error.output):
                raise Lacks(_needs(plan, key[1], "it is not set"), "a key") from None
            raise Refused(str(error), "does not start") from None

    async def connect(self) -> Client:
        if not self._process.running:
            await self.close()
            await threads.call(self.start)
        if self._client is None or self._token != self._process.token:
            self._token = self._process.token
            self._client = Client(self._process.url, self._token, self._plan.name)
        return self._client

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()


def _job(plan: Plan) -> Json:
    def at(host: str) -> Json:
        return {"host": host, "port": 80}

    config: Json = {"head_server": {"host": "127.0.0.1", "port": 0}, "dry_run": False}
    config |= dict.fromkeys(("cache_dir", "results_dir"), str(install.cache_folder() / "nemo-gym"))
    # An agent calls itself, so under Gym's limit its calls could all wait for each other.
    config["global_aiohttp_connector_limit_per_host"] = 100 * 1024
    models = [b.instance for b in blocks(plan.described["config"], "responses_api_models")]
    for name in {*models, *plan.server.references("responses_api_models")}:
        config[name] = {"responses_api_models": {"pentagym": at(gym_main.JUDGE)}}
    # Apart from policy_model, which many servers use as their judge.
    config["pentagym_policy"] = {"responses_api_models": {"pentagym": at(gym_main.POLICY)}}
    programs = {}
    for host, (block, folder) in plan.programs.items():
        kind, settings = "resources_servers", block.settings | at(host) | {"num_workers": None}
        settings |= dict.fromkeys(_WALL_CLOCKS & settings.keys())
        if host == gym_main.AGENT:
            policy = {"type": "responses_api_models", "name": "pentagym_policy"}
            kind, settings = _AGENTS, settings | {"model_server": policy}
        config[block.instance] = {kind: {block.implementation: settings}}
        programs[host] = block.instance, str(folder / str(settings.get("entrypoint", "app.py")))
    return {"config": config, "programs": programs}


def _variables(gym: Installation, *first: Path) -> dict[str, str]:
    """Our `ray` is first on the path, for the server's own subprocesses too."""
    checkout = [gym.root] if (gym.root / "pyproject.toml").is_file() else []
    path = os.pathsep.join(map(str, [_MAIN.parent, *first, *checkout]))
    extra_roots = os.pathsep.join(str(root) for root in gym.roots[:-1] if root != Path.cwd())
    return {"PYTHONPATH": path, "NEMO_GYM_EXTRA_ROOTS": extra_roots}


def _server_variables(plan: Plan, python: Path) -> dict[str, str]:
    """Some servers run the model's code, so each gets only the credentials that it names."""
    source, parent = f"HF_TOKEN {_source(plan.folder)}", plan.folder.parents[1]
    own = [] if parent == plan.gym.root else [parent]
    return inherited(source, python, plan.python) | _variables(plan.gym, plan.folder, *own)


def _source(folder: Path) -> str:
    """The Python code that is the server's own: not its tests, nor what it has downloaded."""
    found = []
    for path in sorted([*folder.glob("*.py"), *folder.glob("[!.]*/*.py")]):
        if path.parent.name != "tests" and not (path.parent / ".git").exists():
            found.append(path.read_text(errors="replace"))
    return "\n".join(found)
