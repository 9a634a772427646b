"""Play a data row against a resources server, as NeMo Gym's own two agents do."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from pentagym.bridges.crashes import CRASHED
from pentagym.bridges.nemo_gym.client import Client, Jar, Reply
from pentagym.bridges.nemo_gym.transcript import write_response
from pentagym.core import jsonio, secrets
from pentagym.core.description import Description
from pentagym.core.dialects import base, responses
from pentagym.core.dialects.base import ApiRequest, Json
from pentagym.core.errors import (
    Crash,
    Failure,
    InputError,
    LimitReached,
    RewardCrash,
    RewardFailure,
)
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Rollout, Score
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.episode import Episode
from pentagym.harness.tools import Toolbox
from pentagym.models.protocols import Completion
from pentagym.system.clock import TimeLimit
from pentagym.tasks.rows import NEMO_GYM_REQUEST

# A 500 is how Gym's servers show the model a tool's exception. These come from a proxy instead.
_SERVER_GONE = (502, 503, 504)
_MAX_TOOL_TURNS = 50  # Gym's own agent has no limit, unless its config sets one
_MAX_STEPS = 10  # as in Gym's gymnasium_agent


@dataclass
class Visit:
    """One rollout's session at the server."""

    client: Client
    row: Json
    seconds: float
    jar: Jar = field(default_factory=dict)
    total: float | None = None
    """Of the steps' rewards, if the server is of that kind."""

    async def post(self, path: str, body: Json) -> Reply:
        try:
            async with TimeLimit(self.seconds):
                return await self.client.send(path, jsonio.dumps(body), self.jar)
        except TimeoutError:
            late = f"{self.client} took over {self.seconds:g} s to answer {path} (--tool-timeout)."
            raise Crash(late) from None

    async def close(self) -> None:
        """The steps have been paid by now, so trouble here does not cost the reward."""
        try:
            if not (reply := await self.post("/close", {})).ok:
                raise Failure(self.client.complaint("/close", reply))
        except Failure as error:
            logging.getLogger("pentagym").warning("%s", error)

    def judgement(self, path: str, reply: Reply) -> Json:
        """What the server made of the model's reply. A 500 is an exception in its code."""
        if reply.status == 500:
            raise Crash(self.client.complaint(path, reply))
        return self.client.read(path, reply)

    def read(self, reader: Callable[[Any], Any], raw: Any) -> Any:
        try:
            return reader(raw)
        except ValueError as error:
            raise Crash(f"{self.client} sent a step that cannot be read: {error}.") from None


class Loop:
    def __init__(self, client: Client, stepped: bool, max_turns: int | None) -> None:
        self._client = client
        self._stepped = stepped
        self._max_turns = max_turns

    def __fingerprint__(self) -> Description:
        """Without the address: Gym picks new ports at each start."""
        return Description("nemo_gym.harness", stepped=self._stepped, max_turns=self._max_turns)

    async def close(self) -> None:
        await self._client.close()

    async def __call__(self, episode: Episode) -> None:
        ask, row = _read_row(episode.task), dict(episode.task.data)
        episode.state = visit = Visit(self._client, row, episode.limits.tool_timeout)
        path, reply = await self._begin(visit)
        if path == "/reset":
            start = self._client.read(path, reply)
            await _take_steps(episode, visit, ask, start, self._max_turns or _MAX_STEPS)
        elif reply.ok:
            await _call_tools(episode, ask, self._max_turns or _MAX_TOOL_TURNS)
        else:
            raise Failure(self._client.complaint(path, reply))

    async def _begin(self, visit: Visit) -> tuple[str, Reply]:
        """A server that is not built on Gym's classes may show its kind only now."""
        if self._stepped:
            return "/reset", await visit.post("/reset", visit.row)
        seeded = await visit.post("/seed_session", visit.row)
        if seeded.status == 404 and (reset := await visit.post("/reset", visit.row)).status != 404:
            return "/reset", reset
        return "/seed_session", seeded


