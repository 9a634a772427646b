"""An environment as NeMo Gym's resources server, agent and head, all in one process."""

import asyncio
import re
import shlex
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from yarl import URL

from pentagym.bridges.nemo_gym.agent import Agent
from pentagym.bridges.nemo_gym.client import Client
from pentagym.bridges.nemo_gym.configs import GYM, NEMO_RL, SIMPLE_AGENT, Configs
from pentagym.bridges.nemo_gym.folder import write_folder
from pentagym.bridges.nemo_gym.resources import Resources
from pentagym.bridges.nemo_gym.routes import Routes
from pentagym.bridges.nemo_gym.rows import Catalog, plain_loop
from pentagym.bridges.serving import Setup
from pentagym.bridges.serving.sessions import Sessions
from pentagym.core import jsonio
from pentagym.core.errors import InputError
from pentagym.core.messages import ToolSpec
from pentagym.harness.listening import Access, Handler, listen
from pentagym.harness.tool_loop import ToolLoop
from pentagym.models.endpoint import Endpoint
from pentagym.models.named import open_model
from pentagym.models.protocols import ChatModel
from pentagym.models.throttle import socket_allowance

_POLICY_URL = "http://127.0.0.1:8766/v1"
_SPLITS = ("train", "validation")

_Files = dict[str, Iterable[bytes] | None]


async def over_http(
    sessions: Sessions, access: Access, setup: Setup, say: Callable[[str], None]
) -> None:
    async with serving(sessions, access, setup, say):
        await asyncio.Event().wait()


@asynccontextmanager
async def serving(
    sessions: Sessions, access: Access, setup: Setup, say: Callable[[str], None]
) -> AsyncIterator[str]:
    name, catalog = _name(setup.address), Catalog(sessions.env, setup.splits)
    model, folder = _model(setup, sessions), setup.out or Path("runs", "nemo-gym", name)
    agent, resources = Agent(sessions, catalog, model), Resources(sessions, catalog)
    socket_allowance()  # which raises the limit on open files
    async with AsyncExitStack() as stack:
        stack.push_async_callback(agent.close)
        stack.push_async_callback(resources.close)
        tools = await _tools(catalog, resources)
        names = {tool.name for specs in tools.values() for tool in specs}
        routes: dict[str, Handler] = {"/{path:.*}": Routes(name, agent, resources, names).handle}
        url = await stack.enter_async_context(listen(routes, access))
        configs = Configs(name, URL(url))
        policy = URL(model.address.base_url) if isinstance(model, Client) else None
        files = _files(configs, catalog, tools, policy, folder.resolve())
        kept = write_folder(folder, files)
        say(f"Serving at {url}")
        for line in _advice(configs, folder, files, kept, policy, access):
            say(line)
        if isinstance(model, Endpoint):
            say("/run returns no token ids from this API. They need --api tokens, or no --model.")
        yield url


def _name(address: str) -> str:
    """For Gym's config, where two served environments must differ."""
    plain = re.sub(r"\.py\b|://.*", "", address.lower())  # a URL may hold a password
    words = re.findall(r"[a-z0-9]+", Path(plain).name)
    return "_".join(["pentagym", *words])[:64]


def _model(setup: Setup, sessions: Sessions) -> ChatModel | Client:
    if setup.model is not None:
        timeout = sessions.limits.call_timeout
        return open_model(setup.model, setup.base_url, setup.api_key, timeout, setup.api)
    if setup.api_key is not None or setup.api != "chat":
        raise InputError("--api and --api-key-env go with --model.")
    given = Client(url := setup.base_url or _POLICY_URL)
    has_path = URL(given.address.base_url).path != "/"
    return given if has_path else Client(str(URL(url.strip()).with_path("/v1")))


async def _tools(catalog: Catalog, resources: Resources) -> dict[ToolLoop, tuple[ToolSpec, ...]]:
    """For each harness that Gym's own agent can stand in for."""
    tools = {}
    for tasks in catalog.splits.values():
        for task in tasks.values():
            if (loop := plain_loop(catalog.part(task))) is not None and loop not in tools:
                tools[loop] = await resources.tools_of(loop, task)
    return tools


def _files(
    configs: Configs,
    catalog: Catalog,
    tools: dict[ToolLoop, tuple[ToolSpec, ...]],
    policy: URL | None,
    folder: Path,
) -> _Files:
    texts = dict.fromkeys((GYM, SIMPLE_AGENT, NEMO_RL), "") | {GYM: configs.gym(policy)}
    if tools:
        texts |= configs.simple_agent(max(loop._max_turns for loop in tools))
    # With a model of its own, the server would not be sampling the weights that are trained.
    if policy is not None and "train" in catalog.splits:
        validation = folder / "validation.jsonl" if "validation" in catalog.splits else None
        texts[NEMO_RL] = configs.nemo_rl(folder / GYM, folder / "train.jsonl", validation)
    files: _Files = {f"{split}.jsonl": None for split in _SPLITS}
    for split in catalog.splits:
        rows = catalog.rows(split, configs.agent, tools)
        files[f"{split}.jsonl"] = (jsonio.dumps(row) + b"\n" for row in rows)
    return files | {
        n: [t.encode(errors="surrogateescape")] if t else None for n, t in texts.items()
    }


def _advice(
    configs: Configs,
    folder: Path,
    files: _Files,
    kept: list[str],
    policy: URL | None,
    access: Access,
) -> Iterable[str]:
    written = [name for name in files if files[name] is not None and "/" not in name]
    yield f"In {folder}: {', '.join(written)}"
    for name in kept:
        yield f"{name} has been edited, so it was left as it is. Delete it for a new one."
    rows = folder / [name for name in written if name.endswith(".jsonl")][-1]
    if access.token is not None:
        yield "NeMo Gym's own commands cannot send a token. For them, serve on loopback without."
        yield f"Next: POST a line of {rows} to {configs.url / 'run'}, with the token as its bearer."
        return
    if policy is not None:
        yield f"/run calls Gym's model server at {policy}, where {GYM} pins it. Start that first."
    yield (
        f"Next: gym eval run --no-serve --agent {configs.agent} --input "
        f"{shlex.quote(str(rows))} --output rollouts.jsonl +head_server.port={configs.url.port}"
    )
