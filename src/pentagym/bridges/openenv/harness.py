"""Play one episode on an OpenEnv server, and take its reward."""

import math
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pydantic_core

from pentagym.bridges.crashes import CRASHED
from pentagym.bridges.openenv import observations
from pentagym.bridges.openenv.actions import Action, actions_of
from pentagym.bridges.openenv.connection import Answer, Connection, Server
from pentagym.bridges.serving.attempt import FAILED, REPLY
from pentagym.core import jsonio
from pentagym.core.dialect import NO_CONTROLS
from pentagym.core.errors import InputError, LimitReached, RewardCrash
from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Rollout, Score
from pentagym.core.status import Status
from pentagym.core.suggest import did_you_mean
from pentagym.core.task import Task
from pentagym.harness.episode import Episode
from pentagym.harness.toolbox import refusal

FROM_SERVER = "(The server's first observation.)"
"""Stands in for the prompt of a task that has none of its own. The model never sees it."""

_ENDS_THE_ROLLOUT = ("timeout", "transport_error")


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

    async def __call__(self, episode: Episode) -> None:
        episode.state = outcome = Outcome()
        arguments = self.reset | _reset_arguments(episode.task)
        async with self.server.session(episode._limits.tool_timeout) as connection:
            first = _observation(connection, await connection.ask("reset", arguments), "reset")
            if first.get("done") is True:
                raise connection.failure("ended the episode at its reset.")
            actions = await actions_of(connection, self.schema)
            messages = self._opening(episode.task, first["observation"])
            await self._converse(episode, messages, _Play(self, connection, actions, outcome))

    async def _converse(self, episode: Episode, messages: list[Message], play: "_Play") -> None:
        for _ in range(self.max_turns):
            said = await episode._call(messages, play.specs, episode._next_sampling(), NO_CONTROLS)
            # A reply that was cut off may hold half a call.
            if said.stop != "end" and said.reply.tool_calls:
                return
            results = await play.respond(said.reply)
            episode._rollout.tail = tuple(results)
            if play.outcome.done or not results or said.stop != "end":
                return
            messages += [said.reply, *results]
        raise LimitReached(Status.OUT_OF_TURNS)

    def _opening(self, task: Task, observation: dict[str, Any]) -> list[Message]:
        messages = [] if self.system is None else [Message("system", self.system)]
        own = [] if task.prompt == FROM_SERVER else task.messages
        for part in (own, observations.opening(observation, self.fields)):
            messages = _joined(messages, part)
        if not any(message.role == "user" for message in messages):
            raise InputError(
                "The server's first observation holds nothing to show the model. Choose what to "
                "show with --arg fields=NAME, or give prompts with --tasks."
            )
        return messages


class _Play:
    """The steps of one episode."""

    def __init__(
        self, harness: Harness, connection: Connection, actions: dict[str, Action], outcome: Outcome
    ) -> None:
        self.outcome = outcome
        self._harness, self._connection = harness, connection
        self._actions = dict(actions)
        self._reply: tuple[Action, str] | None = None
        # Our own servers take replies through this tool.
        if target := harness.reply or (f"{REPLY.name}.text" if REPLY.name in actions else None):
            self._reply = _reply_target(target, actions)
            del self._actions[self._reply[0].spec.name]
        self.specs = tuple(action.spec for action in self._actions.values())

    async def respond(self, reply: Message) -> list[Message]:
        if reply.tool_calls and self._actions:
            calls = reply.tool_calls
            return [Message("tool", await self._call(c), tool_call_id=c.id) for c in calls]
        if self._reply is None:
            return []
        action, argument = self._reply
        text = await self._step(action, {argument: reply.content})
        return [] if self.outcome.done and not text else [Message("user", text)]

    async def _call(self, call: ToolCall) -> str:
        if self.outcome.done:  # the server would take the step, and could pay a second time
            return "Error: the episode had ended before this call."
        if (action := self._actions.get(call.name)) is None:
            return refusal(call.name, self._actions)
        wrong = f"Error: wrong arguments for {call.name}"
        try:
            text = (call.arguments.strip() or "{}").encode()
            arguments = pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError as error:
            return f"{wrong}: Invalid JSON: {error}"
        if not isinstance(arguments, dict):
            return f"{wrong}: Input should be an object"
        if action.mcp_name is None and "metadata" in arguments:
            return f"{wrong}: metadata: Extra inputs are not permitted"
        return await self._step(action, arguments)

    async def _step(self, action: Action, arguments: dict[str, Any]) -> str:
        answer = await self._connection.ask("step", action.payload(arguments))
        if answer.error == "VALIDATION_ERROR":
            return f"Error: wrong arguments for {action.spec.name}: {_problems(answer.data)}"
        if answer.error == "EXECUTION_ERROR" and self._harness.show_errors:
            return f"Error: {answer.data.get('message')}"
        step = _observation(self._connection, answer, "step")
        self._record(step)
        if action.mcp_name is None:
            return observations.after_step(step["observation"], self._harness.fields)
        match step["observation"].get("error"):
            case {"error_type": kind, "message": message} if kind in _ENDS_THE_ROLLOUT:
                raise self._connection.failure(
                    "could not run a tool:", message, crash=kind == "timeout"
                )
        return observations.after_call(step["observation"])

    def _record(self, step: dict[str, Any]) -> None:
        if isinstance(metadata := step.get("metadata"), dict) and metadata.get(CRASHED):
            raise self._connection.failure("reported a crash. Its output says why.", crash=True)
        self.outcome.done = step.get("done") is True
        if (value := step.get("reward")) is None:
            return
        if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
            raise self._connection.failure(
                "gave a reward that is not a finite number:", value, crash=True
            )
        self.outcome.rewards.append(float(value))


def _observation(connection: Connection, answer: Answer, kind: str) -> dict[str, Any]:
    if answer.error:
        said = f"{answer.error}: {_problems(answer.data)}"
        # Our own servers report an outage with the code that others give to an exception.
        crash = answer.error == "EXECUTION_ERROR" and answer.data.get("message") != FAILED
        raise connection.failure(f"failed in {kind} with", said, crash=crash)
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


def _reset_arguments(task: Task) -> dict[str, Any]:
    """Its `reset`, or else all its other fields, as TRL passes a row."""
    given = task.data.get("reset", dict(task.data)) or {}
    if isinstance(given, str):  # as in a CSV file
        with suppress(ValueError):
            given = jsonio.loads_exact(given.encode(errors="replace"))
    if not isinstance(given, dict):
        raise InputError(f'Task {task.id}: reset must be an object, such as {{"seed": 1}}.')
    return given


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
    return replace(first, content=f"{first.content}\n\n{second.content}")
