"""What decides the course of a training run. A resumed run must agree on all of it."""

from dataclasses import dataclass

from pentagym.core.errors import InputError
from pentagym.core.limits import check_count, check_positive


@dataclass(frozen=True)
class Settings:
    tasks_per_step: int
    samples: int
    max_tokens: int | None
    temperature: float
    lr: float
    lora_rank: int | None
    """None trains all the weights."""
    seed: int
    eval_limit: int | None

    def __post_init__(self) -> None:
        check_positive(temperature=self.temperature, lr=self.lr)
        check_count(
            **{k: v for k, v in vars(self).items() if k not in ("seed", "temperature", "lr")}
        )
        if not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if self.samples < 2:
            raise InputError(
                "samples must be 2 or more: GRPO learns by comparing a task's samples."
            )
