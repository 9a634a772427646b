"""Hyperparameters, which must match on resume, and run options, which may change."""

import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.settings import Limits, check_count, check_positive
from pentagym.models.pretrained import describe_local, local_name
from pentagym.trainer.algorithms import GRPO, Algorithm

_MAX_STALENESS = 64


@dataclass(frozen=True)
class RlSettings:
    """The hyperparameters of `train`."""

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
    algorithm: Algorithm = GRPO
    teacher: str | Path | None = None

    def __post_init__(self) -> None:
        check_positive(temperature=self.temperature, lr=self.lr)
        others = "seed", "temperature", "lr", "algorithm", "teacher"
        check_count(**{k: v for k, v in vars(self).items() if k not in others})
        if not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be from 0 to 2**63 - 1, not {self.seed}.")

    def describe(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if k not in ("algorithm", "teacher")}
        teacher = {} if self.teacher is None else describe_local(local_name(self.teacher))
        renamed = {key.replace("model", "teacher"): value for key, value in teacher.items()}
        return own | self.algorithm.describe() | renamed


@dataclass(frozen=True)
class RunOptions:
    """The options of one invocation of `train`."""

    steps: int
    concurrency: int
    limits: Limits
    max_staleness: int | None
    """None without overlap, where sampling and training alternate."""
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
        if (self.max_staleness or 0) > _MAX_STALENESS:
            raise InputError(f"max_staleness must be at most {_MAX_STALENESS}.")

    @property
    def out_of_time(self) -> bool:
        minutes = (time.monotonic() - self.started) / 60
        return self.max_minutes is not None and minutes >= self.max_minutes

    def describe(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if v and k not in ("limits", "started")}
        return own | asdict(self.limits)


@dataclass(frozen=True)
class ServerOptions:
    """The inference servers that sample for `train`. With none, the back end samples."""

    base_urls: tuple[str, ...]
    api_key: str | None = field(repr=False)
    ray: bool | str
    """Whether rollouts run on Ray's workers, or the address of their cluster."""


@dataclass(frozen=True)
class SftSettings:
    """The hyperparameters of `sft`. Of these, only `steps` may change on resume."""

    steps: int | None = None
    """None is `SFT_PASSES` over the conversations, or until the validation loss rises."""
    batch_size: int | None = None
    """In conversations. None sizes a batch in tokens."""
    lr: float | None = None
    lora_rank: int = defaults.LORA_RANK
    full: bool = False
    seed: int = 0
    eval_limit: int | None = None

    def __post_init__(self) -> None:
        check_positive(lr=self.lr)
        check_count(**{k: v for k, v in vars(self).items() if k not in ("full", "seed", "lr")})


@dataclass(frozen=True)
class SftBudget:
    """The limits that the plan of `distill` puts on one invocation. None is no limit."""

    steps: int | None = None
    conversations: int | None = None
    validation_conversations: int | None = None
    context: int | None = None
    deadline: float = math.inf
    """On the monotonic clock."""
