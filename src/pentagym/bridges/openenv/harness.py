"""Run one episode on an OpenEnv server, and take its reward.

The server's actions become tools: those in its MCP list, or else one made from its action schema.
"""

import hashlib
import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pentagym.bridges.crashes import CRASHED
from pentagym.bridges.openenv.client import Connection, Response, Server
from pentagym.bridges.openenv.observations import after_call, after_step, opening
from pentagym.bridges.serving.attempt import FAILED, REPLY
from pentagym.core import jsonio
from pentagym.core.description import Description
from pentagym.core.dialects.chat import write_message
from pentagym.core.errors import InputError, LimitReached, RewardCrash, did_you_mean
from pentagym.core.messages import Message, Part, ToolCall, ToolSpec
from pentagym.core.rollout import Rollout, Score
from pentagym.core.task import Task
from pentagym.harness.episode import Episode
from pentagym.harness.tool_loop import run_loop
from pentagym.harness.tools import (
    Observation,
    Toolbox,
    parse_arguments,
    refusal,
    safe_name,
    wrong_arguments,
)
from pentagym.harness.user import User

FROM_SERVER = "(The server's first observation.)"
"""Stands in for the prompt of a task that has none of its own. The model never sees it."""

_TOOL = "act"  # OpenEnv reserves the name step
_FATAL_ERRORS = ("timeout", "transport_error")
_MCP_ACTION_FIELDS = {"type", "tool_name", "arguments", "metadata"}
_MAX_RESETS = 200_000


class Start(NamedTuple):
    """How an episode begins: with these arguments, at this reset of a new session."""

    arguments: dict[str, Any]
    resets: int = 1

    @property
    def key(self) -> str:
        return json.dumps(self, sort_keys=True, default=str)


@dataclass(frozen=True)
class Harness:
    server: Server
    schema: dict[str, Any]
    reset: dict[str, Any]
    system: str | None
    fields: tuple[str, ...]
    reply: str | None
    max_turns: int
    show_errors: bool
    random_starts: bool
    code: str | None
    """A digest of the server's code, if we started it."""
    answer: str | None = None
    """The action's field that takes the last reply, if the policy has taken no step."""
    seen: dict[str, set[bytes]] = field(default_factory=dict, compare=False)
    """Digests of the first observations that each start has given."""

    def __fingerprint__(self) -> Description:
        """Without the server: a new token or port is the same one."""
        return Description(
            "openenv.harness",
            schema=self.schema,
            reset=self.reset,
            system=self.system,
            fields=self.fields,
            reply=self.reply,
            max_turns=self.max_turns,
            show_errors=self.show_errors,
            code=self.code,
            answer=self.answer,
        )

    async def __call__(self, episode: Episode) -> None:
        episode.state = outcome = Outcome()
        start = _start_of(episode.task)
        async with self.server.session(episode.limits.tool_timeout) as connection:
            for _ in range(start.resets):
                observation = await self.reset_once(connection, start)
            messages = self._opening(episode.task, observation)
            if episode.rollout.phase == "train" and not self.random_starts:
                self._check_same_start(episode.task, start, observation)
            actions = await actions_of(connection, self.schema)
            session, user = _Session(self, connection, outcome), None
            # Our own servers take text replies through this tool.
            if target := self.reply or (f"{REPLY.name}.text" if REPLY.name in actions else None):
                user = _Replies(session, *_reply_target(target, actions))
                del actions[user.action.spec.name]
            try:
                await run_loop(episode, messages, _Actions(session, actions), user, self.max_turns)
            except LimitReached:
                await self._answer(episode, session, actions)
                raise
            await self._answer(episode, session, actions)

    async def _answer(
        self, episode: Episode, session: "_Session", actions: dict[str, "Action"]
    ) -> None:
        """Otherwise a right answer would score 0, and so would a wrong one that should cost."""
        if self.answer and episode.rollout.turns and not session.stepped and _TOOL in actions:
            parts = await session.step(actions[_TOOL], {self.answer: episode.rollout.reply})
            episode.rollout.tail = (*episode.rollout.tail, Message("user").with_parts(parts, "\n"))

    async def reset_once(self, connection: Connection, start: Start) -> dict[str, Any]:
        answer = await connection.request("reset", self.reset | start.arguments)
        first = _observation(connection, answer, "reset")
        if first.get("done") is True:
            said = f"{first['observation'] or ''} {self.server.hint}".strip()
            raise connection.failure("ended the episode at its reset.", said)
        observation: dict[str, Any] = first["observation"]
        return observation

    def note(self, start: Start, observation: dict[str, Any]) -> bytes:
        """Record and return a digest of what the model is shown of this first observation."""
        shown = [write_message(message) for message in opening(observation, self.fields)]
        digest = hashlib.sha256(jsonio.dumps(shown)).digest()
        self.seen.setdefault(start.key, set()).add(digest)
        return digest

    def _check_same_start(self, task: Task, start: Start, observation: dict[str, Any]) -> None:
        self.note(start, observation)
        if len(self.seen[start.key]) > 1:
            raise InputError(
                f"The server shows another first observation each time that task {task.id} is "
                "reset, so a group's advantages would compare different problems. Fix the problem "
                "with --arg reset=JSON, leave out what varies with --arg fields=NAMES, or accept "
                "the noise with --arg random_starts=true."
            )

    def _opening(self, task: Task, observation: dict[str, Any]) -> list[Message]:
        messages = [] if self.system is None else [Message("system", self.system)]
        own = [] if task.prompt == FROM_SERVER else task.messages
        for part in (own, opening(observation, self.fields)):
            messages = _joined(messages, part)
        if not any(message.role == "user" for message in messages):
            raise InputError(
                "The server's first observation holds nothing to show the model. Choose what to "
                "show with --arg fields=NAME, or give prompts with --tasks."
            )
        return messages


