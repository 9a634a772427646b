"""Lend an episode's model to an agent over HTTP, and work out how its rollout ended."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pentagym.core.clock import TimeLimit
from pentagym.core.errors import Failure, LimitReached, PentagymError, SandboxFailure, describe
from pentagym.core.status import Status
from pentagym.harness import shared_gateway
from pentagym.harness.agent_calls import AgentCalls, Budget
from pentagym.harness.echoes import match_history
from pentagym.harness.final_turn import find_final, move_last
from pentagym.harness.tool_names import Unprefixed

if TYPE_CHECKING:
    from pentagym.harness.episode import Episode


@dataclass(slots=True)
class Link:
    anthropic_base_url: str
    api_key: str = field(repr=False)
    output: object = ""
    """Set it to what the agent returned, so that its answer is told from its other requests."""

    @property
    def base_url(self) -> str:
        """For OpenAI's clients."""
        return f"{self.anthropic_base_url}/v1"


@asynccontextmanager
async def connect(episode: "Episode", budget: Budget, tool_prefix: str = "") -> AsyncIterator[Link]:
    """The body is cancelled when a budget runs out, and LimitReached is raised in its place."""
    clock = None if budget.max_seconds is None else TimeLimit(budget.max_seconds)
    async with shared_gateway.use() as shared:
        link, error = Link(shared.gateway.url, ""), None
        try:
            async with clock or nullcontext(), _Stopper() as stopper:
                calls = AgentCalls(episode, budget, clock, stopper.stop)
                model = Unprefixed(calls, tool_prefix) if tool_prefix else calls
                link.api_key = shared.gateway.register(model)
                try:
                    yield link
                finally:
                    stopper.disarm()
                    shared.gateway.revoke(link.api_key)
                    await calls.close()
        except Exception as caught:
            error = caught
    if episode._failure is not None:
        raise episode._failure
    late = clock is not None and clock.expired()
    if not episode._rollout.turns:  # so the policy has done nothing to be scored for
        if late:
            raise Failure(f"The agent had no reply from the model in its {budget.max_seconds:g} s.")
        if calls.refusal and not (error or calls.unanswered):
            raise Failure(f"The agent ended with its request refused: {calls.refusal}.")
    _settle(episode, calls, str(link.output))
    spent = calls.spent or (Status.OUT_OF_TIME if late else None)
    _raise_ending(episode, spent, error and _explained(episode, calls, error))
    _check_not_cut_short(episode, calls, str(link.output))


class _Stopper:
    """Cancels its body on demand, which then ends in a TimeoutError."""

    def __init__(self) -> None:
        self._timeout = asyncio.timeout(None)
        self._armed = True

    async def __aenter__(self) -> "_Stopper":
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._timeout.__aexit__(*error)

    def stop(self) -> None:
        if self._armed and not self._timeout.expired():
            self._timeout.reschedule(0)

    def disarm(self) -> None:
        self._armed = False
        if not self._timeout.expired():
            self._timeout.reschedule(None)


def _settle(episode: "Episode", calls: AgentCalls, output: str) -> None:
    """Make the answer the last turn, and let the status and the tail follow it."""
    rollout = episode._rollout
    if rollout.turns:
        move_last(rollout, find_final(rollout, output))
        episode._follow_last_turn()
    if (request := calls.unanswered) is not None:
        match = match_history(rollout.turns, request.messages, request.tools)
        if not rollout.turns or match.parent == len(rollout.turns) - 1:
            rollout.tail = match.inputs
        rollout.status = Status.OUT_OF_CONTEXT


def _check_not_cut_short(episode: "Episode", calls: AgentCalls, output: str) -> None:
    """An agent may end normally on a client's timeout or a refusal, with its work half done."""
    turns = episode._rollout.turns
    answer = turns[-1].reply.content.strip() if turns and not turns[-1].reply.tool_calls else ""
    if calls.unanswered is not None or (answer and answer in output):
        return
    if calls.unread is not None:
        raise Failure(f"The agent ended after this error: {calls.unread}")
    for request, how in calls.lost if turns else ():
        tools = turns[-1].tools  # a last call often has its tools taken away
        if match_history(turns, request.messages, tools).parent == len(turns) - 1:
            raise Failure(f"The agent ended {how}.")


def _explained(episode: "Episode", calls: AgentCalls, error: Exception) -> Exception:
    """An agent that fails for want of a reply has met an outage, whatever its own error says."""
    if isinstance(error, PentagymError | SandboxFailure) or not episode._rollout.turns:
        return error
    if calls.unread is not None:
        return Failure(f"{describe(error)} (The agent ended after this error: {calls.unread})")
    for request, how in calls.lost:
        if request is calls.latest:
            return Failure(f"{describe(error)} (The agent ended {how}.)")
    return error


def _raise_ending(episode: "Episode", spent: Status | None, error: Exception | None) -> None:
    if isinstance(error, PentagymError | SandboxFailure):
        raise error
    if spent is not None:
        raise LimitReached(spent)
    status = episode._rollout.status
    if error is not None:
        # Many agents give up with an error when a reply is cut off or the context is full.
        raise error if status is Status.FINISHED else LimitReached(status)
