"""The other side of a conversation, played by a model that is not the policy."""

from collections.abc import Sequence
from pathlib import Path

from pentagym.core.description import Description
from pentagym.core.errors import Failure, LimitReached, PentagymError, describe
from pentagym.core.messages import Message
from pentagym.core.task import Task
from pentagym.models.open import SideModel
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling
from pentagym.models.scripted import ScriptedModel
from pentagym.system.clock import calling_model

END = "[END]"

_BRIEFING = (
    "You are a person talking to an assistant. Write only your own next message, and keep it "
    "short. Give details when you are asked for them, and invent none. When your goal is met, or "
    f"cannot be met, reply with {END} alone.\n\nYour situation:\n"
)
# Many chat templates refuse a conversation that the model itself opens.
_GREETING = "How can I help you?"
_SILENCE = "(no reply)"


class SimulatedUser:
    """For `ToolLoop(user=...)`: answers each reply that has no tool calls, until it writes [END].

    Args:
        model: A chat model, or a local model's name, which is loaded on first use.
        field: The field of `task.data` with the user's scenario, which the policy never sees.
    """

    def __init__(
        self,
        model: str | Path | ChatModel,
        *,
        field: str = "scenario",
        max_tokens: int = 256,
        temperature: float | None = 0.0,
    ) -> None:
        self._model = SideModel(model, max_tokens, temperature)
        self._field = field
        self._is_scripted = isinstance(model, ScriptedModel)

    def __fingerprint__(self) -> Description:
        return Description(
            "SimulatedUser",
            model=self._model.model,
            field=self._field,
            max_tokens=self._model.max_tokens,
            temperature=self._model.temperature,
        )

    def _scenario(self, task: Task) -> str:
        text = task.data.get(self._field)
        if not isinstance(text, str) or not text.strip():
            raise Failure(
                f"Task {task.id!r} has no text in its field {self._field!r}, which tells the "
                "simulated user what it wants."
            )
        return text

    async def _respond(self, task: Task, messages: Sequence[Message], seed: int) -> Message | None:
        """The user's next message, or None if it ends the conversation."""
        seen = [Message("system", _BRIEFING + self._scenario(task)), *_from_other_side(messages)]
        sampling = Sampling(self._model.max_tokens, self._model.temperature, seed + len(seen))
        completion = await self._complete(Request(seen, sampling=sampling))
        text = completion.reply.content.strip()
        if END in text:
            return None
        if completion.stop != "end":
            raise Failure(f"The simulated user was cut off (max_tokens={sampling.max_tokens}).")
        if not text:
            raise Failure("The simulated user gave an empty reply.")
        return Message("user", text)

    async def _close(self) -> None:
        await self._model.close()

    async def _complete(self, request: Request) -> Completion:
        try:
            with calling_model():
                return await (await self._model.opened()).complete(request)
        except PentagymError:
            raise
        except LimitReached:  # the user's limit: passed on, it would be scored as the policy's
            raise Failure("The conversation is too long for the simulated user's model.") from None
        except Exception as error:
            raise Failure(f"The simulated user failed: {describe(error)}") from error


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
