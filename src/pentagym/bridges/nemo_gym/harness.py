"""Run a data row against a resources server, as NeMo Gym's own agents do."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pentagym.bridges.children import route_to
from pentagym.bridges.crashes import CRASHED
from pentagym.bridges.nemo_gym.client import Client, Jar, Reply
from pentagym.bridges.nemo_gym.config import (
    ONE_STEP,
    OWN_CODE,
    STEPPED,
    UNSEEDED,
    continues_reasoning,
)
from pentagym.bridges.nemo_gym.launcher import Server
from pentagym.bridges.nemo_gym.models import Judge, Policy
from pentagym.bridges.nemo_gym.outside.gym_main import AGENT_HEADER, JUDGE, POLICY, ROUTES_HEADER
from pentagym.bridges.nemo_gym.prompts import since_last_reply, with_replies_joined
from pentagym.bridges.nemo_gym.rows import Datasets, read_request
from pentagym.bridges.nemo_gym.transcript import is_only_reasoning, write_overflow, write_response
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
from pentagym.harness.episode import Budget, Episode
from pentagym.harness.tool_loop import run_loop
from pentagym.harness.tools import Observation, Toolbox
from pentagym.harness.user import User
from pentagym.models.protocols import ChatModel, Sampling
from pentagym.system import threads
from pentagym.system.clock import TimeLimit
from pentagym.tasks.source import TaskSource

# A 500 is how Gym's servers show the model a tool's exception. These come from a proxy instead.
_SERVER_GONE = (502, 503, 504)
_MAX_TOOL_TURNS = 50  # Gym's own agent has no limit, unless its config sets one
_MAX_STEPS = 10  # as in Gym's gymnasium_agent
_MAX_OWN_TURNS = 1000  # for an agent that runs its own code, and has no limit of its own


class Loop:
    """The harness: the loop of Gym's `agent`, or for one of `OWN_CODE` a call to the agent.

    `digest` identifies a server that we have started, and `judge` answers its model calls.
    """

    def __init__(
        self,
        server: Client | Server,
        agent: str,
        max_turns: int | None,
        datasets: Datasets,
        digest: str | None = None,
        judge: ChatModel | None = None,
    ) -> None:
        self._server = server
        self._agent = agent
        self._max_turns = 1 if agent in ONE_STEP else max_turns
        self._datasets = datasets
        self._continues = continues_reasoning(agent, datasets.roots)
        self._digest = digest
        self._judge = judge
        self.uses_model = judge is not None and agent in (STEPPED, *OWN_CODE)

    def __fingerprint__(self) -> Description:
        """Without the address: Gym picks new ports at each start."""
        return Description(
            "nemo_gym.harness",
            stepped=self._agent == STEPPED,
            max_turns=self._max_turns,
            agent=self._agent if self._agent in ONE_STEP else None,
            server=self._digest,
            continues_reasoning=self._continues or None,
        )

    def read_tasks(self, path: str | Path) -> TaskSource:
        return self._datasets.given(path)

    async def close(self) -> None:
        await threads.close(self._server, self._judge)

    async def __call__(self, episode: Episode) -> None:
        (prompt, request), row = _read_row(episode.task), dict(episode.task.data)
        client = await self._server.connect()
        episode.state = session = _Session(client, row, episode.limits.tool_timeout)
        if self._judge is not None:
            judge = Judge(self._judge, episode.rollout.side_usage)
            session.routes[JUDGE] = await route_to(judge, episode)
        if self._agent in OWN_CODE:
            await _run_agent(episode, session)
            return
        messages, steps = list(prompt), None
        if self._agent != UNSEEDED:
            path, reply = await self._begin(session)
            if path == "/reset":
                steps = _Steps(session)
                messages += steps.after_reset(episode, client.read(path, reply))
            elif not reply.ok:
                raise Failure(client.error_message(path, reply))
        max_turns = self._max_turns or (_MAX_STEPS if steps else _MAX_TOOL_TURNS)
        try:
            await run_loop(
                episode,
                messages,
                _RowTools(request.tools, runs=steps is None and self._agent not in ONE_STEP),
                steps or (_AfterReasoning() if self._continues else None),
                max_turns,
                requested=Sampling(request.max_tokens, request.temperature),
                controls=request.controls,
                prompt=with_replies_joined,
            )
        except LimitReached as limit:
            session.overflowed = limit.status is Status.OUT_OF_CONTEXT
            if steps and session.overflowed:  # Gym's agent plays on with empty replies
                for _ in range(max_turns - len(episode.rollout.turns)):
                    step = await steps.take(write_overflow())
                    if step.get("terminated") or step.get("truncated"):
                        break
            raise

    async def _begin(self, session: "_Session") -> tuple[str, Reply]:
        """A server that is not built on Gym's classes may show its kind only now."""
        if self._agent == STEPPED:
            return "/reset", await session.post("/reset", session.row)
        seeded = await session.post("/seed_session", session.row)
        if seeded.status == 404:
            reset = await session.post("/reset", session.row)
            if reset.status != 404:
                return "/reset", reset
        return "/seed_session", seeded


