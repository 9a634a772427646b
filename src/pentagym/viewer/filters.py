"""Which rollouts a link asks for."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.viewer.indexing import SEPARATOR, encoded
from pentagym.viewer.words import PLACES

_MOST_DIGITS = 15
_STATUSES = {"failed": "cause IS NOT NULL", "unscored": "cause IS NULL AND reward IS NULL"}
_CHOICES = {"place": [*PLACES], "phase": ["train", "eval"], "status": [*Status, *_STATUSES]}


@dataclass(frozen=True)
class Filter:
    text: str = ""
    place: str = ""
    """Where the text must be."""
    low: float | None = None
    high: float | None = None
    status: str = ""
    cause: str = ""
    task: str = ""
    """A whole id."""
    like: str = ""
    """Part of an id."""
    phase: str = ""
    step: int | None = None
    sample: int | None = None
    tool: str = ""
    env: str = ""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        given: dict[str, Any] = {f.name: query[f.name] for f in fields(cls) if f.name in query}
        given |= {key: _reward(given[key]) for key in ("low", "high") if key in given}
        given |= {key: whole(query, key) for key in ("step", "sample") if key in given}
        given |= {key: one_of(query, key, choices) for key, choices in _CHOICES.items()}
        return cls(**given)

    @classmethod
    def group_of(cls, rollout: Rollout) -> Self:
        """The samples of its task at its step."""
        return cls(task=rollout.task.id, phase=rollout.phase, step=rollout.step)

    def query(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in ("", None)}

    def sql(self) -> tuple[str, list[Any]]:
        """A condition and its values, for all but the text."""
        tool = SEPARATOR + encoded(self.tool) + SEPARATOR
        tests = {
            "reward >= ?": self.low,
            "reward <= ?": self.high,
            "status = CAST(? AS TEXT)": None if self.status in _STATUSES else encoded(self.status),
            "cause = ?": encoded(self.cause),
            "task = ?": encoded(self.task),
            "instr(task, ?)": encoded(self.like),
            "phase = CAST(? AS TEXT)": encoded(self.phase),
            "step = ?": self.step,
            "sample = ?": self.sample,
            "instr(tools, ?)": self.tool and tool,
            "environment = ?": encoded(self.env),
        }
        asked = {test: value for test, value in tests.items() if value or value == 0}
        return " AND ".join([_STATUSES.get(self.status, "1"), *asked]), list(asked.values())


def whole(query: Mapping[str, str], key: str) -> int | None:
    if key not in query:
        return None
    text = query[key].strip()
    if not (text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS):
        raise InputError(f"The {key} must be a whole number, not {text[:40]!r}.")
    return int(text)


def one_of(query: Mapping[str, str], key: str, choices: Collection[str]) -> str:
    """Empty where the link does not give it."""
    if (text := query.get(key, "")) and text not in choices:
        known = ", ".join(filter(None, choices))
        raise InputError(f"The {key} must be one of {known}, not {text[:40]!r}.")
    return text


def _reward(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f"A reward must be a number, not {text[:40]!r}.")
