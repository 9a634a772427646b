"""What decides the course of a training run, and what may change from one sitting to the next."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

from pentagym.core.errors import InputError
from pentagym.core.settings import Limits, check_count, check_positive

_MOST_STALENESS = 64


@dataclass(frozen=True)
class Settings:
    """A resumed run must agree on all of these."""

    tasks_per_step: int
    samples: int
    max_tokens: int | None
    temperature: float
    lr: float
    lora_rank: int | None
    """None trains all the weights."""
    seed: int
    eval_limit: int | None
    retire_after: int | None

    def __post_init__(self) -> None:
        check_positive(temperature=self.temperature, lr=self.lr)
        check_count(
            **{k: v for k, v in vars(self).items() if k not in ("seed", "temperature", "lr")}
        )
        if not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be from 0 to 2**63 - 1, not {self.seed}.")


@dataclass(frozen=True)
class RunOptions:
    steps: int
    concurrency: int
    limits: Limits
    max_staleness: int | None
    """None where sampling and training take turns."""
    eval_every: int | None
    max_minutes: float | None
    log: tuple[str, ...]
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        check_count(
            steps=self.steps,
            concurrency=self.concurrency,
            max_staleness=self.max_staleness,
            eval_every=self.eval_every,
        )
        check_positive(max_minutes=self.max_minutes)
        if (self.max_staleness or 0) > _MOST_STALENESS:
            raise InputError(f"max_staleness must be at most {_MOST_STALENESS}.")

    @property
    def out_of_time(self) -> bool:
        minutes = (time.monotonic() - self.started) / 60
        return self.max_minutes is not None and minutes >= self.max_minutes

    def describe(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if v and k not in ("limits", "started")}
        return own | asdict(self.limits)
