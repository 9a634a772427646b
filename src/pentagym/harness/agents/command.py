"""`Command`: any program as the harness. It reaches the model through the gateway."""

import copy
import os
import shlex
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pentagym.core import secrets
from pentagym.core.description import Description
from pentagym.core.errors import Crash, Failure, InputError
from pentagym.core.messages import unsupported_media
from pentagym.core.task import Task
from pentagym.gateway import server
from pentagym.harness.agents.link import connect
from pentagym.harness.agents.presets import find_preset
from pentagym.harness.agents.presets.preset import Preset
from pentagym.harness.episode import MAX_TURNS, Budget, Episode, Harness
from pentagym.harness.mcp.server import offer
from pentagym.harness.source_files import calling_file, script_digests
from pentagym.harness.system_prompt import System, check_system, system_prompt, with_system
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.tools import Tools, ToolSet, tools_of
from pentagym.harness.workspace import Workspace
from pentagym.sandbox import Result, Sandbox, hosting
from pentagym.system import threads

_HIDDEN = (
    *("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    # LangChain, LiteLLM and Anthropic's client read these too, and some prefer them.
    *("OPENAI_API_BASE", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL", "ANTHROPIC_AUTH_TOKEN"),
    *("PENTAGYM_MCP_URL", "PENTAGYM_MCP_TOKEN"),
)
"""The user's own values of these never reach an agent."""

_SHOWN_CHARACTERS = 1000
_PROMPT, _LONGEST_LINE = "{prompt}", 100_000  # bytes; Linux takes 128 KiB in one argument
_NOT_RUNNABLE = (126, 127)  # a shell's exit statuses

SandboxChoice = bool | Callable[[Task], Sandbox | Workspace]


@dataclass(frozen=True, slots=True)
class Placement:
    """Where the program runs, and what it finds there."""

    sandbox: Sandbox
    gateway: str
    variables: dict[str, str]
    preset_folder: str | None = None


class Command:
    """Runs a program for each rollout, with the prompt on its standard input.

    OPENAI_BASE_URL, OPENAI_API_KEY, ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY lead it to the model.

    Args:
        command: The program and its arguments. No shell reads them. One that is exactly
            "{prompt}" is replaced by the prompt.
        sandbox: True for one that starts with the task's `files`, a `Workspace` subclass, or a
            function from the task to a new `Sandbox`. Without it, the program runs as you, in the
            folder of the file that makes this `Command`.
        tools: As a `ToolLoop` takes them. They are served over MCP at PENTAGYM_MCP_URL, to the
            bearer of PENTAGYM_MCP_TOKEN.
        system: Text to put before the prompt.
        env: Further environment variables.
        max_turns: Model calls, over the whole rollout.
        max_sampled_tokens: Tokens that the model may write, over the whole rollout.
        max_seconds: The program's time, not counting its waits for any model or in a queue.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        sandbox: SandboxChoice = False,
        tools: Tools = (),
        system: System = None,
        env: Mapping[str, str] | None = None,
        max_turns: int = MAX_TURNS,
        max_sampled_tokens: int | None = None,
        max_seconds: float | None = None,
    ) -> None:
        check_system(system)
        self._folder = file.parent if (file := calling_file()) else Path.cwd()
        if not (isinstance(sandbox, bool) or callable(sandbox)):
            raise InputError(
                "sandbox must be True, a pg.Workspace class, or make a new Sandbox for each "
                "rollout, as `lambda task: pg.Sandbox(...)` does."
            )
        self._command = _checked_command(command)
        self._scripts = () if sandbox else script_digests(self._command, self._folder)
        self.sandbox = sandbox
        self._from_loop = False
        self.tools = ToolSet(tools) if tools else None
        if isinstance(sandbox, type) and self.tools and self.tools.state_class:
            raise InputError("A rollout has one state: give a Workspace or a tool class, not both.")
        self.system = system
        self._env = _checked_env(env or {})
        self.budget = Budget(max_turns, max_sampled_tokens, max_seconds)
        self._preset: Preset | None = None

    @classmethod
    def preset(
        cls,
        name: str,
        *,
        sandbox: SandboxChoice = True,
        tools: Tools = (),
        system: System = None,
        env: Mapping[str, str] | None = None,
        max_turns: int = MAX_TURNS,
        max_sampled_tokens: int | None = None,
        max_seconds: float | None = None,
    ) -> Self:
        """`opencode` or `mini-swe-agent`, installed on first use. It always runs in a sandbox."""
        preset = find_preset(name)
        if not sandbox:
            raise InputError(f"{name} runs whatever the model writes, so it needs a sandbox.")
        command = cls(
            [name],
            sandbox=sandbox,
            tools=tools,
            system=system,
            env=env,
            max_turns=max_turns,
            max_sampled_tokens=max_sampled_tokens,
            max_seconds=max_seconds,
        )
        if command.tools is not None and not preset.takes_tools:
            raise InputError(f"{name} can use only a shell, so it takes no tools.")
        return command.running(preset)

    @classmethod
    def replacing(cls, old: Harness, preset: Preset) -> "Command":
        """The preset, with the system text, tools, sandbox and budgets of `old`: `--harness`."""
        if type(old) is ToolLoop:
            new = cls._replacing_loop(old, preset)
        elif type(old) is Command and old.sandbox:
            new = old
        else:
            raise InputError("it has a harness of its own, whose work its reward may depend on.")
        if new.tools is not None and not preset.takes_tools:
            raise InputError(f"it has tools, and {preset.name} can use only a shell.")
        return new.running(preset)

    def running(self, preset: Preset) -> Self:
        """A copy that runs the preset in place of this program."""
        new: Self = copy.copy(self)
        new._command, new._preset = (preset.name,), preset
        return new

    @classmethod
    def _replacing_loop(cls, loop: ToolLoop, preset: Preset) -> "Command":
        if loop.user is not None:
            raise InputError("it has a simulated user, and the agent takes only one prompt.")
        kind = loop.tools.state_class
        workspace = kind if kind is not None and issubclass(kind, Workspace) else None
        if workspace is not None:
            _check_no_own_tools(workspace)
        elif not preset.takes_tools:
            raise InputError(f"it has no pg.Workspace, and {preset.name} can use only a shell.")
        new = cls(
            [preset.name],
            sandbox=workspace or True,
            tools=[tool for tool in loop.tools.listed if tool is not workspace],
            system=loop.system,
            max_turns=loop.max_turns,
        )
        new._from_loop = True
        return new

    def __fingerprint__(self) -> Description:
        return Description(
            "Command",
            command=self._command,
            scripts=self._scripts,
            preset=self._preset and self._preset.name,
            preset_version=self._preset and self._preset.version,
            from_loop=self._from_loop,
            sandbox=self.sandbox,
            **(self.tools.describe_tools() if self.tools else {}),
            system=self.system,
            env=self._env,
            max_turns=self.budget.max_turns,
            max_sampled_tokens=self.budget.max_sampled_tokens,
            max_seconds=self.budget.max_seconds,
        )

    async def close(self) -> None:
        """Called when a run ends."""
        await threads.close(self.tools)

    async def __call__(self, episode: Episode) -> None:
        prompt = self.prompt_for(episode)
        async with AsyncExitStack() as held:
            site = await (self._in_sandbox if self.sandbox else self._on_host)(episode, held)
            await self.run(episode, site, prompt, self.budget)

    def prompt_for(self, episode: Episode) -> str:
        """`--system` replaces the system text in it. Failing that, it replaces the agent's own."""
        messages = with_system(self.system, episode.task)
        if episode.system is None or not system_prompt(messages):
            return prompt_text(episode.task, self.system)
        return prompt_text(
            replace(episode.task, prompt=episode.system.apply_to_prompt(messages)), None
        )

    async def run(self, episode: Episode, site: Placement, prompt: str, budget: Budget) -> None:
        """Run the program once."""
        prefix = self._preset.tool_prefix if self._preset and self.tools else ""
        earlier = episode.calls
        async with connect(episode, budget, prefix) as link:
            given = site.variables | _model_variables(site.gateway, link.api_key)
            line, more = await self._launch(site, given, prompt)
            result = await site.sandbox.run_agent(line, prompt, {**given, **more, **self._env})
            link.output = result.stdout
            if isinstance(episode.state, Outcome):
                episode.state.stdout = result.stdout
            self._check(result, episode.calls > earlier, link.api_key)

    async def _on_host(self, episode: Episode, held: AsyncExitStack) -> Placement:
        episode.state, variables = Outcome(), without_proxy()
        shared = await held.enter_async_context(server.use())
        if self.tools is not None:
            tools = await held.enter_async_context(offer(episode, self.tools))
            variables |= _tool_variables(tools.url, tools.token)
        host = await held.enter_async_context(hosting.OwnMachine(_hidden_variables()))
        return Placement(host, shared.gateway.url, variables)

    async def _in_sandbox(self, episode: Episode, held: AsyncExitStack) -> Placement:
        await self.wait_for_room(held)
        start_relay = await self.prepare(episode, await self._open_sandbox(episode), held)
        return await start_relay()

    async def wait_for_room(self, held: AsyncExitStack) -> None:
        """Take one of the preset's slots, until `held` is closed."""
        if self._preset is not None:
            await held.enter_async_context(self._preset.slot())

    async def prepare(
        self, episode: Episode, sandbox: Sandbox, held: AsyncExitStack
    ) -> Callable[[], Awaitable[Placement]]:
        """Set up a sandbox that has not started. Call the result before each `run`."""
        folder, tools = None, None
        if self._preset is None:
            hosting.make_room(sandbox)
        else:
            folder = await self._preset.prepare(sandbox)
        paths = [await (await held.enter_async_context(server.use())).socket()]
        if self.tools is not None:
            socket = Path(held.enter_context(server.socket_folder()), "tools")
            tools = await held.enter_async_context(offer(episode, self.tools, unix_socket=socket))
            paths.append(socket)
        sockets = [await hosting.share_socket(sandbox, path) for path in paths]

        async def start_relay() -> Placement:
            urls = await hosting.relay(sandbox, sockets)
            if tools is None:
                return Placement(sandbox, urls[0], {}, folder)
            variables = _tool_variables(urls[1] + urlsplit(tools.url).path, tools.token)
            return Placement(sandbox, urls[0], variables, folder)

        return start_relay

    async def _open_sandbox(self, episode: Episode) -> Sandbox:
        # In place of a loop with no workspace, the sandbox starts empty and no reward sees it.
        scratch = self._from_loop and self.sandbox is True
        make = self.sandbox if callable(self.sandbox) else _with_task_files
        made = Sandbox() if scratch else await threads.call(make, episode.task)
        if not isinstance(made, Sandbox | Workspace):
            raise InputError(f"The sandbox function must return a pg.Sandbox, not {made!r:.60}.")
        episode.resources.push_async_callback(threads.close, made)
        if not scratch:
            episode.state = made if isinstance(made, Workspace) else Outcome(made)
        return made.sandbox if isinstance(made, Workspace) else made

    async def _launch(
        self, site: Placement, given: Mapping[str, str], prompt: str
    ) -> tuple[str, Mapping[str, str]]:
        if self._preset is not None:
            command, variables = await self._preset.launch(site.sandbox, site.preset_folder, given)
            return f"exec {shlex.join(command)}", variables
        enter = "" if self.sandbox else f"cd {shlex.quote(str(self._folder))} && "
        return f"{enter}exec {_with_prompt(self._command, prompt)}", {}

    def _check(self, result: Result, called: bool, key: str) -> None:
        name = Path(self._command[0]).name
        output = (result.stderr.strip() or result.stdout.strip()).replace(key, "[key]")
        output = f": {output[-_SHOWN_CHARACTERS:]}" if output else "."
        if result.limit:
            raise Crash(f"{name} was killed at the sandbox's limit on {result.limit}.")
        if result.exit_code in _NOT_RUNNABLE and not called:
            where = " in the sandbox" if self.sandbox else ""
            raise InputError(f"Cannot run {name}{where}{output}")
        if result.exit_code:
            raise Crash(f"{name} ended with status {result.exit_code}{output}")
        if not called:
            raise Failure(
                f"{name} ended without calling the model at OPENAI_BASE_URL or "
                f"ANTHROPIC_BASE_URL{output}"
            )


@dataclass(slots=True)
class Outcome:
    """The rollout's state when there is no tool class or Workspace."""

    sandbox: Sandbox | None = None
    stdout: str = ""


def _check_no_own_tools(workspace: type[Workspace]) -> None:
    """The agent works in the workspace's sandbox, with its own shell and file tools."""
    names = [tool.spec.name for tool in tools_of(workspace)]
    if own := [n for n in names if getattr(workspace, n, None) is not vars(Workspace).get(n, n)]:
        raise InputError(f"its workspace's tool {own[0]} cannot share a sandbox with the agent.")


def _with_prompt(command: tuple[str, ...], prompt: str) -> str:
    program, *arguments = command
    line = shlex.join([program, *(prompt if a == _PROMPT else a for a in arguments)])
    too_long = len(line.encode(errors="replace")) > _LONGEST_LINE
    if _PROMPT in arguments and ("\0" in line or too_long):
        raise Failure(
            f"A prompt with a null character, or of over {_LONGEST_LINE:,} bytes, cannot be an "
            "argument. Have the program read it from its standard input."
        )
    return line


def _with_task_files(task: Task) -> Sandbox:
    return Workspace(task).sandbox


def prompt_text(task: Task, system: System) -> str:
    """The system text and the task's prompt, as the one text that a program is given."""
    messages = with_system(system or None, task)
    if not task.prompt:
        raise InputError(f"Task {task.id!r} has no prompt to give to the program.")
    if any(message.role not in ("system", "user") for message in messages):
        raise InputError(
            f"The prompt of task {task.id} has earlier replies in it, but a program takes one "
            "text on its standard input."
        )
    if what := unsupported_media(messages):
        raise InputError(
            f"The prompt of task {task.id} has {what}, but a program takes only text on its "
            "standard input. Keep it in the task's data, and give the program a tool that "
            "returns it."
        )
    return "\n\n".join(message.content for message in messages)


def _checked_command(command: Sequence[str | Path]) -> tuple[str, ...]:
    listed = isinstance(command, Iterable) and not isinstance(command, str | bytes)
    parts = list(command) if listed else []
    if not parts or not all(isinstance(p, str | Path) and "\0" not in str(p) for p in parts):
        raise InputError(
            f'A Command takes a list of words, as in ["python", "agent.py"], not {command!r:.80}.'
        )
    arguments = tuple(map(str, parts))
    if meant := [a for a in arguments if a.startswith("-") and a.endswith(f"={_PROMPT}")]:
        flag = meant[0].removesuffix(f"={_PROMPT}")
        raise InputError(f'Only a whole argument is replaced: write "{flag}", "{_PROMPT}".')
    return arguments


def _hidden_variables() -> tuple[str, ...]:
    """`_HIDDEN`, and any variable that holds a known key, such as the one of `--api-key-env`."""
    keys = [n for n, v in os.environ.items() if secrets.redact_text(v.strip()) == secrets.MASK]
    return (*_HIDDEN, *keys)


def _model_variables(url: str, key: str) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": key,
        # Or the Agents SDK would send each rollout to OpenAI, with our key.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }


def _tool_variables(url: str, token: str) -> dict[str, str]:
    return {"PENTAGYM_MCP_URL": url, "PENTAGYM_MCP_TOKEN": token}


def without_proxy() -> dict[str, str]:
    """Variables that keep requests to the gateway from going through the user's proxy."""
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = "*" if others == "*" else ",".join(filter(None, [others, "127.0.0.1"]))
    return {"no_proxy": direct, "NO_PROXY": direct}


def _checked_env(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)) or "\0" in name + value:
            raise InputError(f"env must map names to text, and {name!r} does not.")
        if not name or "=" in name:
            raise InputError("A name in env is empty or holds an equals sign.")
        if name in _HIDDEN:
            raise InputError(f"env cannot set {name}: it has to lead to the rollout's own model.")
    return dict(env)
