"""The model that an outside agent reaches through the gateway: an episode, under a budget."""

import asyncio
import contextvars
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from pentagym.core.errors import LimitReached
from pentagym.core.messages import Message
from pentagym.core.status import Status
from pentagym.harness.episode import Budget, Episode
from pentagym.models.controls import Unsupported
from pentagym.models.protocols import ChatModel, Completion, Request, estimate_message
from pentagym.system.clock import TimeLimit

# An agent that repeats a request more often than any client retries wants a different reply.
_MAX_REPLAYS = 3


class AgentCalls(ChatModel):
    """Calls `stop` once the agent should be ended: its budget is spent, or the model failed."""

    def __init__(
        self,
        episode: Episode,
        budget: Budget,
        clock: TimeLimit | None,
        stop: Callable[[], None],
        tool_prefix: str = "",
    ) -> None:
        self.spent: Status | None = None
        """The budget that ran out, if a request was refused for that."""
        self.unanswered: Request | None = None
        """The latest request, if it was over a budget or the model's context."""
        self.refusal: Exception | None = None
        """The latest control that the agent requested and the model does not support."""
        self.lost: list[tuple[Request, str]] = []
        """Requests that got no reply for a reason other than the policy, with that reason."""
        self.latest: Request | None = None
        self.unread: str | None = None
        """Why the gateway could not parse the latest request, if it could not."""
        self._tool_prefix = tool_prefix
        self._episode, self._clock, self._stop = episode, clock, stop
        self._turns_left, self._tokens_left = budget.max_turns, budget.max_sampled_tokens
        # Concurrent calls would each be allowed all the tokens that are left.
        self._one_at_a_time = nullcontext() if self._tokens_left is None else asyncio.Lock()
        # It holds the rollout's time limits, which must be paused while a call is queued.
        self._context = contextvars.copy_context()
        self._calls: dict[bytes, _Call] = {}
        self._in_flight: set[asyncio.Task[Any]] = set()

    @property
    def native_controls(self) -> bool:
        return self._episode.model.native_controls

    def describe(self) -> dict[str, str]:
        return self._episode.model.describe()

    def note_unread(self, reason: str) -> None:
        self.unread = reason

    async def count_tokens(self, request: Request) -> int:
        return await self._episode.model.count_tokens(request)

    async def complete(self, request: Request) -> Completion:
        """Strip the prefix that the agent puts on the names of our MCP server's tools.

        A reward that looks at calls knows only the environment's names, and so should the trained
        model. An environment's tool hides the agent's own of the same name.
        """
        if not (prefix := self._tool_prefix):
            return await self._complete_once(request)
        ours = {t.name: t.name[len(prefix) :] for t in request.tools if t.name.startswith(prefix)}
        theirs = {short: name for name, short in ours.items()}
        tools = [
            replace(t, name=ours.get(t.name, t.name)) for t in request.tools if t.name not in theirs
        ]
        messages = [_renamed(message, ours) for message in request.messages]
        result = await self._complete_once(replace(request, messages=messages, tools=tools))
        return replace(result, reply=_renamed(result.reply, theirs))

    async def close(self) -> None:
        """After this, no call can add a turn."""
        tasks = [call.task for call in self._calls.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _complete_once(self, request: Request) -> Completion:
        """A repeated request is taken for a retry, and gets the first one's reply."""
        self.unread = None
        digest = hashlib.sha256(repr(request).encode()).digest()
        if (call := self._calls.get(digest)) is None or not call.can_replay():
            call = _Call(asyncio.create_task(self._answer(request), context=self._context.copy()))
            self._calls[digest] = call
        return await asyncio.shield(call.task)

    async def _answer(self, request: Request) -> Completion:
        # Recorded as the model saw it, or later turns would continue ids that name no tools.
        if request.controls.tool_choice == "none" and not self.native_controls:
            request = replace(request, tools=())
        self.latest = request
        async with self._one_at_a_time:
            await self._take_turn(request)
            limits = filter(None, (request.sampling.max_tokens, self._tokens_left))
            sampling = replace(request.sampling, max_tokens=min(limits, default=None))
            try:
                with self._waiting_for(request):
                    result = await self._episode.call(
                        request.messages, request.tools, sampling, request.controls
                    )
            except LimitReached:
                # The agent may yet shorten its history, but not try for ever: this was a turn.
                self.unanswered = request
                raise
            except Unsupported as refusal:
                self.refusal = refusal
                self.lost.append((request, f"with its request refused: {refusal}"))
                self._turns_left += 1
                raise
            except Exception:
                self._stop()
                raise
            self.unanswered = self.unanswered if self.spent else None
            if self._tokens_left is not None:
                self._tokens_left -= _sampled_tokens(result)
            return result

    @contextmanager
    def _waiting_for(self, request: Request) -> Iterator[None]:
        """Pause `max_seconds`: the policy is not to blame for a slow server. Other limits run."""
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
        while self._turns_left < 1 and self._in_flight:
            await asyncio.wait(self._in_flight)
        no_tokens = self._tokens_left is not None and self._tokens_left < 1
        if self.spent is None and (no_tokens or self._turns_left < 1):
            self.spent = Status.OUT_OF_TOKENS if no_tokens else Status.OUT_OF_TURNS
            self.unanswered = request
            self._stop()
        if self.spent is not None:
            raise LimitReached(self.spent)
        self._turns_left -= 1
        if call := asyncio.current_task():
            self._in_flight.add(call)
            call.add_done_callback(self._in_flight.discard)


@dataclass(slots=True)
class _Call:
    task: asyncio.Task[Completion]
    replays: int = 0

    def can_replay(self) -> bool:
        if not self.task.done():
            return True
        self.replays += 1
        return self.replays <= _MAX_REPLAYS and not self.task.exception()


def _renamed(message: Message, names: Mapping[str, str]) -> Message:
    calls = tuple(replace(c, name=names.get(c.name, c.name)) for c in message.tool_calls)
    return replace(message, tool_calls=calls)


def _sampled_tokens(result: Completion) -> int:
    usage = result.usage
    return usage.completion_tokens if usage else estimate_message(result.reply)
