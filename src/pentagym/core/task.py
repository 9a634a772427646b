"""One problem for the policy, and the tag that says which environment of a mixture it is from."""

import heapq
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple, cast

from pentagym.core.dialects.chat import read_message, write_message
from pentagym.core.media import Media, is_pillow, with_images
from pentagym.core.messages import Message, Part


@dataclass(frozen=True, slots=True)
class Task:
    prompt: str | Sequence[Message | Mapping[str, Any]] | Sequence[Part]
    """One user message, as text or a list of texts and images, or a conversation to continue."""
    answer: Any = None
    """What the reward may compare with. A number becomes text, as replies are text."""
    id: str = ""
    """Unique among its tasks. Left empty, it becomes the task's position."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """The row's other fields. A Pillow image, here or in the answer, becomes an `Image`."""

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):
            object.__setattr__(self, "prompt", _read_messages(self.prompt))
        if isinstance(self.answer, bool):
            object.__setattr__(self, "answer", str(self.answer).lower())
        elif not isinstance(self.answer, str) and isinstance(self.answer, Number):
            object.__setattr__(self, "answer", str(self.answer))
        if not isinstance(self.id, str):
            object.__setattr__(self, "id", "" if self.id is None else str(self.id))
        # dict first, as the test for a Mapping is ten times slower
        if not isinstance(self.data, (dict, Mapping)):
            raise ValueError(f"a task's data must be a dict, not {type(self.data).__name__}")
        if "PIL.Image" in sys.modules:
            object.__setattr__(self, "answer", with_images(self.answer))
            object.__setattr__(self, "data", with_images(self.data))

    @property
    def messages(self) -> list[Message]:
        """The prompt as a new list of messages."""
        if isinstance(self.prompt, str):
            return [Message("user", self.prompt)]
        return [*cast("Sequence[Message]", self.prompt)]


def write_prompt(task: Task) -> str | list[dict[str, Any]]:
    """The prompt as JSON holds it, in a form that `Task` takes back."""
    return task.prompt if isinstance(task.prompt, str) else [*map(write_message, task.messages)]


def _read_messages(prompt: Any) -> tuple[Message, ...]:
    if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable):
        kind = type(prompt).__name__
        raise ValueError(f"a task's prompt must be text or a list of messages, not {kind}")
    items = tuple(prompt)
    if all(type(item) is Message for item in items):
        return items
    if any(isinstance(i, Media) or (type(i) is not dict and is_pillow(i)) for i in items):
        return (read_message({"role": "user", "content": [*items]}),)
    return tuple(map(read_message, items))


# It is kept in the task's data, so that stored rollouts can be reported by environment too.
_KEY = "pentagym.mixture"


class Share(NamedTuple):
    """An environment's name and weight in a mixture."""

    name: str
    weight: float


WHOLE = Share("", 1.0)
"""The share of a task that is in no mixture."""


def share_of(task: Task) -> Share:
    return Share(**task.data[_KEY]) if _KEY in task.data else WHOLE


def tagged(task: Task, share: Share) -> Task:
    data = {**task.data, _KEY: share._asdict()}
    return Task(task.prompt, task.answer, f"{share.name}/{task.id}", data)


def untagged(task: Task) -> Task:
    """The task as its own environment knows it."""
    data = {key: value for key, value in task.data.items() if key != _KEY}
    return Task(task.prompt, task.answer, task.id.removeprefix(f"{share_of(task).name}/"), data)


def interleave(streams: Mapping[Share, Iterable[Task]]) -> Iterator[Task]:
    """Draw on each stream in proportion to its weight, evenly spaced, until all are empty."""

    def timed(share: Share) -> Iterator[tuple[float, Task]]:
        return (((n + 0.5) / share.weight, task) for n, task in enumerate(streams[share]))

    return (task for _, task in heapq.merge(*map(timed, streams), key=lambda entry: entry[0]))