class Verifier:
    """The reward: the sum of the steps' rewards, or else what the server's /verify gives."""

    def __init__(self, judge: ChatModel | None = None) -> None:
        self.__name__ = "nemo_gym_reward"
        self.uses_model = judge is not None
        self._judge = judge

    def __fingerprint__(self) -> Description:
        return Description("nemo_gym_reward", judge=self._judge)

    async def __call__(self, rollout: Rollout) -> Score:
        return await _verify(rollout)


async def _run_agent(episode: Episode, session: "_Session") -> None:
    """Gym's agent seeds, loops and verifies, all within one request."""
    policy = Policy(episode, Budget(_MAX_OWN_TURNS), None, stop=lambda: None)
    session.routes[POLICY] = await route_to(policy, episode)
    try:
        reply = await session.send("/run", jsonio.dumps(session.row), to_agent=True)
    finally:
        await policy.close()
    if not (reply.ok or episode.rollout.turns):  # so the model is not to blame
        raise Failure(session.client.error_message("/run", reply))
    session.verified = session.result_of("/run", reply)
    if _gave_up(session.verified):
        raise Failure(f"The agent of {session.client} ended on an error. Its output says why.")
    if policy.spent is not None:
        raise LimitReached(policy.spent)


async def _verify(rollout: Rollout) -> Score:
    session: _Session = rollout.state
    if session.total is not None:
        return Score(session.total)
    client, result = session.client, session.verified
    if result is None:
        write = write_overflow if session.overflowed else partial(write_response, tokens=False)
        turns = [replace(turn, inputs=since_last_reply(turn.inputs)) for turn in rollout.turns]
        response = write(turns, since_last_reply(rollout.tail) if turns else rollout.tail)
        body = jsonio.dumps(session.row | {"response": response})
        result = session.result_of("/verify", await session.send("/verify", body))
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


@dataclass
class _Session:
    """One rollout's session at the server."""

    client: Client
    row: Json
    seconds: float
    jar: Jar = field(default_factory=dict)
    routes: dict[str, list[str]] = field(default_factory=dict)
    verified: Json | None = None
    """The verifier's answer, if Gym's own agent has fetched it."""
    overflowed: bool = False
    """Whether the last prompt was too long for the model."""
    total: float | None = None
    """The sum of the steps' rewards. None unless the server is of the reset/step kind."""

    async def send(self, path: str, body: bytes, *, to_agent: bool = False) -> Reply:
        headers = {ROUTES_HEADER: json.dumps(self.routes)} if self.routes else {}
        headers |= {AGENT_HEADER: "1"} if to_agent else {}
        return await self.client.send(path, body, self.jar, headers)

    async def post(self, path: str, body: Json) -> Reply:
        try:
            async with TimeLimit(self.seconds):
                return await self.send(path, jsonio.dumps(body))
        except TimeoutError:
            late = f"{self.client} took over {self.seconds:g} s to answer {path} (--tool-timeout)."
            raise Crash(late) from None

    async def close(self) -> None:
        """The reward is known by now, so a failure here is only a warning."""
        try:
            if not (reply := await self.post("/close", {})).ok:
                raise Failure(self.client.error_message("/close", reply))
        except Failure as error:
            logging.getLogger("pentagym").warning("%s", error)

    def result_of(self, path: str, reply: Reply) -> Json:
        """The body of a /step, /verify or /run response. A 500 is an exception in its code.

        A reset/step server answers a reply that holds no action with a 400.
        """
        if reply.status == 500 or (path, reply.status) == ("/step", 400):
            raise Crash(self.client.error_message(path, reply))
        return self.client.read(path, reply)

    def read(self, reader: Callable[[Any], Any], raw: Any) -> Any:
        try:
            return reader(raw)
        except ValueError as error:
            raise Crash(f"{self.client} sent a step that cannot be read: {error}.") from None


