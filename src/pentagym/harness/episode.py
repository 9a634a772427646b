"""The handle through which a harness calls the model, and which records each call."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from typing import Any

from pentagym.core import jsonio
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.dialects.chat import read_message, read_tool
from pentagym.core.errors import (
    Failure,
    LimitReached,
    ModelCrash,
    ModelFailure,
    PentagymError,
    describe,
    is_outage,
)
from pentagym.core.history import match_history
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Rollout, Stop, Tokens, Turn
from pentagym.core.settings import Limits
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.agents.calls import MAX_TURNS, Budget
from pentagym.harness.agents.link import Link, connect
from pentagym.models.controls import Stopped, Unsupported, complete_with
from pentagym.models.endpoint.transport import Refusal
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling
from pentagym.system.clock import calling_model

Harness = Callable[["Episode"], Awaitable[object]]

STATUS_AFTER: dict[Stop, Status] = {
    "end": Status.FINISHED,
    "token_limit": Status.OUT_OF_TOKENS,
    "context_limit": Status.OUT_OF_CONTEXT,
}
_NO_REPLY = Message("none")


class Episode:
    """One rollout while it runs. A harness is an async function that is given one."""

    def __init__(
        self,
        rollout: Rollout,
        model: ChatModel,
        sampling: Sampling,
        limits: Limits,
        resources: AsyncExitStack,
    ) -> None:
        self.resources = resources
        """What is entered on this stack is released once the reward has been computed."""
        self.rollout = rollout
        self.model = model
        self.sampling = sampling
        self.limits = limits
        self.calls = 0
        self._overrun: list[Tokens] = []
        self.failure: Exception | None = None

    @property
    def task(self) -> Task:
        return self.rollout.task

    @property
    def state(self) -> Any:
        """Anything that the harness wants to hand to the reward, as `rollout.state`."""
        return self.rollout.state

    @state.setter
    def state(self, value: Any) -> None:
        self.rollout._state = value

    @property
    def had_outage(self) -> bool:
        """Whether a model call or a served tool met an outage, even if the harness caught it."""
        return self.failure is not None and is_outage(self.failure)

    def default_max_tokens(self, limit: int | None) -> None:
        """Set the token limit for one turn, unless the run has set one."""
        self.sampling = replace(self.sampling, max_tokens=self.sampling.max_tokens or limit)

    async def chat(
        self,
        messages: str | Iterable[Message | Mapping[str, Any]],
        *,
        tools: Iterable[ToolSpec | Mapping[str, Any]] = (),
    ) -> Message:
        """Get the next assistant message. Messages and tools may be OpenAI-style dicts.

        A conversation that extends an earlier call's continues that branch, from its exact tokens.
        Any other starts a new branch.
        """
        given = [Message("user", messages)] if isinstance(messages, str) else messages
        conversation, specs = tuple(map(read_message, given)), tuple(map(read_tool, tools))
        if not conversation:
            raise ValueError("chat() needs at least one message")
        return (await self.call(conversation, specs, self.next_sampling(), NO_CONTROLS)).reply

    def connect(
        self,
        *,
        max_turns: int = MAX_TURNS,
        max_sampled_tokens: int | None = None,
        max_seconds: float | None = None,
    ) -> AbstractAsyncContextManager[Link]:
        """A `base_url` and an `api_key` for an agent that has its own OpenAI or Anthropic client.

        They work until the `async with` block ends. When a budget runs out, the block is
        cancelled, and the rollout ends and is scored.
        """
        return connect(self, Budget(max_turns, max_sampled_tokens, max_seconds))

    async def call(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec],
        sampling: Sampling,
        controls: Controls,
    ) -> Completion:
        rollout, specs = self.rollout, tuple(tools)
        match = match_history(self._continuable(), messages, specs)
        # Should the call not succeed, this keeps what it was sent.
        rollout.tail = inputs = match.inputs
        known_ids = _ids(rollout, match.parent)
        request = Request(match.known + inputs, specs, sampling, known_ids, len(match.known))
        result = await self._complete(request, controls)
        if isinstance(result, Stopped) and result.tokens is not None:
            self._overrun.append(result.tokens)
        rollout.turns.append(
            Turn(
                match.parent, inputs, result.reply, specs, result.stop, result.usage, result.tokens
            )
        )
        self.follow_last_turn()
        return result

    def _continuable(self) -> list[Turn]:
        """Ids that run on past a stop sequence hold text that the agent never saw."""
        turns = self.rollout.turns
        if not self._overrun:
            return turns
        return [replace(t, reply=_NO_REPLY) if t.tokens in self._overrun else t for t in turns]

    def follow_last_turn(self) -> None:
        self.rollout.tail, self.rollout.status = (), STATUS_AFTER[self.rollout.turns[-1].stop]

    def next_sampling(self) -> Sampling:
        self.calls += 1
        base = self.sampling
        return Sampling(base.max_tokens, base.temperature, base.seed + self.calls)

    async def _complete(self, request: Request, controls: Controls) -> Completion:
        """Outcomes are noted here, since a harness may catch the exception and carry on."""
        try:
            with calling_model():
                if controls is NO_CONTROLS:
                    return await self.model.complete(request)
                return await complete_with(self.model, request, controls)
        except Unsupported:
            raise  # the agent is told, and may ask in another way
        except LimitReached as limit:
            self.rollout.status = limit.status
            raise
        except (Failure, PentagymError) as error:
            # Servers parse the calls in a conversation, and so refuse one that the model broke.
            if isinstance(error, Refusal) and _has_broken_call(self.rollout, request):
                self.failure = self.failure or ModelCrash(str(error))
                raise self.failure from None
            self.failure = error
            raise
        except Exception as error:
            self.failure = ModelFailure(describe(error))
            raise self.failure from error


async def play(harness: Harness, episode: Episode) -> None:
    """Run a harness to its end. Raises if anything but the policy went wrong."""
    try:
        await harness(episode)
    except Exception as error:
        if episode.failure is None:
            episode.rollout.status = _limit_in(error).status
    if episode.failure is not None:
        raise episode.failure
    if not episode.calls:
        raise Failure("The harness ended without calling the model.")
    if not episode.rollout.turns and episode.rollout.status is Status.FINISHED:
        raise Failure("The harness ended before the model had replied to any call.")


def _limit_in(error: Exception) -> LimitReached:
    """Raises any other error, with the causes that show whether it was an outage."""
    # A harness that makes calls in a task group passes their exceptions on in a group.
    if isinstance(error, ExceptionGroup) and (others := error.split(LimitReached)[1]):
        raise others
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, LimitReached):
        raise error
    return error


def _has_broken_call(rollout: Rollout, request: Request) -> bool:
    """Whether the request sends back a tool call of the model's whose arguments are not JSON."""
    sent = {call.arguments for message in request.messages for call in message.tool_calls}
    try:
        for arguments in sent & {call.arguments for call in rollout.tool_calls}:
            jsonio.loads(arguments.encode(errors="replace"))
    except ValueError:
        return True
    return False


def _ids(rollout: Rollout, turn: int | None) -> list[int]:
    ids: list[int] = []
    if turn is not None and rollout.turns[turn].tokens is not None:
        for earlier in rollout.branch(turn):
            assert earlier.tokens is not None  # one model made every turn
            ids += earlier.tokens.prompt_ids
            ids += earlier.tokens.sampled_ids
    return ids