@dataclass
class Outcome:
    rewards: list[float] = field(default_factory=list)
    done: bool = False


def reward(rollout: Rollout, *, combine: Literal["last", "sum"], unrewarded: float) -> Score:
    outcome: Outcome = rollout.state
    if outcome.rewards:
        return Score(outcome.rewards[-1] if combine == "last" else math.fsum(outcome.rewards))
    if outcome.done:
        raise RewardCrash("The OpenEnv server ended the episode without giving any reward.")
    return Score(unrewarded, reasons={"openenv": "The policy stopped before any step was paid."})


@dataclass
class _Session:
    """Takes the steps of one episode, and records their rewards."""

    harness: Harness
    connection: Connection
    outcome: Outcome
    stepped: bool = False

    async def step(self, action: "Action", arguments: dict[str, Any]) -> list[Part]:
        answer = await self.connection.request("step", action.payload(arguments))
        if answer.error == "VALIDATION_ERROR":
            return [wrong_arguments(action.spec.name, _problems(answer.data))]
        if answer.error == "EXECUTION_ERROR" and self.harness.show_errors:
            return [f"Error: {answer.data.get('message')}"]
        step = _observation(self.connection, answer, "step")
        self.stepped = True
        self._record(step)
        if action.mcp_name is None:
            return after_step(step["observation"], self.harness.fields)
        match step["observation"].get("error"):
            case {"error_type": kind, "message": message} if kind in _FATAL_ERRORS:
                raise self.connection.failure(
                    "could not run a tool:", message, crash=kind == "timeout"
                )
        return after_call(step["observation"])

    def _record(self, step: dict[str, Any]) -> None:
        if isinstance(metadata := step.get("metadata"), dict) and metadata.get(CRASHED):
            raise self.connection.failure("reported a crash. Its output says why.", crash=True)
        self.outcome.done = step.get("done") is True
        if (value := step.get("reward")) is None:
            return
        if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
            raise self.connection.failure(
                "gave a reward that is not a finite number:", value, crash=True
            )
        self.outcome.rewards.append(float(value))


