"""`Episode`: the handle through which a harness calls the model, and which records each call."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pentagym.core import jsonio
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.dialects.chat import read_tool
from pentagym.core.errors import (
    Failure,
    InputError,
    LimitReached,
    ModelCrash,
    ModelFailure,
    PentagymError,
    describe,
    is_outage,
)
from pentagym.core.history import STATUS_AFTER, match_history
from pentagym.core.messages import Message, Part, ToolSpec
from pentagym.core.rollout import Rollout, Tokens, Turn
from pentagym.core.settings import Limits, check_count, check_positive
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.side_models import SideCallRefused, call_side_model
from pentagym.harness.system_prompt import SystemOverride, nothing_to_replace
from pentagym.models.controls import Unsupported
from pentagym.models.endpoint.transport import Refusal
from pentagym.models.open import SideModel
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling
from pentagym.models.scripted import ScriptedModel
from pentagym.system.clock import calling_model

Harness = Callable[["Episode"], Awaitable[object]]
Connector = Callable[["Episode", "Budget"], AbstractAsyncContextManager["Link"]]
"""Serves an episode's model over HTTP. The runner passes `agents.link.connect`."""

MAX_TURNS = 50
"""The default budget of an outside agent."""

_NO_REPLY = Message("none")
_SIDE_TOKENS = 1024

Messages = str | Iterable[Message | Mapping[str, Any]] | Iterable[Part]


