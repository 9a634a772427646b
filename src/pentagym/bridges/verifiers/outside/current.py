"""Run and score the episodes of a verifiers task set."""

import difflib
import importlib
import json
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import pydantic
import verifiers.v1 as vf  # type: ignore[import-not-found]
from aiohttp import web
from verifiers.v1.configs.agent import agent_config_fields  # type: ignore[import-not-found]
from verifiers.v1.dialects.chat import message_to_wire  # type: ignore[import-not-found]
from verifiers.v1.utils import loaders  # type: ignore[import-not-found]

from ...pipes import Json, Problem

_ENDINGS = {
    "max_turns": "out_of_turns",
    "max_output_tokens": "out_of_tokens",
    "max_total_tokens": "out_of_tokens",
    "max_input_tokens": "out_of_context",
    "agent_timeout": "out_of_time",
}
_NO_KEY = "PENTAGYM_NO_KEY"
_CONTAINER = "Pass --arg env.{}.runtime.type=docker (or podman)"


class Service:
    def __init__(self, module: str, arguments: dict[str, str], unsafe: bool) -> None:
        # verifiers would report a missing import as no task set, and looks for this spelling.
        sys.modules.setdefault(module.replace("-", "_").lower(), importlib.import_module(module))
        self._notes: list[str] = []
        given = _nested(arguments)
        try:
            select = vf.SelectConfig.model_validate(given.get("select", {}))
            self._config = self._configure(module, given.get("env", {}))
        except pydantic.ValidationError as error:
            details = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise Problem("; ".join(details) + _did_you_mean(module, error)) from None
        _withhold_key(self._config, " ".join(arguments.values()))
        self._roles = agent_config_fields(self._config)
        self._policy = _policy_role(self._roles)
        self._env = vf.load_environment(self._config)
        taskset = self._env.taskset.select(select)
        if not taskset.bounded:
            raise Problem("its tasks never end. Say how many with --arg select.limit=1000.")
        self._listed = list(taskset)
        self._tasks = {_key(_row(task)): task for task in self._listed}
        self._check_isolation(unsafe)
        self._links: dict[str, tuple[str, str]] = {}
        self._episodes: dict[str, Any] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """verifiers never drops the client that it makes for a key, so all calls use one relay."""
        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/v1/{path:.*}", self._relay)
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        # With its default variable, verifiers would send the user's key for Prime to the relay.
        self._client = vf.EvalClientConfig(base_url=url, api_key_var=_NO_KEY)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        )
        try:
            async with self._http, self._env.serving():
                yield
        finally:
            await runner.cleanup()

    async def describe(self) -> Json:
        task_config = self._config.taskset.task
        harness = type(vf.load_harness(self._config.agent_harnesses()[self._policy]))
        return {
            "train": [_described(task) for task in self._listed],
            "eval": None,
            "grouped": False,
            "uses_model": len(self._roles) > 1 or any(_within(task_config, vf.JudgeConfig)),
            "starts_processes": harness.__module__.startswith("verifiers.")
            or bool(self._env.taskset.task_type().toolsets(task_config)),
            "notes": self._notes,
        }

    async def rollout(
        self, handle: str, row: Json, own: bool, url: str, key: str, sampled_here: bool = False
    ) -> str | None:
        kind = self._env.taskset.task_type()
        task = self._tasks.get(_key(row)) or kind(
            kind.data_type().model_validate(row), self._config.taskset.task
        )
        self._links[handle] = url, key
        try:
            # Not run_slot, whose retries would put two attempts into one rollout.
            episode = await self._env.run_episode(task, vf.ModelContext(handle, self._client))
        finally:
            del self._links[handle]
        traces = [trace for trace in episode.traces if trace.agent.name == self._policy]
        # An error that came once the scoring had begun is the reward's.
        if not (len(traces) == 1 and traces[0].timing.scoring.start):
            _check(episode)
        if len(traces) != 1:
            raise Problem(f"The policy ran {len(traces)} times, but a rollout has one reward.")
        self._episodes[handle] = episode, traces[0]
        return _ENDINGS.get(traces[0].stop_condition)

    async def score(self, handles: list[str]) -> list[Json]:
        return [_score(*self._episodes[handle]) for handle in handles]

    async def release(self, handle: str) -> None:
        self._episodes.pop(handle, None)

    async def _relay(self, request: web.Request) -> web.Response:
        """The model's name is the rollout's handle, which is as hard to guess as a key."""
        body, link = await request.read(), None
        with suppress(ValueError, TypeError, KeyError):
            link = self._links[json.loads(body)["model"]]
        if link is None:
            return web.json_response({"error": {"message": "No such rollout."}}, status=401)
        url, headers = f"{link[0]}/{request.match_info['path']}", {"x-api-key": link[1]}
        async with self._http.post(url, data=body, headers=headers) as reply:
            body = await reply.read()
        return web.Response(body=body, status=reply.status, content_type=reply.content_type)

    def _configure(self, module: str, given: Json) -> Any:
        """Unless told otherwise, verifiers gives the model a shell, in its makers' cloud."""
        given["taskset"] = given.get("taskset", {}) | {"id": module}
        config = vf.resolve_env_config(json.loads(json.dumps(given)))
        for name, role in agent_config_fields(config).items():
            changes: Json = {}
            runtime = given.get(name, {}).get("runtime", {})
            if "type" not in runtime and not vf.runtimes.runtime_is_local(role.runtime):
                if runtime:
                    raise Problem(f"its runtime's options need --arg env.{name}.runtime.type=...")
                changes["runtime"] = vf.SubprocessConfig()
            if role.client is None and role.retries != vf.RetryConfig():
                changes["retries"] = vf.RetryConfig()
                self._notes.append(f"its {name} is not retried: two attempts are not one rollout.")
            on_host = changes.get("runtime", role.runtime).type == "subprocess"
            if on_host and role.harness is None and loaders.default_harness_id(module) == "bash":
                changes["harness"] = loaders.harness_config_type("null")(id="null")
                self._notes.append(
                    f"its {name} has the task set's tools, but not verifiers' usual shell. "
                    f"{_CONTAINER.format(name)} for one."
                )
            config = config.model_copy(update={name: role.model_copy(update=changes)})
        return config

    def _check_isolation(self, unsafe: bool) -> None:
        for name, config in self._config.agent_harnesses().items():
            if self._roles[name].runtime.type != "subprocess":
                continue
            harness, advice = vf.load_harness(config), _CONTAINER.format(name)
            tasks = self._listed if name == self._policy else []
            if harness.NEEDS_CONTAINER or any(t.NEEDS_CONTAINER or t.data.image for t in tasks):
                raise Problem(f"it needs a container. {advice}.")
            if harness.EXECUTES_CODE and not unsafe:
                raise Problem(
                    f"the harness {config.id} would run the model's commands on this machine. "
                    f"{advice}, or --unsafe-host."
                )