class _RowTools(Toolbox):
    """The row's tools, which the model is shown exactly as the row lists them."""

    def __init__(self, specs: Sequence[ToolSpec], *, runs: bool) -> None:
        super().__init__({spec.name: _Route(spec) for spec in specs}.values(), in_order=True)
        self.specs = tuple(specs)
        self._runs = runs

    def handles(self, reply: Message) -> bool:
        """A reset/step server runs the calls itself, and a one-step agent only has them graded."""
        return bool(reply.tool_calls) and self._runs


@dataclass(frozen=True)
class _Route:
    """A tool whose calls are posted to the route of its name."""

    spec: ToolSpec
    origin = "the row"

    async def run(self, arguments: str, state: _Session) -> str:
        try:
            body = json.dumps(json.loads(arguments)).encode()
        except (ValueError, RecursionError) as error:  # worded as Gym's agent would
            return json.dumps({"error": f"Invalid tool call arguments: {error!r}"})
        path = f"/{quote(self.spec.name, safe='')}"
        reply = await state.send(path, body)
        if reply.status in _SERVER_GONE:
            raise Failure(state.client.error_message(path, reply))
        return _redact(reply.body.decode(errors="replace"))


class _AfterReasoning(User):
    """Has the model called again, with nothing added, if it has only reasoned."""

    async def respond(
        self, episode: Episode, messages: Sequence[Message], *, cut_off: bool
    ) -> Observation:
        return Observation(done=cut_off or not is_only_reasoning(messages[-1]))


@dataclass
class _Steps(User):
    """Sends each reply as a step, even one that was cut off, until the server ends the episode."""

    session: _Session
    wants_ids: bool = False

    def after_reset(self, episode: Episode, reset: Json) -> tuple[Message, ...]:
        """Take in the response to /reset. Returns its observation."""
        info = info if isinstance(info := reset.get("info"), dict) else {}
        self.wants_ids = info.get("supports_step_idempotency") is True
        if info.get("supports_explicit_close"):
            episode.resources.push_async_callback(self.session.close)
        observed: tuple[Message, ...] = self.session.read(_observed, reset)
        self.session.total = 0.0
        return observed

    async def respond(
        self, episode: Episode, messages: Sequence[Message], *, cut_off: bool
    ) -> Observation:
        step = await self.take(write_response(episode.rollout.turns[-1:], (), tokens=False))
        observed = self.session.read(_observed, step)
        if step.get("truncated") and not step.get("terminated"):
            episode.rollout.tail = observed
            raise LimitReached(Status.OUT_OF_TURNS)
        return Observation(observed, done=bool(step.get("terminated")))

    async def take(self, response: Json) -> Json:
        session = self.session
        request_id = {"_ng_step_request_id": base.new_id("step_")} if self.wants_ids else {}
        reply = await session.post("/step", session.row | {"response": response} | request_id)
        step = session.result_of("/step", reply)
        assert session.total is not None
        session.total += session.read(_number, step.get("reward", 0.0))
        return step


def _read_row(task: Task) -> tuple[tuple[Message, ...], ApiRequest]:
    try:
        return read_request(task.data)
    except ValueError as error:
        raise InputError(f"Task {task.id} cannot be run as a NeMo Gym row: {error}.") from None


def _observed(step: Json) -> tuple[Message, ...]:
    outputs = base.objects(base.optional(step, "info", dict) or {}, "tool_outputs")
    results = [responses.read_item(output | {"type": "function_call_output"}) for output in outputs]
    text = base.optional(step, "observation", str)
    shown = [*results, Message("user", text)] if text else results
    return tuple(message.map_text(_redact) for message in shown)


def _redact(text: str) -> str:
    """Redact before the model sees the text, or a secret would be stored as its token ids."""
    return secrets.redact_text(text)


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"its reward is {value!r:.80}, not a finite number")
    return float(value)


def _gave_up(result: Json) -> bool:
    """Gym's finance_agent scores its own exceptions, and a search API's outage, with no mask."""
    match result.get("response"):
        case {"id": "error"} | {"metadata": {"stop_reason": "error"}}:
            return True
    return False


def _is_masked(result: Json) -> bool:
    """Gym reports its own failures as a reward of 0 with a flag, which has three spellings."""
    older = result.get("instance_config")
    flags = result.get("mask_sample"), isinstance(older, dict) and older.get("mask_sample")
    return any(flags) or result.get("_ng_failure_class") is not None
