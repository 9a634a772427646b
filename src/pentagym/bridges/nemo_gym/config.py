"""What Gym's merged config says of a resources server: its agent, rows, judge and settings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pentagym.bridges.nemo_gym.outside.gym_main import JUDGE_URL, UNSET
from pentagym.core.dialects.base import Json
from pentagym.core.errors import InputError

SIMPLE, STEPPED, UNSEEDED = "simple_agent", "gymnasium_agent", "tool_simulation_agent"
ONE_STEP = (UNSEEDED, "non_executing_simple_agent")
"""These call the model once, and run none of its tool calls."""
AGENTS = (SIMPLE, STEPPED, *ONE_STEP)
"""Those whose loops `harness` reproduces."""
OWN_CODE = {
    "conversational_tool_use/simulation": "max_agent_steps",
    "finance_agent": "max_steps",
    "labbench2_vlm_agent": "max_steps",
    "toolsandbox_agent": "max_steps",
}
"""Those that are run as they are, each with the setting for its turn limit. They call nothing but
the policy and their resources server, and run no code of the model's."""

_JUDGE_SWITCH = re.compile(r"(should_use|use|enable)_(llm_)?judge")


class Refused(InputError):
    """`reason` is the kind of refusal, by which a census counts."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Lacks(Refused):
    """It would run, given a download or a key."""


@dataclass(frozen=True)
class Block:
    """One server in the config: `INSTANCE: {KIND: {IMPLEMENTATION: settings}}`."""

    instance: str
    implementation: str
    settings: Json

    @property
    def datasets(self) -> list[Json]:
        return [each for each in self.settings.get("datasets") or () if isinstance(each, dict)]

    def references(self, kind: str) -> list[str]:
        """The instances of that kind which its settings name."""
        return [str(v.get("name")) for _, v in _walk(self.settings) if _is_reference(v, kind)]

    def unset(self) -> dict[str, str]:
        """The settings that have no value, each with the reason."""
        found = {}
        for name, value in _walk(self.settings):
            if isinstance(value, dict) and UNSET in value:
                found[name] = value[UNSET]
            elif value == "" and name.endswith("api_key"):
                found[name] = "it is empty"
        return found

    @property
    def needs_judge(self) -> bool:
        values = list(_walk(self.settings))
        if any(value is False and _JUDGE_SWITCH.fullmatch(name) for name, value in values):
            return False
        by_url = any(value == f"{JUDGE_URL}/v1" for _, value in values)
        return by_url or bool(self.references("responses_api_models"))


@dataclass(frozen=True)
class Agent:
    """The loop that Gym runs against a resources server."""

    kind: str
    max_steps: int | None = None
    server: str = ""
    datasets: tuple[Json, ...] = ()
    instances: tuple[str, ...] = ()
    """Its names in the config: several, if they differ only in their rows."""
    own: Block | None = None
    """Its config, if its own code is to run."""


def read_yaml(text: str | bytes) -> Any:
    """Its ValueError does not quote the text, which may hold keys."""
    import yaml

    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError("cannot be read as YAML") from None


def blocks(config: Any, kind: str) -> list[Block]:
    return [
        Block(str(instance), str(implementation), settings)
        for instance, kinds in _mappings(config)
        for implementation, settings in _mappings(kinds.get(kind))
    ]


def agents_in(config: Any, server: str | None = None) -> list[Block]:
    """Those that use this resources server. A benchmark's own come before those it includes."""
    agents = blocks(config, "responses_api_agents")
    if server is not None:
        return [each for each in agents if server in each.references("resources_servers")]
    return [a for a in agents if any(d.get("type") == "benchmark" for d in a.datasets)] or agents


def choose_agent(candidates: list[Block], wanted: str | None, what: str) -> Agent:
    """`wanted` is an instance or a type. Agents that differ only in their rows count as one."""
    chosen = [b for b in candidates if wanted in (None, b.instance, b.implementation)]
    if not candidates:
        raise Refused(f"The config of {what} has no agent to run it.", "its config has no agent")
    agents = [_read_agent(block, what) for block in chosen]
    if len({(a.kind, a.max_steps, a.server, a.own and a.own.instance) for a in agents}) != 1:
        problem = "several agents" if chosen else f"no agent {wanted}"
        names = ", ".join(block.instance for block in chosen or candidates)
        raise Refused(f"{what} has {problem}. Give --arg agent=NAME, with one of: {names}.")
    if agents[0].own is None:
        check_agent(agents[0].kind, what)
    datasets = {str(each.get("jsonl_fpath")): each for agent in agents for each in agent.datasets}
    instances = tuple(block.instance for block in chosen)
    return replace(agents[0], datasets=tuple(datasets.values()), instances=instances)


def check_agent(kind: str, what: str) -> None:
    if kind in OWN_CODE:
        raise Refused(
            f"{what} needs Gym's {kind}, which runs only beside a server that Pentagym starts. "
            "Write nemo-gym:NAME, and give --arg gym=FOLDER."
        )
    if kind not in AGENTS:
        raise Refused(
            f"{what} runs with Gym's {kind}, which Pentagym does not reproduce, so its rewards "
            f"would not be Gym's. The supported agents are: {', '.join([*AGENTS, *OWN_CODE])}.",
            "an agent of its own",
        )


def continues_reasoning(kind: str, roots: Sequence[Path]) -> bool:
    """Whether the agent asks again after a reply that is only reasoning. That of 0.7 does not."""
    files = (root / "responses_api_agents" / SIMPLE / "app.py" for root in roots)
    if kind != SIMPLE or (file := next(filter(Path.is_file, files), None)) is None:
        return False
    return "if not all_fn_calls and all_output_messages:" in file.read_text(errors="replace")


def _read_agent(block: Block, what: str) -> Agent:
    settings = block.settings
    if not isinstance(steps := settings.get("max_steps"), int | None):
        raise Refused(f"The max_steps of {what} is not a number in Gym's config.")
    if settings.get("skip_verification") is True or settings.get("execute_tools") is False:
        problem = f"Gym's config has {block.instance} skip its tools or its verifier."
        raise Refused(f"{what} cannot be run: {problem}", "an agent of its own")
    kind, entrypoint = block.implementation, settings.get("entrypoint", "app.py")
    kind = kind if entrypoint == "app.py" else f"{kind}/{entrypoint}"
    server = next(iter(block.references("resources_servers")), "")
    own = block if kind in OWN_CODE else None
    return Agent(kind, steps or None, server, tuple(block.datasets), own=own)


def _mappings(value: Any) -> list[tuple[Any, Json]]:
    items = value.items() if isinstance(value, dict) else ()
    return [(key, inner) for key, inner in items if isinstance(inner, dict)]


def _walk(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every value at any depth, with the nearest key above it."""
    yield name, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _walk(inner, str(key))
    elif isinstance(value, list):
        for inner in value:
            yield from _walk(inner, name)


def _is_reference(value: Any, kind: str) -> bool:
    return isinstance(value, dict) and value.get("type") == kind
