"""The other side of a conversation, played by a model that is not the policy."""

import threading
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from pentagym.core import defaults, threads
from pentagym.core.clock import queued
from pentagym.core.errors import Failure, InputError, LimitReached, PentagymError, describe
from pentagym.core.limits import check_not_negative, check_positive
from pentagym.core.messages import Message
from pentagym.core.task import Task
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling
from pentagym.models.scripted import ScriptedModel

END = "[END]"

_BRIEFING = (
    "You are a person talking to an assistant. Write only your own next message, and keep it "
    "short. Give details when you are asked for them, and invent none. When your goal is met, or "
    f"cannot be met, reply with {END} alone.\n\nYour situation:\n"
)
# Many chat templates refuse a conversation that the model itself opens.
_GREETING = "How can I help you?"
_SILENCE = "(no reply)"

# By name, so that a SimulatedUser holds no weights and can be pickled.
_local: dict[str, ChatModel] = {}
_loading = threading.Lock()


@dataclass(frozen=True)
class SimulatedUser:
    """For `ToolLoop(user=...)`: answers each reply that has no tool calls, until it writes [END].

    Args:
        model: A chat model, or a local model's name, which is loaded on first use.
        field: The field of `task.data` with the user's scenario, which the policy never sees.
    """

    model: str | Path | ChatModel
    _: KW_ONLY
    field: str = "scenario"
    max_tokens: int = 256
    temperature: float | None = 0.0

    def __post_init__(self) -> None:
        check_positive(max_tokens=self.max_tokens)
        check_not_negative(temperature=self.temperature)
        if not isinstance(self.model, str | Path | ChatModel) or self.model == "":
            raise InputError(
                f"A simulated user is a chat model or a local model's name, not {self.model!r}."
            )

    @property
    def uses_model(self) -> bool:
        return not isinstance(self.model, ScriptedModel)

    def scenario(self, task: Task) -> str:
        text = task.data.get(self.field)
        if not isinstance(text, str) or not text.strip():
            raise Failure(
                f"Task {task.id!r} has no text in its field {self.field!r}, which tells the "
                "simulated user what it wants."
            )
        return text

    async def respond(self, task: Task, messages: Sequence[Message], seed: int) -> Message | None:
        """The user's next message, or None if it ends the conversation."""
        seen = [Message("system", _BRIEFING + self.scenario(task)), *_from_other_side(messages)]
        sampling = Sampling(self.max_tokens, self.temperature, seed + len(seen))
        completion = await self._complete(Request(seen, sampling=sampling))
        text = completion.reply.content.strip()
        if END in text:
            return None
        if completion.stop != "end":
            raise Failure(f"The simulated user was cut off (max_tokens={self.max_tokens}).")
        if not text:
            raise Failure("The simulated user gave an empty reply.")
        return Message("user", text)

    async def close(self) -> None:
        model = self.model
        opened = _local.pop(str(model), None) if isinstance(model, str | Path) else model
        if opened is not None:
            await opened.close()

    async def _complete(self, request: Request) -> Completion:
        try:
            return await (await self._opened()).complete(request)
        except PentagymError:
            raise
        except LimitReached:  # the user's limit: passed on, it would be scored as the policy's
            raise Failure("The conversation is too long for the simulated user's model.") from None
        except Exception as error:
            raise Failure(f"The simulated user failed: {describe(error)}") from error

    async def _opened(self) -> ChatModel:
        if not isinstance(self.model, str | Path):
            return self.model
        with queued():
            return _local.get(str(self.model)) or await threads.call(_open, str(self.model))


def _from_other_side(messages: Sequence[Message]) -> list[Message]:
    """What was said aloud, with the roles swapped: no system prompt, tool use or reasoning."""
    seen = [Message("user", _GREETING)]
    for message in messages:
        if message.role not in ("user", "assistant") or message.tool_calls:
            continue
        role = "assistant" if message.role == "user" else "user"
        text = message.content.strip() or _SILENCE
        if seen[-1].role == role:  # templates also want the roles to alternate
            text = f"{seen.pop().content}\n\n{text}"
        seen.append(Message(role, text))
    return seen


def _open(name: str) -> ChatModel:
    from pentagym.models.named import open_model  # it imports the HTTP client, which is slow

    with _loading:
        if name not in _local:
            _local[name] = open_model(name, None, None, defaults.CALL_TIMEOUT)
        return _local[name]
