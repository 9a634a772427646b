"""The handle through which a harness calls the model, and which records each call."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from pentagym.core.chat_completions import read_message, read_tool
from pentagym.core.errors import (
    Failure,
    LimitReached,
    ModelFailure,
    PentagymError,
    describe,
)
from pentagym.core.limits import Limits
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Rollout, Stop, Turn
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling

Harness = Callable[["Episode"], Awaitable[object]]

_STATUS: dict[Stop, Status] = {
    "end": Status.FINISHED,
    "token_limit": Status.OUT_OF_TOKENS,
    "context_limit": Status.OUT_OF_CONTEXT,
}


class Episode:
    """One rollout while it runs. A harness is an async function that takes one."""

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
        self._rollout = rollout
        self._model = model
        self._sampling = sampling
        self._limits = limits
        self._calls = 0
        self._failure: Exception | None = None

    @property
    def task(self) -> Task:
        return self._rollout.task

    @property
    def state(self) -> Any:
        """Anything that the harness wants to hand to the reward, as `rollout.state`."""
        return self._rollout.state

    @state.setter
    def state(self, value: Any) -> None:
        self._rollout._state = value

    async def chat(
        self,
        messages: str | Iterable[Message | Mapping[str, Any]],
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
        rollout = self._rollout
        parent, known = _continued_turn(rollout.turns, conversation, specs)
        # Should the call not succeed, this keeps what it was sent.
        rollout.tail = inputs = conversation[known:]
        result = await self._complete(
            Request(conversation, specs, self._next_sampling(), _ids(rollout, parent), known)
        )
        rollout.tail, rollout.status = (), _STATUS[result.stop]
        rollout.turns.append(
            Turn(parent, inputs, result.reply, specs, result.stop, result.usage, result.tokens)
        )
        return result.reply

    def _next_sampling(self) -> Sampling:
        self._calls += 1
        base = self._sampling
        return Sampling(base.max_tokens, base.temperature, base.seed + self._calls)

    async def _complete(self, request: Request) -> Completion:
        """Outcomes are noted here, since a harness may catch the exception and carry on."""
        try:
            return await self._model.complete(request)
        except LimitReached as limit:
            self._rollout.status = limit.status
            raise
        except (Failure, PentagymError) as error:
            self._failure = error
            raise
        except Exception as error:
            self._failure = ModelFailure(describe(error))
            raise self._failure from error


async def play(harness: Harness, episode: Episode) -> None:
    """Run a harness to its end. Raises if anything but the policy went wrong."""
    try:
        await harness(episode)
    except Exception as error:
        # A harness that makes calls in a task group passes their exceptions on in a group.
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if not isinstance(error, LimitReached):
            raise episode._failure or error from None
        episode._rollout.status = error.status
    if episode._failure is not None:
        raise episode._failure
    if not episode._calls:
        raise Failure("The harness ended without calling the model.")


def _continued_turn(
    turns: list[Turn], conversation: tuple[Message, ...], tools: tuple[ToolSpec, ...]
) -> tuple[int | None, int]:
    """The turn that covers most of the conversation, and how many messages it covers."""
    covered: dict[int | None, int] = {None: 0}
    best = None
    for index, turn in enumerate(turns):
        if (start := covered.get(turn.parent)) is None or turn.tools != tools:
            continue
        end = start + len(turn.inputs) + 1
        if conversation[start:end] == (*turn.inputs, turn.reply):
            covered[index] = end
            best = index if end >= covered[best] else best
    return best, covered[best]


def _ids(rollout: Rollout, turn: int | None) -> list[int]:
    ids: list[int] = []
    if turn is not None and rollout.turns[turn].tokens is not None:
        for earlier in rollout.branch(turn):
            assert earlier.tokens is not None  # one model made every turn
            ids += earlier.tokens.prompt_ids
            ids += earlier.tokens.sampled_ids
    return ids