class Episode:
    """One rollout while it runs. A harness is an async function that is given one.

    `task`, `state`, `resources`, `chat`, `ask`, `end` and `connect` are public. The other members
    are for Pentagym's own harnesses, and may change.
    """

    def __init__(
        self,
        rollout: Rollout,
        model: ChatModel,
        sampling: Sampling,
        limits: Limits,
        connector: Connector,
        *,
        system: str | None = None,
        calls_side_models: bool = True,
    ) -> None:
        self.rollout = rollout
        self.model = model
        self.sampling = sampling
        self.limits = limits
        self.calls = 0
        """The number of model calls begun."""
        self.failure: Exception | None = None
        """An error that fails the rollout, even if the harness catches it and continues."""
        self.refused_media: Unsupported | None = None
        """If the harness does not catch it, it is an outage: the model never saw its input."""
        self.system = None if system is None else SystemOverride(system)
        self.calls_side_models = calls_side_models
        self._connector = connector
        self._resources: AsyncExitStack | None = None
        self._overrun: list[Tokens] = []

    @property
    def resources(self) -> AsyncExitStack:
        """What is entered on this stack is released once the reward has been computed."""
        self._resources = self._resources or AsyncExitStack()
        return self._resources

    @property
    def has_resources(self) -> bool:
        return self._resources is not None

    @property
    def task(self) -> Task:
        return self.rollout.task

    @property
    def state(self) -> Any:
        """Anything that the harness wants to hand to the reward, as `rollout.state`."""
        return self.rollout.state

    @state.setter
    def state(self, value: Any) -> None:
        self.rollout.state = value

    @property
    def had_outage(self) -> bool:
        """Whether a model call or a served tool met an outage, even if the harness caught it."""
        return self.failure is not None and is_outage(self.failure)

    def default_max_tokens(self, limit: int | None) -> None:
        """Set the token limit for one turn, unless the run has set one."""
        self.sampling = replace(self.sampling, max_tokens=self.sampling.max_tokens or limit)

    async def chat(
        self,
        messages: Messages,
        *,
        tools: Iterable[ToolSpec | Mapping[str, Any]] = (),
    ) -> Message:
        """Get the next assistant message. Messages and tools may be OpenAI-style dicts.

        Text, or a list of texts and images, is one user message.

        A conversation that extends an earlier call's continues that branch, from its exact tokens.
        Any other starts a new branch.
        """
        return (await self.call(_read(messages, "chat"), tuple(map(read_tool, tools)))).reply

    async def ask(
        self,
        model: str | Path | ChatModel,
        messages: Messages,
        *,
        max_tokens: int = _SIDE_TOKENS,
        temperature: float | None = 0.0,
    ) -> str:
        """Get a reply from a model other than the policy: a chat model, or a local model's name.

        It is not a turn, and is never trained on. Its tokens count in `rollout.side_usage`. If it
        fails or is cut off, that is an outage.
        """
        side = SideModel(model, max_tokens, temperature)
        completion = await self.call_side(side, _read(messages, "ask"), "the side model")
        if completion.stop != "end":
            raise Failure(f"The side model was cut off (max_tokens={max_tokens}).")
        return completion.reply.content

    def end(self, messages: Messages = (), *, out_of_turns: bool = False) -> None:
        """Record how the rollout ended, just before the harness returns.

        `messages` are those after the last reply, such as a last tool result.
        """
        self.rollout.tail = _read(messages, "end") if messages else ()
        if out_of_turns:
            self.rollout.status = Status.OUT_OF_TURNS

    def connect(
        self,
        *,
        max_turns: int = MAX_TURNS,
        max_sampled_tokens: int | None = None,
        max_seconds: float | None = None,
    ) -> AbstractAsyncContextManager["Link"]:
        """A `base_url` and an `api_key` for an agent that has its own OpenAI or Anthropic client.

        They work until the `async with` block ends. When a budget runs out, the block is
        cancelled, and the rollout ends and is scored.
        """
        return self._connector(self, Budget(max_turns, max_sampled_tokens, max_seconds))

    async def call(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec],
        requested: Sampling | None = None,
        controls: Controls = NO_CONTROLS,
    ) -> Completion:
        """Call the model and record the turn. Unlike `chat`, this does not validate its input.

        The run's sampling settings come first. `requested` may lower the token limit. Its
        temperature, and the `top_p` of `controls`, apply only if the run has set no temperature.
        """
        rollout, specs, sampling = self.rollout, tuple(tools), self._next_sampling(requested)
        if controls.top_p is not None and self.sampling.temperature is not None:
            controls = replace(controls, top_p=None)
        parent, known, inputs = match_history(self._continuable(), self.as_sent(messages), specs)
        rollout.tail = inputs  # so that a failed call's inputs are kept
        ids = _branch_ids(rollout, parent)
        result = await self._complete(
            Request(known + inputs, specs, sampling, ids, len(known), controls)
        )
        if result.stop_sequence is not None and result.tokens is not None:
            self._overrun.append(result.tokens)
        turn = Turn(parent, inputs, result.reply, specs, result.stop, result.usage, result.tokens)
        if result.small or (result.model and result.model != self.model.describe()["model"]):
            turn = replace(turn, model=result.model, distilled=result.small)  # one of a router's
        rollout.turns.append(turn)
        self.follow_last_turn()
        return result

    async def call_side(self, side: SideModel, messages: Sequence[Message], who: str) -> Completion:
        """`ask`, without its checks. `who` names the model in errors."""
        if not self.calls_side_models and not isinstance(side.model, ScriptedModel):
            self.failure = SideCallRefused(who)
            raise self.failure
        seed = self.sampling.seed + len(messages)
        return await call_side_model(side, messages, seed, self.rollout.side_usage, who)

    def as_sent(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The conversation as the model gets it: with the prompt of `--system`, if one is given."""
        try:
            return messages if self.system is None else self.system.apply(messages)
        except InputError as error:
            self.failure = error
            raise

    def follow_last_turn(self) -> None:
        """Clear the rollout's tail, and set its status from why the last reply stopped."""
        self.rollout.tail, self.rollout.status = (), STATUS_AFTER[self.rollout.turns[-1].stop]

    def _continuable(self) -> list[Turn]:
        """Hide turns whose ids run on past a stop sequence: the agent never saw that text."""
        turns = self.rollout.turns
        if not self._overrun:
            return turns
        return [replace(t, reply=_NO_REPLY) if t.tokens in self._overrun else t for t in turns]

    def _next_sampling(self, requested: Sampling | None) -> Sampling:
        self.calls += 1
        limit, temperature = self.sampling.max_tokens, self.sampling.temperature
        if requested is not None:
            limit = min(filter(None, (limit, requested.max_tokens)), default=None)
            temperature = requested.temperature if temperature is None else temperature
        return Sampling(limit, temperature, self.sampling.seed + self.calls)

    async def _complete(self, request: Request) -> Completion:
        """Errors are recorded here, since a harness may catch the exception and continue."""
        try:
            with calling_model():
                return await self.model.complete(request)
        except Unsupported as refusal:
            if any(message.media for message in request.messages[request.known_messages :]):
                self.refused_media = refusal
            raise  # the agent is told, and may send a different request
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


@dataclass(frozen=True, slots=True)
class Budget:
    """An outside agent's limits, for a whole rollout and over all its branches."""

    max_turns: int = MAX_TURNS
    max_sampled_tokens: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        check_turns(self.max_turns)
        check_count(max_sampled_tokens=self.max_sampled_tokens)
        check_positive(max_seconds=self.max_seconds)


@dataclass(slots=True)
class Link:
    """Where an outside agent reaches the episode's model."""

    anthropic_base_url: str
    api_key: str = field(repr=False)
    output: object = ""
    """Set it to what the agent returned, so that its answer is told from its other requests."""

    @property
    def base_url(self) -> str:
        """For OpenAI's clients."""
        return f"{self.anthropic_base_url}/v1"


def check_turns(max_turns: int | None) -> None:
    if max_turns is None:
        raise InputError("max_turns must be a whole number, not None: every rollout has to end.")
    check_count(max_turns=max_turns)


async def run_harness(harness: Harness, episode: Episode) -> None:
    """Run a harness to its end. Raises if anything but the policy went wrong."""
    try:
        await harness(episode)
    except Exception as error:
        if error is episode.refused_media:
            raise episode.failure or ModelFailure(str(error)) from None
        if episode.failure is None:
            episode.rollout.status = _limit_in(error).status
    if episode.failure is not None:
        raise episode.failure
    if not episode.calls:
        raise Failure("The harness ended without calling the model.")
    if not episode.rollout.turns and episode.rollout.status is Status.FINISHED:
        raise Failure("The harness ended before the model had replied to any call.")
    if episode.system is not None and not episode.system.replaced:
        raise nothing_to_replace(episode.task)


def _read(messages: Messages, method: str) -> tuple[Message, ...]:
    prompt: Any = messages if isinstance(messages, str) else [*messages]
    if not (conversation := tuple(Task(prompt).messages)):
        raise ValueError(f"{method}() needs at least one message")
    return conversation


def _limit_in(error: Exception) -> LimitReached:
    """The limit that ended a harness. Other errors are raised, with their causes intact."""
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


def _branch_ids(rollout: Rollout, turn: int | None) -> list[int]:
    ids: list[int] = []
    if turn is not None and rollout.turns[turn].tokens is not None:
        for earlier in rollout.branch(turn):
            assert earlier.tokens is not None  # one model made every turn
            ids += earlier.tokens.prompt_ids
            ids += earlier.tokens.sampled_ids
    return ids
