"""A harness's own system prompt, and the one that `eval --system` puts in its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from pentagym.core.errors import InputError
from pentagym.core.messages import Message
from pentagym.core.task import Task

System = str | Callable[[Task], str | None] | None
"""A harness's `system` argument."""


def check_system(system: System) -> None:
    if not (isinstance(system, str | None) or callable(system)):
        raise InputError(f"system must be text or a function of the task, not {system!r:.80}.")


def with_system(system: System, task: Task) -> list[Message]:
    """The task's prompt, after the system text."""
    messages, text = task.messages, system(task) if callable(system) else system
    if text is None:
        return messages
    if not isinstance(text, str):
        raise InputError(f"The system function must return text, not {text!r:.80}.")
    # Many chat templates take only one system message.
    if messages and messages[0].role == "system":
        return [_prefixed(text, messages[0]), *messages[1:]]
    return [Message("system", text), *messages]


def _prefixed(text: str, system: Message) -> Message:
    if system.media:
        return Message.of("system", text, *system.parts)
    return Message("system", f"{text}\n\n{system.content}")


def system_prompt(messages: Sequence[Message]) -> tuple[str, ...]:
    """The texts of the system messages that a conversation opens with."""
    return tuple(m.content for m in takewhile(lambda m: m.role == "system", messages))


def nothing_to_replace(task: Task) -> InputError:
    return InputError(f"--system has nothing to replace: task {task.id!r} has no system prompt.")


@dataclass(slots=True)
class SystemOverride:
    """Replaces the system prompt in the conversations of one rollout."""

    text: str
    replaced: tuple[str, ...] = ()
    """The harness's own, once it has been seen."""
    in_prompt: bool = False
    """It went into a program's prompt, so that the program's own system prompt stays."""

    def apply_to_prompt(self, messages: Sequence[Message]) -> Sequence[Message]:
        """For a program's prompt."""
        self.replaced, self.in_prompt = system_prompt(messages), True
        return self._swapped(messages)

    def apply(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A conversation that has no system prompt, such as a side request, stays as it is."""
        if self.in_prompt or not (own := system_prompt(messages)):
            return messages
        if self.replaced and own not in (self.replaced, (self.text,)):
            raise InputError(
                "--system cannot tell which system prompt to replace, as one rollout has several: "
                f"{self.replaced[0][:60]!r} and {own[0][:60]!r}."
            )
        self.replaced = self.replaced or own
        return self._swapped(messages)

    def _swapped(self, messages: Sequence[Message]) -> list[Message]:
        return [Message("system", self.text), *messages[len(system_prompt(messages)) :]]
