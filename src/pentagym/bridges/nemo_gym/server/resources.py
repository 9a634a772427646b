"""Gym's resources server: the client runs the loop, and we hold the tools, state and reward."""

import asyncio
import logging
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from pentagym.bridges.nemo_gym.server import rows
from pentagym.bridges.nemo_gym.server.rows import Catalog, plain_loop
from pentagym.bridges.serving.attempt import FAILED, Attempt
from pentagym.bridges.serving.sessions import Session, Sessions
from pentagym.bridges.tasks import KEY
from pentagym.core.dialects import base, responses
from pentagym.core.dialects.base import Json
from pentagym.core.errors import LimitReached, RunError
from pentagym.core.messages import Message, ToolCall, ToolSpec, from_text
from pentagym.core.rollout import Turn
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.environment import mixture
from pentagym.environment.environment import Environment
from pentagym.harness.episode import Episode
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.tools import Done
from pentagym.reward.scoring import score
from pentagym.tasks.rows import NEMO_GYM_REQUEST

LOST = "The session has expired, or has been verified already."
_POLL_SECONDS = 0.05
_FULL = "Every session is taken. New ones wait until one is verified, or passes --idle-timeout."


@dataclass(frozen=True, slots=True)
class _Transcript(Message):
    """The client's final message: the conversation after the prompt, as the model saw it."""

    messages: tuple[Message, ...] = ()
    cut_off: bool = False


class Resources:
    """The handlers of /seed_session, the tools and /verify. A cookie is `SESSION_ID.TASK_KEY`."""

    def __init__(self, served: Sessions, catalog: Catalog) -> None:
        env = _relayed(served.env)
        self._sessions = Sessions(env, (), served.limits, served.idle_timeout, served.on_end)
        self._catalog = catalog
        self._warned = False

    async def seed(self, row: Json) -> str:
        session = await self._open(self._catalog.task(row))
        with self._sessions.in_use(session):
            await session.attempt()  # should this fail, /verify says so with a mask
        return f"{session.id}.{row[KEY]}"

    async def tools(self, cookie: str) -> list[str] | None:
        """The names of the session's tools, or None if there is no such session."""
        if (session := self._find(cookie)) is None:
            return None
        return [tool.name for tool in (await session.attempt()).tools]

    async def call(self, cookie: str, name: str, arguments: str) -> str:
        if (session := self._find(cookie)) is None:
            raise RunError(LOST)
        with self._sessions.in_use(session):
            return await _call(await session.attempt(), ToolCall("call", name, arguments))

    async def verify(self, row: Json, cookie: str | None) -> Json:
        task = self._catalog.task(row)
        _, response = (base.required(row, n, dict) for n in (NEMO_GYM_REQUEST, "response"))
        transcript = _read_transcript(response)
        if cookie is not None and cookie.partition(".")[2] != row[KEY]:
            raise ValueError(f"{KEY} is not that of the row that seeded this session")
        if (session := await self._open(task) if cookie is None else self._find(cookie)) is None:
            return rows.masked(row, "session_lost", LOST)
        try:
            with self._sessions.in_use(session):
                attempt = await session.attempt()
                if cookie is None:  # the tool calls have not been run on this state yet
                    await _replay(attempt, transcript)
                await attempt.step(transcript)
        finally:
            self._sessions.end(session)
        return rows.result(attempt.rollout, attempt.reward, row, response)

    async def tools_of(self, loop: ToolLoop, task: Task) -> tuple[ToolSpec, ...]:
        """A tool source, such as an MCP server, lists its tools only within a rollout."""
        if not loop.tools.sources:
            return loop.tools.toolbox.specs
        attempt = await (session := self._sessions.open(task)).attempt()
        self._sessions.end(session)
        if not attempt.opening:
            raise RunError(f"Cannot list the environment's tools: {attempt.rollout.error}")
        return tuple(attempt.tools)

    async def close(self) -> None:
        await self._sessions.close()

    def _find(self, cookie: str) -> Session | None:
        return self._sessions.find(cookie.partition(".")[0])

    async def _open(self, task: Task) -> Session:
        if plain_loop(self._catalog.part(task)) is None:
            raise ValueError(
                f"the task that {KEY} names has a harness of its own, tools by task or a simulated "
                "user, which Gym's agent cannot stand in for. Send the row to /run"
            )
        if self._sessions.full and not self._warned:
            self._warned = True
            logging.getLogger("pentagym").warning(_FULL)
        while self._sessions.full:  # Gym would take a refusal as the end of its whole run
            await asyncio.sleep(_POLL_SECONDS)
        return self._sessions.open(task)


def _relayed(env: Environment) -> Environment:
    """A copy whose harness relays the client's calls. Only the original needs to be closed."""
    other = copy(env)
    other.reward = partial(score, env.reward)
    if env.parts:
        other.harness = mixture.MixedHarness({name: _relayed(p) for name, p in env.parts.items()})
    else:
        other.harness = partial(_relay, plain_loop(env))
    return other


async def _relay(loop: ToolLoop | None, episode: Episode) -> None:
    """Run the calls as they come. The turns are known only at the end, from the transcript.

    Until then we miss the model's text, which calls shared a turn, and those too broken to send.
    """
    assert loop is not None
    toolbox, opening = await loop.tools.open(episode), loop.opening(episode.task)
    messages = opening
    while not isinstance(reply := await episode.chat(messages, tools=toolbox.specs), _Transcript):
        (call,) = reply.tool_calls
        text = await toolbox.run(episode, call.name, call.arguments)
        messages = [*messages, reply, from_text("tool", text, call.id)]
        if isinstance(text, Done):
            episode.end(messages[-1:])
            return
    rollout, whole = episode.rollout, (*opening, *reply.messages)
    ends = [n for n, m in enumerate(whole, 1) if m.role == "assistant" and n > len(opening)]
    rollout.turns = [
        Turn(n - 1 if n else None, whole[start : end - 1], whole[end - 1], toolbox.specs)
        for n, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    ]
    rollout.tail = whole[ends[-1] :] if ends else whole
    if reply.cut_off and ends:
        rollout.turns[-1] = replace(rollout.turns[-1], stop="token_limit")
        raise LimitReached(Status.OUT_OF_TOKENS)
    if rollout.tail:
        raise LimitReached(Status.OUT_OF_TURNS if ends else Status.OUT_OF_CONTEXT)


async def _call(attempt: Attempt, call: ToolCall) -> str:
    following = await attempt.step(Message("assistant", tool_calls=(call,)))
    if attempt.done and attempt.rollout.settled:
        return "Error: this task is over."  # a tool ended it
    if not following or attempt.done:
        raise RunError(FAILED)
    if following[-1].media:
        raise RunError(f"{call.name} returned media, but Gym's agent takes only text. Use /run.")
    return following[-1].content


async def _replay(attempt: Attempt, transcript: _Transcript) -> None:
    """A client need not send the results. The calls of a reply that was cut off never ran."""
    for message in transcript.messages[: -1 if transcript.cut_off else None]:
        for call in message.tool_calls:
            await attempt.step(Message("assistant", tool_calls=(call,)))


def _read_transcript(response: Json) -> _Transcript:
    try:
        messages = responses.read_items(base.required(response, "output", list))
    except ValueError as error:
        raise ValueError(f"response.output cannot be read: {error}") from None
    cut_off = bool(response.get("incomplete_details"))
    return _Transcript("assistant", messages=tuple(messages), cut_off=cut_off)
