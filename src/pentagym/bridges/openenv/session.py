"""One OpenEnv client's session with a served environment: reset, step and list the tools."""

from secrets import token_hex

from pentagym.bridges.crashes import CRASHED
from pentagym.bridges.serving.attempt import FAILED, REPLY, Attempt, has_wrong_arguments, transcript
from pentagym.bridges.serving.sessions import Sessions
from pentagym.core import jsonio
from pentagym.core.dialects.base import Json, new_id, optional, required
from pentagym.core.dialects.chat import write_message
from pentagym.core.media import Media
from pentagym.core.messages import Message, ToolCall, ToolSpec, unsupported_media
from pentagym.core.task import Task


class Refused(Exception):
    """The request is well formed, but cannot be carried out. A malformed one is a ValueError."""


class EnvSession:
    def __init__(self, sessions: Sessions) -> None:
        self.session = sessions.open()
        self._sessions = sessions
        self._attempt: Attempt | None = None
        self._episode_id: str | None = None

    async def reset(self, arguments: Json) -> Json:
        _check_fields(arguments, "task_id", "index", "seed", "split", "episode_id")
        episode_id = optional(arguments, "episode_id", str) or token_hex(16)
        self._attempt = attempt = await self.session.restart(
            _chosen_task(self._sessions, arguments)
        )
        self._episode_id = episode_id
        _tools_of(attempt)
        return _result({"messages": [write_message(message) for message in attempt.opening]})

    async def step(self, action: Json) -> Json:
        if action.get("type") == "list_tools":
            _check_fields(action, "type", "metadata")
            return _result({"tools": await self.tools("input_schema")})
        if action.get("type", "call_tool") != "call_tool":
            raise ValueError("type must be call_tool or list_tools")
        _check_fields(action, "type", "tool_name", "arguments", "metadata")
        return await self.call(required(action, "tool_name", str), action)

    async def call(self, name: str, request: Json) -> Json:
        reply = _reply(name, optional(request, "arguments", dict) or {})
        if (attempt := self._attempt) is None:
            raise Refused("There is no episode. Send reset first.")
        known = name in [tool.name for tool in (*attempt.tools, REPLY)]
        if (following := await attempt.step(reply)) is None:
            raise Refused("This episode is over. Send reset for another.")
        media = [placed.item for message in following for placed in message.media]
        if what := unsupported_media(following, ("image", "audio")):
            raise Refused(f"The result has {what}. OpenEnv carries only images and audio.")
        observation = _observation(name, known, transcript(following), media)
        if not attempt.done:
            return _result(observation)
        # Not a null reward, which most clients would turn into a zero.
        if attempt.reward is None:
            raise Refused(FAILED)
        crashed = {CRASHED: True} if attempt.rollout.crashed else {}
        return _result(observation, attempt.reward, {"status": attempt.rollout.status} | crashed)

    async def tools(self, schema_key: str) -> list[Json]:
        specs = _tools_of(self._attempt) if self._attempt else await self._first_tasks_tools()
        return [
            {"name": spec.name, "description": spec.description, schema_key: spec.parameters}
            for spec in specs
        ]

    def state(self) -> Json:
        if self._attempt is None:
            return {"episode_id": None, "step_count": 0}
        rollout, steps = self._attempt.rollout, len(self._attempt.rollout.turns)
        return {"episode_id": self._episode_id, "step_count": steps, "task_id": rollout.task.id}

    async def _first_tasks_tools(self) -> list[ToolSpec]:
        """Use task 0, so that listing the tools does not consume the next task in line."""
        return _tools_of(await self.session.restart(self._sessions.task(0)))


def split_of(sessions: Sessions) -> Json:
    if sessions.held_out:
        return {"name": "eval", "type": "validation"}
    return {"name": "train", "type": "train"}


def check_split(sessions: Sessions, request: Json) -> None:
    served = split_of(sessions)["name"]
    if optional(request, "split", str) not in (None, served):
        raise ValueError(f"split must be {served}, the one that is served")


def task_at(sessions: Sessions, index: int) -> Task:
    if (task := sessions.task(index)) is None:
        raise ValueError(f"index must be from 0 to {len(sessions.tasks) - 1}")
    return task


def _chosen_task(sessions: Sessions, arguments: Json) -> Task | None:
    check_split(sessions, arguments)
    task_id = optional(arguments, "task_id", str)
    index, seed = optional(arguments, "index", int), optional(arguments, "seed", int)
    if task_id is not None:
        if index is not None:
            raise ValueError("task_id does not go with index")
        if (task := sessions.task(task_id)) is None:
            raise ValueError("task_id is not the id of a served task")
        return task
    if index is not None:
        return task_at(sessions, index)
    return None if seed is None else task_at(sessions, seed % len(sessions.tasks))


def _check_fields(request: Json, *known: str) -> None:
    """OpenEnv ignores a misspelt argument of reset, and the client then gets another task."""
    if unknown := [name for name in request if name not in known]:
        raise ValueError(f"{unknown[0]:.80} is not a field. The fields are: {', '.join(known)}")


def _tools_of(attempt: Attempt) -> list[ToolSpec]:
    if not attempt.opening:
        raise Refused(FAILED)
    if any(spec.name == REPLY.name for spec in attempt.tools):
        raise Refused(f"The environment may not name a tool {REPLY.name}.")
    return [*attempt.tools, REPLY]


def _reply(name: str, arguments: Json) -> Message:
    """A call of an unknown tool goes to the harness too, and costs what it would in `eval`."""
    if name != REPLY.name:
        try:
            text = jsonio.dumps(arguments).decode()
        except RecursionError:
            raise ValueError("arguments is nested too deeply") from None
        return Message("assistant", tool_calls=(ToolCall(new_id("call_"), name, text),))
    _check_fields(arguments, "text")
    return Message("assistant", required(arguments, "text", str))


def _observation(name: str, known: bool, text: str, media: list[Media]) -> Json:
    """OpenEnv's clients look for a failed call in `error`, and MCP's in `is_error`."""
    failed, error = text.startswith("Error: "), None
    if failed and name != REPLY.name:
        kind = "invalid_args" if has_wrong_arguments(text, name) else "execution_error"
        error = {"error_type": kind if known else "tool_not_found", "message": text}
    blocks = [{"type": m.kind, "data": m.base64(), "mimeType": m.media_type} for m in media]
    result = {
        "content": [{"type": "text", "text": text}, *blocks],
        "data": text,
        "is_error": failed,
    }
    result |= {"structured_content": {"result": text}, "meta": None}
    return {"tool_name": name, "result": result, "error": error}


def _result(observation: Json, reward: float | None = None, metadata: Json | None = None) -> Json:
    """Only the last step has a reward, so the last one and the sum are the same."""
    observation["metadata"] = metadata = metadata or {}
    done = reward is not None
    return {"observation": observation, "reward": reward, "done": done, "metadata": metadata}