async def _call_tools(episode: Episode, ask: ApiRequest, max_turns: int) -> None:
    """Post each tool call to the route of its name."""
    toolbox = Toolbox({spec.name: _Route(spec) for spec in ask.tools}.values(), in_order=True)
    messages, results = list(ask.messages), []
    for _ in range(max_turns):
        said = await _call(episode, ask, messages)
        if said.stop != "end" or not said.reply.tool_calls:
            return
        results = [
            Message("tool", await toolbox.run(episode, c.name, c.arguments), tool_call_id=c.id)
            for c in said.reply.tool_calls
        ]
        messages += said.reply, *results
    episode.rollout.tail = tuple(results)
    raise LimitReached(Status.OUT_OF_TURNS)


async def _take_steps(
    episode: Episode, visit: Visit, ask: ApiRequest, start: Json, most: int
) -> None:
    """Send each reply as a step, until the server ends the episode."""
    if isinstance(info := start.get("info"), dict) and info.get("supports_explicit_close"):
        episode.resources.push_async_callback(visit.close)
    messages, visit.total = [*ask.messages, *visit.read(_observed, start)], 0.0
    for _ in range(most):
        said = await _call(episode, ask, messages)
        body = visit.row | {
            "response": write_response(episode.rollout.turns[-1:], (), tokens=False)
        }
        step = visit.judgement("/step", await visit.post("/step", body))
        visit.total += visit.read(_number, step.get("reward", 0.0))
        episode.rollout.tail = observed = visit.read(_observed, step)
        if step.get("terminated"):
            return
        if step.get("truncated"):
            break
        messages += said.reply, *observed
    raise LimitReached(Status.OUT_OF_TURNS)


async def nemo_gym_reward(rollout: Rollout) -> Score:
    """The sum of the steps' rewards, or else what the server's /verify gives."""
    visit: Visit = rollout.state
    if visit.total is not None:
        return Score(visit.total)
    client, response = visit.client, write_response(rollout.turns, rollout.tail, tokens=False)
    body = jsonio.dumps(visit.row | {"response": response})
    result = visit.judgement("/verify", await client.send("/verify", body, visit.jar))
    if result.get(CRASHED):
        raise RewardCrash(f"{client} reported a crash. Its output says why.")
    if _is_masked(result):
        why = client.address.quote(str(result.get("failure_reason") or "no reason given"))
        raise RewardFailure(f"{client} could not score this rollout: {why}")
    try:
        parts = base.optional(result, "reward_components", dict) or {}
        return Score(_number(result.get("reward")), {n: _number(v) for n, v in parts.items()})
    except ValueError as error:
        raise RewardCrash(f"{client} answered /verify, but {error}.") from None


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
        return _hidden(reply.body.decode(errors="replace"))


def _read_row(task: Task) -> ApiRequest:
    try:
        return responses.read_request(base.required(task.data, NEMO_GYM_REQUEST, dict))
    except ValueError as error:
        raise InputError(f"Task {task.id} cannot be run as a NeMo Gym row: {error}.") from None


async def _call(episode: Episode, ask: ApiRequest, messages: list[Message]) -> Completion:
    """The run's settings come first. The row may lower the token limit, and fill in the rest."""
    run, controls = episode.next_sampling(), ask.controls
    limit = min(filter(None, (run.max_tokens, ask.max_tokens)), default=None)
    if run.temperature is None:
        run = replace(run, temperature=ask.temperature)
    else:
        controls = replace(controls, top_p=None)
    return await episode.call(messages, ask.tools, replace(run, max_tokens=limit), controls)


def _observed(step: Json) -> tuple[Message, ...]:
    outputs = base.objects(base.optional(step, "info", dict) or {}, "tool_outputs")
    results = [responses.read_item(output | {"type": "function_call_output"}) for output in outputs]
    text = base.optional(step, "observation", str)
    shown = [*results, Message("user", text)] if text else results
    return tuple(replace(message, content=_hidden(message.content)) for message in shown)


def _hidden(text: str) -> str:
    """Before the model sees it, since a secret would then be stored as its token ids."""
    return secrets.redact_text(text)


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"its reward is {value!r:.80}, not a finite number")
    return float(value)


def _is_masked(result: Json) -> bool:
    """Gym reports its own failures as a reward of 0 with a flag, which has three spellings."""
    older = result.get("instance_config")
    flags = result.get("mask_sample"), isinstance(older, dict) and older.get("mask_sample")
    return any(flags) or result.get("_ng_failure_class") is not None
