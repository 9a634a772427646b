"""What a check found."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pentagym.core.task import Task

Level = Literal["ok", "note", "unchecked", "warning", "serious"]
LEVELS: tuple[Level, ...] = ("ok", "note", "unchecked", "warning", "serious")

_SHOWN_CHARACTERS = 70


@dataclass(frozen=True)
class Finding:
    level: Level
    name: str
    """Which check it comes from, such as `leaks` or `lazy`."""
    what: str
    fix: str = ""


@dataclass(frozen=True)
class TaskRate:
    id: str
    pass_mark: float
    """The lowest reward that counts as a pass."""
    scored: int
    passed: int
    mean_reward: float | None
    signal: bool
    """Whether its rewards differ. A group with equal rewards gives no gradient."""


@dataclass(frozen=True)
class PassRates:
    pass_rate: float
    signal_share: float
    tasks: list[TaskRate]
    out: str
    filtered_tasks: str | None
    """The file of the tasks that give a signal, if there are any."""


@dataclass(frozen=True)
class Report:
    passed: bool
    """Rollouts were played, and no finding is serious."""
    tasks: int
    eval_tasks: int | None
    probed: int
    """How many tasks the scripted policies ran on."""
    scores: dict[str, float]
    """The mean reward of each scripted policy."""
    findings: list[Finding]
    pass_rates: PassRates | None
    cut_off: str | None = None
    """A warning, if most of the model's rollouts had a reply cut off."""
    images: bool = False
    """The first tasks' prompts show an image."""


def quoted(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def some_ids(tasks: Iterable[Task]) -> str:
    ids = [quoted(task.id) for task in tasks]
    return ", ".join(ids[:3]) + (", ..." if len(ids) > 3 else "")