@dataclass(frozen=True)
class Action:
    spec: ToolSpec
    mcp_name: str | None = None

    def payload(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """An MCP tool is called by a step too, as a JSON-RPC call carries no reward."""
        if self.mcp_name is None:
            return arguments
        return {"type": "call_tool", "tool_name": self.mcp_name, "arguments": arguments}

    async def run(self, arguments: str, state: _Session) -> list[Part]:
        try:
            parsed = parse_arguments(arguments)
        except ValueError as error:
            return [wrong_arguments(self.spec.name, error)]
        if self.mcp_name is None and "metadata" in parsed:
            return [wrong_arguments(self.spec.name, "metadata: Extra inputs are not permitted")]
        return await state.step(self, parsed)


class _Actions(Toolbox):
    """The server's actions as tools. Any call may end the episode."""

    def __init__(self, session: _Session, actions: dict[str, Action]) -> None:
        super().__init__((), in_order=True)
        self.specs = tuple(action.spec for action in actions.values())
        self._session, self._actions = session, actions

    def handles(self, reply: Message) -> bool:
        return bool(reply.tool_calls and self._actions)

    async def respond(self, episode: Episode, calls: Sequence[ToolCall]) -> Observation:
        results = [
            Message("tool", tool_call_id=call.id).with_parts(await self._take(call), "\n")
            for call in calls
        ]
        return Observation(results, done=self._session.outcome.done)

    async def _take(self, call: ToolCall) -> list[Part]:
        """The connection applies the tool timeout itself."""
        if self._session.outcome.done:  # the server would take the step, and could reward it again
            return ["Error: the episode had ended before this call."]
        if call.name not in self._actions:
            return [refusal(call.name, self._actions)]
        return await self._actions[call.name].run(call.arguments, self._session)


@dataclass
class _Replies(User):
    """Sends each text reply as one argument of an action, even a reply that was cut off."""

    session: _Session
    action: Action
    argument: str

    async def respond(
        self, episode: Episode, messages: Sequence[Message], *, cut_off: bool
    ) -> Observation:
        if cut_off and messages[-1].tool_calls:
            return Observation(done=True)
        parts = await self.session.step(self.action, {self.argument: messages[-1].content})
        done, shown = self.session.outcome.done, Message("user").with_parts(parts, "\n")
        return Observation([] if done and not shown.parts else [shown], done or cut_off)


def _observation(connection: Connection, answer: Response, kind: str) -> dict[str, Any]:
    if answer.error:
        detail = f"{answer.error}: {_problems(answer.data)}"
        # Our own servers report an outage with the code that others give to an exception.
        crash = answer.error == "EXECUTION_ERROR" and answer.data.get("message") != FAILED
        raise connection.failure(f"failed in {kind} with", detail, crash=crash)
    if answer.type != "observation" or not isinstance(answer.data.get("observation"), dict):
        raise connection.failure(f"answered {kind} without an observation.")
    return answer.data


def _problems(error: dict[str, Any]) -> str:
    listed = error.get("errors")
    found = [
        f"{'.'.join(map(str, problem['loc']))}: {problem.get('msg')}"
        for problem in (listed if isinstance(listed, list) else [])
        if isinstance(problem, dict) and isinstance(problem.get("loc"), list)
    ]
    return "; ".join(found) or str(error.get("message"))


def _start_of(task: Task) -> Start:
    """The task's `reset`, or else all its other fields, as TRL passes a row."""
    given = task.data.get("reset", dict(task.data)) or {}
    if isinstance(given, str):  # as in a CSV file
        with suppress(ValueError):
            given = jsonio.loads_exact(given.encode(errors="replace"))
    if not isinstance(given, dict):
        raise InputError(f'Task {task.id}: reset must be an object, such as {{"seed": 1}}.')
    resets = str(task.data.get("resets") or 1) if "reset" in task.data else "1"
    if not (resets.isdecimal() and 1 <= int(resets) <= _MAX_RESETS):
        raise InputError(f"Task {task.id}: resets must be from 1 to {_MAX_RESETS:,}.")
    return Start(given, int(resets))


def _reply_target(target: str, actions: dict[str, Action]) -> tuple[Action, str]:
    known = {
        f"{name}.{argument}": (action, argument)
        for name, action in actions.items()
        for argument in action.spec.parameters["properties"]
    }
    if target not in known:
        problem = f"reply must be one of {', '.join(known) or 'none'}, not {target!r}."
        raise InputError(f"{problem} {did_you_mean(target, known)}".rstrip())
    return known[target]


def _joined(before: list[Message], after: list[Message]) -> list[Message]:
    """Many chat templates take one system message, at the start, and no role twice in a row."""
    if not (before and after):
        return before + after
    if after[0].role == "system":
        if before[0].role != "system":
            return _joined([after[0], *before], after[1:])
        return _joined([_merged(before[0], after[0]), *before[1:]], after[1:])
    if before[-1].role == after[0].role == "user":
        return [*before[:-1], _merged(before[-1], after[0]), *after[1:]]
    return before + after


def _merged(first: Message, second: Message) -> Message:
    return first.with_parts([*first.parts, *second.parts])


# Actions as tools


async def actions_of(connection: Connection, schema: dict[str, Any]) -> dict[str, Action]:
    """The server's actions by name. Call it after the reset: a task can bring its own tools."""
    fields = set(schema.get("properties", ()))
    if "tool_name" in fields or fields <= _MCP_ACTION_FIELDS:
        answer = await connection.rpc("tools/list")
        match answer.data:
            case {"result": {"tools": list(tools)}} if tools:
                return _listed(connection, tools)
        if "tool_name" in fields and fields <= _MCP_ACTION_FIELDS:
            # An environment that answers MCP's actions by hand has no JSON-RPC. This is a step.
            match (await connection.request("step", {"type": "list_tools"})).data:
                case {"observation": {"tools": list(tools)}} if tools:
                    return _listed(connection, tools)
            raise connection.failure("lists no tools:", answer.data.get("error") or answer.data)
    return {_TOOL: Action(_from_schema(schema))}


def text_field(schema: dict[str, Any]) -> str | None:
    """The action's only field, if that is free text."""
    fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
    match list(fields.items()):
        case [(str(name), {"type": "string"} as kind)] if not kind.keys() & {"enum", "const"}:
            return name if schema.get("required") == [name] else None
    return None


def _listed(connection: Connection, tools: list[Any]) -> dict[str, Action]:
    actions: dict[str, Action] = {}
    for tool in tools:
        match tool:
            case {"name": str(name), "inputSchema": dict(schema)} | {
                "name": str(name),
                "input_schema": dict(schema),
            }:
                if (short := safe_name(name)) in actions:
                    raise connection.failure("lists two tools named", short)
                spec = ToolSpec(short, str(tool.get("description") or ""), _as_object(schema))
                actions[short] = Action(spec, name)
            case _:
                raise connection.failure("lists a tool without a name or a schema:", tool)
    return actions


def _from_schema(schema: dict[str, Any]) -> ToolSpec:
    """Every action has a `metadata` field, which is for the caller and not for the policy."""
    parameters = {k: v for k, v in _as_object(schema).items() if k not in ("title", "description")}
    parameters["properties"] = {
        name: field for name, field in parameters["properties"].items() if name != "metadata"
    }
    description = str(schema.get("description") or "Take an action in the environment.")
    return ToolSpec(_TOOL, description, parameters)


def _as_object(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {}} | schema
