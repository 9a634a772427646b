"""`User`: the other side of a conversation. `SimulatedUser` is one that is a second model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from pentagym.core.description import Description
from pentagym.core.errors import Failure, InputError
from pentagym.core.messages import Message
from pentagym.core.task import Task
from pentagym.harness.episode import Episode
from pentagym.harness.tools import Observation
from pentagym.models.open import SideModel
from pentagym.models.protocols import ChatModel
from pentagym.models.scripted import ScriptedModel

END = "[END]"

_SYSTEM_PROMPT = (
    "You are a person talking to an assistant. Write only your own next message, and keep it "
    "short. Give details when you are asked for them, and invent none. When your goal is met, or "
    "cannot be met, reply with {stop} alone.\n\nYour situation:\n"
)
# Many chat templates refuse a conversation that the model itself opens.
_GREETING = "How can I help you?"
_EMPTY_REPLY = "(no reply)"
_ATTACHED = "(You attach this to your next message:)"


class User(Protocol):
    """Responds to each reply that the tools do not handle. Subclass it explicitly."""

    uses_model: bool = False
    """Whether responding calls a model, which `pentagym check` avoids."""

    def check_task(self, task: Task) -> None:
        """Raise if this task cannot be run. `ToolLoop` calls it before any model call."""
        return

    async def begin(self, episode: Episode, opening: Sequence[Message]) -> Sequence[Message]:
        """What the user adds to the system text and the task's prompt, before the first reply."""
        return ()

    async def respond(
        self, episode: Episode, messages: Sequence[Message], *, cut_off: bool
    ) -> Observation:
        """Respond to the last of `messages`. `cut_off` says that a token limit ended it."""

    async def close(self) -> None:
        """Called when a run ends."""
        return


class SimulatedUser(User):
    """For `ToolLoop(user=...)`: answers each reply that has no tool calls, until it writes `stop`.

    Args:
        model: A chat model, or a local model's name, which is loaded on first use.
        field: The field of `task.data` with the user's scenario, which the policy never sees.
        briefing: Gives the model's whole system prompt for a task, in place of ours and `field`.
        stop: The text that ends the conversation. A `briefing` has to tell the model of it.
        speaks_first: Write the first message too, so that a task needs no prompt.
        max_tokens: For one message. A model that spends them on reasoning is given more.
    """

    def __init__(
        self,
        model: str | Path | ChatModel,
        *,
        field: str = "scenario",
        briefing: Callable[[Task], str] | None = None,
        stop: str = END,
        speaks_first: bool = False,
        max_tokens: int = 256,
        temperature: float | None = 0.0,
    ) -> None:
        if briefing is not None and not callable(briefing):
            raise InputError(f"briefing must be a function of the task, not {briefing!r:.80}.")
        if not isinstance(stop, str) or not stop.strip():
            raise InputError(f"stop must be some text, not {stop!r:.80}.")
        self._model = SideModel(model, max_tokens, temperature)
        self._briefing = briefing
        self._stop = stop
        self._speaks_first = speaks_first
        self._field = field
        self.uses_model = not isinstance(model, ScriptedModel)

    def __fingerprint__(self) -> Description:
        return Description(
            "SimulatedUser",
            model=self._model.model,
            field=self._field,
            max_tokens=self._model.max_tokens,
            temperature=self._model.temperature,
            briefing=self._briefing,
            stop=None if self._stop == END else self._stop,
            speaks_first=self._speaks_first or None,
        )

    def check_task(self, task: Task) -> None:
        self._system_prompt(task)

    async def begin(self, episode: Episode, opening: Sequence[Message]) -> Sequence[Message]:
        if not self._speaks_first:
            return ()
        if (text := await self._next_message(episode, opening)) is None:
            raise Failure(f"The simulated user wrote {self._stop} in its first message.")
        return [Message("user", text)]

    async def respond(
        self, episode: Episode, messages: Sequence[Message], *, cut_off: bool
    ) -> Observation:
        if cut_off:
            return Observation(done=True)
        text = await self._next_message(episode, messages)
        return Observation(done=True) if text is None else Observation([Message("user", text)])

    async def close(self) -> None:
        await self._model.close()

    async def _next_message(self, episode: Episode, messages: Sequence[Message]) -> str | None:
        """None if the user ends the conversation."""
        seen = [Message("system", self._system_prompt(episode.task)), *_swap_roles(messages)]
        completion = await episode.call_side(self._model, seen, "the simulated user")
        text = completion.reply.content.strip()
        if self._stop in text:
            return None
        if completion.stop != "end":
            raise Failure(f"The simulated user was cut off (max_tokens={self._model.max_tokens}).")
        if not text:
            raise Failure("The simulated user gave an empty reply.")
        return text

    def _system_prompt(self, task: Task) -> str:
        if self._briefing is None:
            return _SYSTEM_PROMPT.format(stop=self._stop) + self._scenario(task)
        text = self._briefing(task)
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"The briefing function must return text, not {text!r:.80}.")
        return text

    def _scenario(self, task: Task) -> str:
        text = task.data.get(self._field)
        if not isinstance(text, str) or not text.strip():
            raise Failure(
                f"Task {task.id!r} has no text in its field {self._field!r}, which tells the "
                "simulated user what it wants."
            )
        return text


def _swap_roles(messages: Sequence[Message]) -> list[Message]:
    """The conversation as the user sees it: without system prompt, tool use or reasoning."""
    seen = [Message("user", _GREETING)]
    for message in messages:
        if message.role not in ("user", "assistant") or message.tool_calls:
            continue
        role = "assistant" if message.role == "user" else "user"
        text = message.content.strip() or _EMPTY_REPLY
        if seen[-1].role == role:  # templates also want the roles to alternate
            seen[-1] = seen[-1].with_parts([*seen[-1].parts, text])
        else:
            seen.append(Message(role, text))
        if message.media:  # a model's own messages cannot hold any
            at, note = (-1, []) if role == "user" else (-2, [_ATTACHED])
            media = [item for _, item in message.media]
            seen[at] = seen[at].with_parts([*seen[at].parts, *note, *media])
    return seen