def _nested(arguments: dict[str, str]) -> Json:
    """Parse `vf-eval`'s dotted options. A name without a prefix belongs to the task set."""
    tree: Json = {}
    for name, text in arguments.items():
        whole = name if name.startswith(("env.", "select.")) else f"env.taskset.{name}"
        *parents, last = whole.replace("-", "_").split(".")
        node, value = tree, text
        for parent in parents:
            if not isinstance(node := node.setdefault(parent, {}), dict):
                raise Problem(f"--arg sets both {parent} and {name}.")
        if text.startswith(("[", "{")):
            with suppress(ValueError):
                value = json.loads(text)
        node[last] = value
    return tree


def _did_you_mean(module: str, error: pydantic.ValidationError) -> str:
    """Suggest a name for a mistyped option of the task set."""
    for detail in error.errors():
        match detail["type"], detail["loc"]:
            case "extra_forbidden", ("taskset", str(name)):
                known = [*loaders.taskset_config_type(module).model_fields, "held_out"]
                for near in difflib.get_close_matches(name, known):
                    return f". Did you mean {near}?"
    return ""


def _policy_role(roles: Json) -> str:
    """Whatever calls the gateway is trained on, so a judge or a simulated user must not."""
    unassigned = [name for name, role in roles.items() if role.client is None]
    if len(unassigned) != 1:
        raise Problem(
            f"exactly one of its agents ({', '.join(roles)}) must be left to the policy. Give each "
            "other one its own model: --arg env.AGENT.model=NAME "
            "--arg env.AGENT.client.type=eval --arg env.AGENT.client.base_url=URL"
        )
    if roles[unassigned[0]].model is not None:
        raise Problem(f"env.{unassigned[0]}.model is set, but that agent's model is --model.")
    return unassigned[0]


def _withhold_key(config: Any, given: str) -> None:
    """Unless another variable is named, verifiers sends the user's key for Prime to any address."""
    for client in _within(config, vf.BaseClientConfig):
        foreign = not f".{urlsplit(client.base_url).hostname}".endswith(".pinference.ai")
        unnamed = client.api_key_var == "PRIME_API_KEY" and client.api_key_var not in given
        if foreign and unnamed and client.base_url in given:
            client.api_key_var = _NO_KEY


def _within(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, pydantic.BaseModel | list):
        for item in value if isinstance(value, list) else dict(value).values():
            yield from _within(item, kind)


def _row(task: Any) -> Json:
    row: Json = task.data.model_dump(mode="json", exclude_defaults=True)
    return row


def _key(row: Json) -> str:
    return json.dumps(row, sort_keys=True)


def _described(task: Any) -> Json:
    data, row = task.data, _row(task)
    prompt = data.prompt or f"(The environment opens the conversation of task {data.idx}.)"
    messages = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else list(prompt)
    if data.system_prompt:
        messages.insert(0, vf.SystemMessage(content=data.system_prompt))
    return {"id": data.id or data.idx, "prompt": list(map(message_to_wire, messages)), "row": row}


def _check(episode: Any) -> None:
    errors = [*episode.errors, *(e for t in episode.traces if not t.ok for e in t.errors)]
    if not episode.ok:
        raise Problem("; ".join(f"{error.type}: {error.message}" for error in errors))
    # verifiers calls these a success, with a reward of 0.
    for trace in episode.traces:
        if trace.is_timeout and trace.stop_condition != "agent_timeout":
            raise Problem(f"verifiers ended the rollout: {trace.stop_condition}.")


def _score(episode: Any, trace: Any) -> Json:
    _check(episode)
    if not trace.rewards or None in trace.rewards.values():
        raise Problem("The task set gave no reward.")
    parts = {name: reward.score for name, reward in trace.rewards.items()}
    return {"value": trace.reward, "parts": trace.metrics | parts}
