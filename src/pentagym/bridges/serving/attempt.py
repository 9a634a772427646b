"""A rollout in which a client takes the model's place.

It goes through the same runner as any other, so the harness, limits and reward work as in `eval`.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from operator import attrgetter

from pentagym.bridges.crashes import Crashes
from pentagym.core.errors import PentagymError
from pentagym.core.media import KINDS
from pentagym.core.messages import Message, ToolSpec, join_texts
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.models.controls import emulate_controls
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling
from pentagym.rollout.collect import run_on_copies
from pentagym.rollout.runner import Runner
from pentagym.system.clock import queued

REPLY = ToolSpec(
    "pentagym_reply",
    "Send your reply to the task's user, such as your final answer. You get their next message, "
    "or your reward if the task is over.",
    {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
)
"""For protocols in which a client can only call tools."""
# The cause goes only to the server's own output, since it may quote the expected answer.
FAILED = "The attempt failed on the server, and has no reward. The server's output says why."


class Attempt:
    """A running rollout. Clients may see only its messages, tools and reward, not the answer."""

    def __init__(
        self,
        env: Environment,
        task: Task,
        limits: Limits,
        on_end: Callable[[Rollout], None],
        crashes: Crashes,
    ) -> None:
        self._crashes = crashes
        self.rollout = Rollout(task)
        self.opening: Sequence[Message] = ()
        self.tools: Sequence[ToolSpec] = ()
        self._model = _ClientModel()
        self._stepping = asyncio.Lock()
        runner = Runner(env.harness, env.reward, self._model, Sampling(), limits)
        self._running = asyncio.create_task(self._run(runner, on_end), context=Context())
        self._running.add_done_callback(lambda _: self._model.changed.set())

    @property
    def done(self) -> bool:
        return self._running.done()

    @property
    def reward(self) -> float | None:
        """The client's reward: the floor after a crash, and None after an outage."""
        return self._crashes.reward(self.rollout)

    async def next_request(self) -> Request | None:
        """Wait until the harness asks for a reply. None if the rollout has ended instead."""
        while not self.done:
            if (request := self._model.request()) is not None:
                self.opening, self.tools = self.opening or tuple(request.messages), request.tools
                return request
            self._model.changed.clear()
            await self._model.changed.wait()
        return None

    async def step(self, reply: Message) -> Sequence[Message] | None:
        """Give the harness a reply, and return the messages that follow. None if it had ended."""
        async with self._stepping:
            if await self.next_request() is None:
                return None
            self._model.answer(reply)
            request = await self.next_request()
        return self.rollout.tail if request is None else request.messages[request.known_messages :]

    async def close(self) -> None:
        """Cancel the rollout if it is unfinished. It then gets no reward."""
        if not self._running.cancelling() and self._running.cancel():
            self.rollout.status, self.rollout.score = Status.HARNESS_FAILED, None
        await asyncio.wait([self._running])

    async def _run(self, runner: Runner, on_end: Callable[[Rollout], None]) -> None:
        try:
            await run_on_copies(runner, [self.rollout])
        except PentagymError as error:  # it would stop a run, but other clients can go on
            self.rollout.status, self.rollout.error = Status.HARNESS_FAILED, str(error)
            self.rollout.score = None
        on_end(self.rollout)


class _ClientModel(ChatModel):
    """A chat model whose replies come from the client."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._pending: deque[tuple[Request, asyncio.Future[Message]]] = deque()

    def describe(self) -> dict[str, str]:
        return {"model": "client"}

    async def complete(self, request: Request) -> Completion:
        return await emulate_controls(request, self._wait_for_reply, media=KINDS, remote=True)

    async def _wait_for_reply(self, request: Request) -> Completion:
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._pending.append((request, reply))
        self.changed.set()
        with queued():  # a client's thinking is bounded by the idle timeout instead
            return Completion(await reply, model="client")

    async def close(self) -> None:
        """There is nothing to release."""

    def request(self) -> Request | None:
        while self._pending and self._pending[0][1].done():
            self._pending.popleft()
        return self._pending[0][0] if self._pending else None

    def answer(self, reply: Message) -> None:
        self._pending.popleft()[1].set_result(reply)


def has_wrong_arguments(result: str, tool: str) -> bool:
    """Whether this is a harness's refusal of a call's arguments, which protocols mark."""
    return result.startswith(f"Error: wrong arguments for {tool}: ")


def transcript(
    messages: Sequence[Message], read: Callable[[Message], str] = attrgetter("content")
) -> str:
    """Only the text, unless `read` is `as_text`."""
    if len(messages) == 1 and messages[0].role in ("user", "tool"):
        return read(messages[0])
    lines = (
        [f"[{m.role}]", read(m), *(f"{c.name}({c.arguments})" for c in m.tool_calls)]
        for m in messages
    )
    return join_texts([join_texts(each, "\n") for each in lines], "\n\n")
