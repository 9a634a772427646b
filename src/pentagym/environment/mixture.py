"""Several environments as one."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pentagym.core.description import Description
from pentagym.core.errors import InputError, did_you_mean
from pentagym.core.rollout import Rollout, Score
from pentagym.core.settings import check_positive
from pentagym.core.task import Share, Task, interleave, share_of, tagged, untagged
from pentagym.environment.environment import Environment
from pentagym.environment.loading import load_environment
from pentagym.harness.episode import Episode
from pentagym.reward.group import needs_group
from pentagym.reward.scoring import score, uses_model
from pentagym.system.threads import close
from pentagym.tasks.rows import Located
from pentagym.tasks.source import TaskSource

log = logging.getLogger("pentagym")


def mix(
    environments: Mapping[str, Environment | str] | Iterable[str],
    *,
    weights: Mapping[str, float] | None = None,
) -> Environment:
    """Mix environments, given by address or under names of your own. A missing weight is 1.

    A weight is an environment's share of the training tasks and of the mean reward. Each keeps
    its own harness, reward and token limit, and is reported on its own too.
    """
    given = _by_name(environments)
    if not isinstance(weights, Mapping | None):
        raise InputError(f'weights go by name, as in {{"{next(iter(given))}": 3}}.')
    if unknown := set(weights or ()) - set(given):
        problem = f"There is a weight for {min(unknown)}, which is not in the mixture."
        raise InputError(f"{problem} {did_you_mean(min(unknown), given)}".rstrip())
    shares = [Share(name, (weights or {}).get(name, 1.0)) for name in given]
    check_positive(**{f"The weight of {share.name}": share.weight for share in shares})
    parts = {n: e if isinstance(e, Environment) else load_environment(e) for n, e in given.items()}
    if any(part.parts for part in parts.values()):
        raise InputError("A mixture cannot hold another mixture. List its environments instead.")
    mixed = Environment(
        _source({share: parts[share.name].tasks for share in shares}),
        eval_tasks=_held_out(parts, shares),
        harness=MixedHarness(parts),
        reward=MixedReward(parts),
    )
    mixed.parts = parts
    return mixed


def _by_name(
    environments: Mapping[str, Environment | str] | Iterable[str],
) -> Mapping[str, Environment | str]:
    listed = isinstance(environments, Iterable) and not isinstance(environments, str)
    names = list(environments) if listed else []
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError('mix takes a list of addresses, or names as in {"maths": env, ...}.')
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{twice[0]} is in the mixture twice.")
    return environments if isinstance(environments, Mapping) else {name: name for name in names}


def find(address: str) -> Environment:
    """The address `mix:ENV[=WEIGHT],...`."""
    names, weights = [], {}
    for item in address.split(","):
        name, equals, weight = item.strip().partition("=")
        names.append(name)
        try:
            weights[name] = float(weight) if equals else 1.0
        except ValueError:
            raise InputError(f"The weight of {name} is {weight!r}, not a number.") from None
    return mix(names, weights=weights)


def _held_out(parts: dict[str, Environment], shares: list[Share]) -> TaskSource | None:
    sources = {s: tasks for s in shares if (tasks := parts[s.name].eval_tasks) is not None}
    if sources and (without := [share.name for share in shares if share not in sources]):
        log.warning("The held-out tasks leave out %s, with no eval_tasks.", ", ".join(without))
    return _source(sources) if sources else None


def _source(sources: dict[Share, TaskSource]) -> TaskSource:
    return TaskSource("the mixture", partial(_read, sources))


def _read(sources: dict[Share, TaskSource], base: Path | None) -> Iterator[Located]:
    """Every task once, in an order that gives each environment its share of any `--limit`."""
    streams = {share: _tagged(source, share) for share, source in sources.items()}
    return ((f"task {task.id}", task) for task in interleave(streams))


def _tagged(source: TaskSource, share: Share) -> Iterator[Task]:
    task = None
    for task in source:
        yield tagged(task, share)
    if task is None:
        raise InputError(f"{source.name}, in {share.name}, holds no tasks")


def part_of(parts: dict[str, Environment], task: Task) -> Environment:
    share = share_of(task)
    if share.name not in parts:
        raise InputError(f"Task {task.id} is from none of this mixture's environments.")
    return parts[share.name]


@contextmanager
def _own_task(rollout: Rollout) -> Iterator[None]:
    """An environment's code sees its tasks as it made them."""
    task, rollout.task = rollout.task, untagged(rollout.task)
    try:
        yield
    finally:
        rollout.task = task


class MixedHarness:
    def __init__(self, parts: dict[str, Environment]) -> None:
        self._parts = parts
        self.uses_model = any(uses_model(part.harness) for part in parts.values())

    def __fingerprint__(self) -> Description:
        return Description("mix.harness", environments=self._parts)

    async def __call__(self, episode: Episode) -> None:
        part = part_of(self._parts, episode.task)
        episode.default_max_tokens(part.max_tokens)
        with _own_task(episode.rollout):
            await part.harness(episode)

    async def close(self) -> None:
        await close(*(part.harness for part in self._parts.values()))


class MixedReward:
    def __init__(self, parts: dict[str, Environment]) -> None:
        self._parts = parts
        self.needs_group = any(needs_group(part.reward) for part in parts.values())
        self.uses_model = any(uses_model(part.reward) for part in parts.values())

    def __fingerprint__(self) -> Description:
        return Description("mix.reward", environments=self._parts)

    async def __call__(self, rollout: Rollout) -> Score:
        reward = part_of(self._parts, rollout.task).reward
        with _own_task(rollout):
            return await score(reward, rollout)

    async def close(self) -> None:
        await close(*(part.reward for part in self._parts.values()))
