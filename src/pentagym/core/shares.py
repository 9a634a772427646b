"""How a task in a mixture says which environment it is from, and how mixed tasks take turns."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pentagym.core.task import Task

# It is kept in the task's data, so that stored rollouts can be reported by environment too.
_KEY = "pentagym.mixture"


class Share(NamedTuple):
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
