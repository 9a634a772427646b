"""Play a data row against a resources server, as NeMo Gym's own two agents do."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from pentagym.bridges.nemo_gym.client import Client, Jar
from pentagym.bridges.nemo_gym.transcript import write_response
from pentagym.core import dialect, responses
from pentagym.core.clock import TimeLimit
from pentagym.core.dialect import Ask, Json
from pentagym.core.errors import Failure, InputError, LimitReached, RewardFailure
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Rollout, Score
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.episode import Episode
from pentagym.harness.toolbox import Toolbox
from pentagym.models.protocols import Completion
from pentagym.tasks.columns import NEMO_GYM_REQUEST

# A 500 is how Gym's servers show the model a tool's exception. These come from a proxy instead.
_SERVER_GONE = (502, 503, 504)


@dataclass
class Visit:
    """One rollout's session at the server."""

    client: Client
    row: Json
    jar: Jar = field(default_factory=dict)
    total: float = 0.0
    """Of the steps' rewards."""

    async def ask(self, path: str, body: Json, seconds: float) -> Json:
        try:
            async with TimeLimit(seconds):
                return await self.client.ask(path, body, self.jar)
        except TimeoutError:
            late = f"{self.client} took over {seconds:g} s to answer {path} (--tool-timeout)."
            raise Failure(late) from None


class _Loop:
    def __init__(self, client: Client, max_turns: int) -> None:
        self._client = client
        self._max_turns = max_turns

    async def close(self) -> None:
        await self._client.close()

    def _begin(self, episode: Episode) -> tuple[Visit, Ask]:
        ask = _read_row(episode.task)
        episode.state = visit = Visit(self._client, dict(episode.task.data))
        return visit, ask


class ToolLoop(_Loop):
    """Seed a session, then post each tool call to the route of its name."""

    async def __call__(self, episode: Episode) -> None:
        visit, ask = self._begin(episode)
        await visit.ask("/seed_session", visit.row, episode._limits.tool_timeout)
        toolbox = Toolbox({spec.name: _Route(spec) for spec in ask.tools}.values(), in_order=True)
        messages, results = list(ask.messages), []
        for _ in range(self._max_turns):
            said = await _call(episode, ask, messages)
            if said.stop != "end" or not said.reply.tool_calls:
                return
            results = [
                Message("tool", await toolbox.run(episode, c.name, c.arguments), tool_call_id=c.id)
                for c in said.reply.tool_calls
            ]
            messages += said.reply, *results
        episode._rollout.tail = tuple(results)
        raise LimitReached(Status.OUT_OF_TURNS)


class StepLoop(_Loop):
    """Reset, then send each reply as a step, until the server ends the episode."""

    async def __call__(self, episode: Episode) -> None:
        (visit, ask), seconds = self._begin(episode), episode._limits.tool_timeout
        start = await visit.ask("/reset", visit.row, seconds)
        if isinstance(info := start.get("info"), dict) and info.get("supports_explicit_close"):
            episode.resources.push_async_callback(visit.ask, "/close", {}, seconds)
        messages = [*ask.messages, *self._read(_observed, start)]
        for _ in range(self._max_turns):
            said = await _call(episode, ask, messages)
            response = write_response(episode._rollout.turns[-1:], (), tokens=False)
            step = await visit.ask("/step", visit.row | {"response": response}, seconds)
            visit.total += self._read(_number, step.get("reward", 0.0))
            episode._rollout.tail = observed = self._read(_observed, step)
            if step.get("terminated"):
                return
            if step.get("truncated"):
                break
            messages += said.reply, *observed
        raise LimitReached(Status.OUT_OF_TURNS)

    def _read(self, reader: Callable[[Any], Any], raw: Any) -> Any:
        try:
            return reader(raw)
        except ValueError as error:
            raise Failure(f"{self._client} sent a step that cannot be read: {error}.") from None


class Verify:
    """The reward that the server's /verify gives."""

    __name__ = "verify"

    async def __call__(self, rollout: Rollout) -> Score:
        visit: Visit = rollout.state
        response = write_response(rollout.turns, rollout.tail, tokens=False)
        result = await visit.client.ask("/verify", visit.row | {"response": response}, visit.jar)
        if _is_masked(result):
            why = visit.client.address.quote(str(result.get("failure_reason") or "no reason given"))
            raise RewardFailure(f"{visit.client} could not score this rollout: {why}")
        try:
            parts = dialect.optional(result, "reward_components", dict) or {}
            return Score(_number(result.get("reward")), {n: _number(v) for n, v in parts.items()})
        except ValueError as error:
            raise RewardFailure(f"{visit.client} answered /verify, but {error}.") from None


async def step_total(rollout: Rollout) -> float:
    visit: Visit = rollout.state
    return visit.total


@dataclass(frozen=True)
class _Route:
    spec: ToolSpec
    origin = "the row"

    async def run(self, arguments: str, state: Visit) -> str:
        try:
            body = json.dumps(json.loads(arguments)).encode()
        except (ValueError, RecursionError) as error:  # in the words that Gym's agent would use
            return json.dumps({"error": f"Invalid tool call arguments: {error!r}"})
        path = f"/{quote(self.spec.name, safe='')}"
        reply = await state.client.send(path, body, state.jar)
        if reply.status in _SERVER_GONE:
            raise Failure(state.client.complaint(path, reply))
        return reply.body.decode(errors="replace")


def _read_row(task: Task) -> Ask:
    try:
        return responses.read_request(dialect.required(task.data, NEMO_GYM_REQUEST, dict))
    except ValueError as error:
        raise InputError(f"Task {task.id} cannot be run as a NeMo Gym row: {error}.") from None


async def _call(episode: Episode, ask: Ask, messages: list[Message]) -> Completion:
    """The run's settings come first. The row may lower the token limit, and fill in the rest."""
    run, controls = episode._next_sampling(), ask.controls
    limit = min(filter(None, (run.max_tokens, ask.max_tokens)), default=None)
    if run.temperature is None:
        run = replace(run, temperature=ask.temperature)
    else:
        controls = replace(controls, top_p=None)
    return await episode._call(messages, ask.tools, replace(run, max_tokens=limit), controls)


def _observed(step: Json) -> tuple[Message, ...]:
    outputs = dialect.objects(dialect.optional(step, "info", dict) or {}, "tool_outputs")
    results = [responses.read_item(output | {"type": "function_call_output"}) for output in outputs]
    text = dialect.optional(step, "observation", str)
    return (*results, Message("user", text)) if text else tuple(results)


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"its reward is {value!r:.80}, not a finite number")
    return float(value)


def _is_masked(result: Json) -> bool:
    """Gym reports its own failures as a reward of 0 with a flag, which has three spellings."""
    older = result.get("instance_config")
    flags = result.get("mask_sample"), isinstance(older, dict) and older.get("mask_sample")
    return any(flags) or result.get("_ng_failure_class") is not None
