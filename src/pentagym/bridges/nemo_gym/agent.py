"""Gym's agent server: /run plays a whole rollout with the environment's own harness."""

import asyncio
from itertools import count

from pentagym.bridges.nemo_gym import results
from pentagym.bridges.nemo_gym.client import Client
from pentagym.bridges.nemo_gym.policy import GymPolicy, WithTopP
from pentagym.bridges.nemo_gym.rows import Catalog
from pentagym.bridges.nemo_gym.transcript import write_inputs, write_response
from pentagym.bridges.serving.sessions import MAX_SESSIONS, Sessions
from pentagym.core import dialect, responses, threads
from pentagym.core.dialect import Json
from pentagym.core.errors import PentagymError, RunError
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.harness import shared_gateway
from pentagym.models.protocols import ChatModel, Sampling
from pentagym.rollout.collect import run_apart
from pentagym.rollout.runner import Runner
from pentagym.tasks.columns import NEMO_GYM_REQUEST

MAX_FAILURES_IN_A_ROW = 100
"""After this many, /run answers with an error: a trainer would go on with nothing but masks."""

_BRANCHED = (
    "The harness rewrote its history or held a second conversation. Gym's trainers take only a "
    "rollout in which each prompt continues the last."
)


class Agent:
    def __init__(self, sessions: Sessions, catalog: Catalog, model: ChatModel | Client) -> None:
        self._sessions = sessions
        self._catalog = catalog
        self._model = model
        self._room = asyncio.Semaphore(MAX_SESSIONS)
        self._seeds = count()  # or a local model would give every copy of a row the same sample
        self._failures = 0

    async def run(self, row: Json) -> Json:
        task = self._catalog.task(row)
        request = dialect.required(row, NEMO_GYM_REQUEST, dict)
        runner = self._runner(request)
        rollout = Rollout(task, dialect.optional(row, "_ng_rollout_index", int) or 0)
        try:
            async with self._room:
                await run_apart(runner, [rollout])
        except PentagymError as error:
            rollout.status, rollout.score, rollout.error = Status.HARNESS_FAILED, None, str(error)
            self._sessions.on_end(rollout)
            raise RunError("No rollout can run. The Pentagym server's output says why.") from None
        _refuse_branches(rollout)
        self._note(rollout)
        return _result(rollout, self._sessions.crashes.reward(rollout), request)

    async def close(self) -> None:
        await threads.close_or_warn(self._model)
        await shared_gateway.close_if_idle()

    def _runner(self, request: Json) -> Runner:
        env, limits = self._sessions.env, self._sessions.limits
        max_tokens = dialect.optional(request, "max_output_tokens", int)
        if max_tokens is not None and not 0 < max_tokens < 2**31:
            raise ValueError(f"max_output_tokens must be from 1 to {2**31 - 1}")
        temperature, top_p = (dialect.number(request, name) for name in ("temperature", "top_p"))
        sampling = Sampling(max_tokens or env.max_tokens, temperature, next(self._seeds))
        return Runner(env.harness, env.reward, self._policy(top_p), sampling, limits)

    def _policy(self, top_p: float | None) -> ChatModel:
        if isinstance(self._model, Client):
            return GymPolicy(self._model, top_p, self._sessions.limits.call_timeout)
        if top_p is not None and hasattr(self._model, "complete_with"):
            return WithTopP(self._model, top_p)
        if top_p not in (None, 1):
            raise ValueError("top_p must be 1, as this model samples from its whole distribution")
        return self._model

    def _note(self, rollout: Rollout) -> None:
        self._sessions.on_end(rollout)
        self._sessions.crashes.check("The Pentagym server's output says why.")
        self._failures = 0 if rollout.settled else self._failures + 1
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            raise RunError(
                f"The last {self._failures} rollouts failed. The Pentagym server's output says why."
            )


def _refuse_branches(rollout: Rollout) -> None:
    """Training on one branch would credit it with what the others did."""
    has_tokens = any(turn.tokens is not None for turn in rollout.turns)
    if has_tokens and rollout.settled and len(rollout.leaves()) > 1:
        rollout.status, rollout.score, rollout.error = Status.HARNESS_FAILED, None, _BRANCHED
        rollout.crashed = False


def _result(rollout: Rollout, reward: float | None, request: Json) -> Json:
    turns = rollout.branch(len(rollout.turns) - 1) if rollout.turns else []
    if turns:  # what the harness sent, which need not be what the row holds
        tools = [responses.write_tool(tool) for tool in turns[0].tools]
        request = request | {"input": write_inputs(turns[0].inputs), "tools": tools}
    found = results.result(
        rollout, reward, request, write_response(turns, rollout.tail, tokens=True)
    )
    if rollout.error == _BRANCHED:
        found |= {"failure_reason": _BRANCHED, "_ng_failure_message": _BRANCHED}
    return found
