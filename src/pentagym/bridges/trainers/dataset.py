"""Tasks as rows of a trainer's data set. A row holds only a key: the task itself stays here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import get_args

from pentagym.bridges.tasks import KEY, Split, digest_of, for_training, splits_of
from pentagym.core.errors import InputError, unknown
from pentagym.core.messages import Message, unsupported_media
from pentagym.core.task import Share, Task, interleave, share_of
from pentagym.environment.environment import Environment
from pentagym.environment.loading import load_environment

_MAX_REPEATS = 10_000_000


class Catalog:
    """An environment's tasks, by split and by the key that their rows hold."""

    def __init__(self, env: Environment | str | Path) -> None:
        self.env = env if isinstance(env, Environment) else load_environment(env)
        self._splits: dict[Split, list[Task]] = {}
        self._by_key: dict[str, Task] = {}
        for split, source in splits_of(self.env).items():
            source.scan()
            self._splits[split] = list(map(_without_media, source))
            self._by_key |= {key_of(task, split): task for task in self._splits[split]}

    def tasks(self, split: Split) -> list[Task]:
        """The task of each row. A mixture's tasks are repeated to meet its weights."""
        if split not in get_args(Split):
            raise InputError(unknown("split", split, get_args(Split)))
        if split not in self._splits:
            raise InputError("This environment has no eval_tasks.")
        if split == "train":
            return list(_weighted(list(for_training(self.env).tasks)))
        return list(self._splits[split])

    def find(self, key: object) -> Task:
        if not isinstance(key, str):
            raise InputError(f"A row has no {KEY}. Train on the data set that the bridge makes.")
        if key not in self._by_key:
            raise InputError(
                "A row of the data set is not one of this environment's tasks. If they have "
                "changed, make the data set again."
            )
        return self._by_key[key]


def key_of(task: Task, split: Split) -> str:
    """The key includes the split, as two splits' tasks may differ only in opaque objects."""
    return f"{split}/{digest_of(task)}"


def split_of(key: str) -> Split:
    return "eval" if key.startswith("eval/") else "train"


def text_messages(messages: Iterable[Message]) -> list[dict[str, str]]:
    """Roles and text, in a shape that Arrow can store."""
    return [{"role": message.role, "content": valid_utf8(message.content)} for message in messages]


def valid_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


def _without_media(task: Task) -> Task:
    if what := unsupported_media(task.messages):
        raise InputError(
            f"The prompt of task {task.id} has {what}, and this trainer is given only token ids. "
            "`pentagym train` trains on images."
        )
    return task


def _weighted(tasks: list[Task]) -> Iterator[Task]:
    """Trainers draw rows evenly, so a mixture's weights are met by repeating tasks."""
    pools: dict[Share, list[Task]] = defaultdict(list)
    for task in tasks:
        pools[share_of(task)].append(task)
    scale = max(len(pool) / share.weight for share, pool in pools.items())
    if (rows := scale * sum(share.weight for share in pools)) > len(tasks) + _MAX_REPEATS:
        raise InputError(
            f"A data set with every task, in the mixture's proportions, would have {rows:,.0f} "
            "rows. Bring the weights closer to the environments' sizes."
        )
    return interleave({s: islice(cycle(p), round(scale * s.weight)) for s, p in pools.items()})
