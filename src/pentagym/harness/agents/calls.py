"""The model that an outside agent reaches through the gateway: an episode, under a budget."""

import asyncio
import contextvars
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.errors import InputError, LimitReached
from pentagym.core.settings import check_count, check_positive
from pentagym.core.status import Status
from pentagym.models import controls as steering
from pentagym.models.protocols import Completion, Request, Sampling
from pentagym.system.clock import TimeLimit

if TYPE_CHECKING:
    from pentagym.harness.episode import Episode

MAX_TURNS = 50

# An agent that asks more often than any client retries is waiting for a different reply.
_MAX_REPLAYS = 3


@dataclass(frozen=True, slots=True)
class Budget:
    """For a whole rollout, over all its branches."""

    max_turns: int = MAX_TURNS
    max_sampled_tokens: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        check_turns(self.max_turns)
        check_count(max_sampled_tokens=self.max_sampled_tokens)
        check_positive(max_seconds=self.max_seconds)


def check_turns(max_turns: int | None) -> None:
    if max_turns is None:
        raise InputError("max_turns must be a whole number, not None: every rollout has to end.")
    check_count(max_turns=max_turns)


@dataclass(slots=True)
class _Call:
    task: asyncio.Task[Completion]
    replays: int = 0

    def serves_again(self) -> bool:
        if not self.task.done():
            return True
        self.replays += 1
        return self.replays <= _MAX_REPLAYS and not self.task.exception()


class AgentCalls:
    """Calls `stop` once the agent should be ended: its budget is spent, or the model failed."""

    def __init__(
        self, episode: "Episode", budget: Budget, clock: TimeLimit | None, stop: Callable[[], None]
    ) -> None:
        self.spent: Status | None = None
        """Which budget a request was refused for."""
        self.unanswered: Request | None = None
        """The latest request, if it was over a budget or the model's context."""
        self.refusal: Exception | None = None
        """The latest thing that the agent asked for and the model cannot do."""
        self.lost: list[tuple[Request, str]] = []
        """Requests that got no reply through no fault of the policy's, and what became of each."""
        self.latest: Request | None = None
        self.unread: str | None = None
        """Why the latest request never got past the gateway, if it did not."""
        self._episode, self._clock, self._stop = episode, clock, stop
        self._turns_left, self._tokens_left = budget.max_turns, budget.max_sampled_tokens
        # Calls made side by side would each be allowed all the tokens that are left.
        self._one_at_a_time = nullcontext() if self._tokens_left is None else asyncio.Lock()
        # With the rollout's time limits in it, which must stand still while a call is queued.
        self._context = contextvars.copy_context()
        self._calls: dict[bytes, _Call] = {}
        self._under_way: set[asyncio.Task[Any]] = set()

    def describe(self) -> dict[str, str]:
        return self._episode.model.describe()

    def note_unread(self, reason: str) -> None:
        self.unread = reason

    async def count_tokens(self, request: Request) -> int:
        return await steering.count_tokens(self._episode.model, request)

    async def complete(self, request: Request) -> Completion:
        return await self.complete_with(request, NO_CONTROLS)

    async def complete_with(self, request: Request, controls: Controls) -> Completion:
        """The same request again is taken for a retry, and gets the first one's reply."""
        self.unread = None
        digest = hashlib.sha256(repr((request, controls)).encode()).digest()
        if (call := self._calls.get(digest)) is None or not call.serves_again():
            work = self._answer(request, controls)
            call = _Call(asyncio.create_task(work, context=self._context.copy()))
            self._calls[digest] = call
        return await asyncio.shield(call.task)

    async def close(self) -> None:
        """After this, no call can add a turn."""
        tasks = [call.task for call in self._calls.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, request: Request, controls: Controls) -> Completion:
        if self._episode.sampling.temperature is not None and controls.top_p is not None:
            controls = replace(controls, top_p=None)
        # Recorded as the model saw it, or later turns would continue ids that name no tools.
        if controls.tool_choice == "none" and not hasattr(self._episode.model, "complete_with"):
            request = replace(request, tools=())
        self.latest = request
        async with self._one_at_a_time:
            await self._take_turn(request)
            try:
                with self._waiting_for(request):
                    result = await self._episode.call(
                        request.messages, request.tools, self._sampling(request.sampling), controls
                    )
            except LimitReached:
                # The agent may yet shorten its history, but not try for ever: this was a turn.
                self.unanswered = request
                raise
            except steering.Unsupported as refusal:
                self.refusal = refusal
                self.lost.append((request, f"with its request refused: {refusal}"))
                self._turns_left += 1
                raise
            except Exception:
                self._stop()
                raise
            self.unanswered = self.unanswered if self.spent else None
            if self._tokens_left is not None:
                self._tokens_left -= _sampled(result)
            return result

    @contextmanager
    def _waiting_for(self, request: Request) -> Iterator[None]:
        """A slow server is not the policy's doing. The rollout's own time limit still runs."""
        if self._clock is not None:
            self._clock.pause()
        try:
            yield
        except asyncio.CancelledError:
            self.lost.append((request, "before the model had answered its last call"))
            raise
        finally:
            if self._clock is not None:
                self._clock.resume()

    async def _take_turn(self, request: Request) -> None:
        # Ending the agent now would throw away turns that were within its budget.
        while self._turns_left < 1 and self._under_way:
            await asyncio.wait(self._under_way)
        no_tokens = self._tokens_left is not None and self._tokens_left < 1
        if self.spent is None and (no_tokens or self._turns_left < 1):
            self.spent = Status.OUT_OF_TOKENS if no_tokens else Status.OUT_OF_TURNS
            self.unanswered = request
            self._stop()
        if self.spent is not None:
            raise LimitReached(self.spent)
        self._turns_left -= 1
        if call := asyncio.current_task():
            self._under_way.add(call)
            call.add_done_callback(self._under_way.discard)

    def _sampling(self, asked: Sampling) -> Sampling:
        """The run's settings come first. The agent may lower the limit, and fill in the rest."""
        run = self._episode.next_sampling()
        limits = [limit for limit in (run.max_tokens, asked.max_tokens, self._tokens_left) if limit]
        temperature = asked.temperature if run.temperature is None else run.temperature
        return Sampling(min(limits, default=None), temperature, run.seed)


def _sampled(result: Completion) -> int:
    usage = result.usage
    return usage.completion_tokens if usage else steering.estimate_message(result.reply)
