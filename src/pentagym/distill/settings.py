"""The settings of `distill`, and the sizes that its plan chooses."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.settings import check_count, check_not_negative, check_positive
from pentagym.trainer.settings import SftSettings


@dataclass(frozen=True)
class DistillSettings:
    """These must match on resume. None is left to the plan."""

    sft: SftSettings
    steps: int | None
    tasks_per_step: int | None
    samples: int | None
    lr: float | None
    max_tokens: int | None

    def __post_init__(self) -> None:
        """Refuse now what a later stage would refuse only after an hour of training."""
        check_positive(lr=self.lr)
        check_count(
            tasks_per_step=self.tasks_per_step, samples=self.samples, max_tokens=self.max_tokens
        )
        check_not_negative(steps=self.steps)
        if self.samples == 1:
            raise InputError("GRPO compares a task's samples, so it needs 2 or more, not 1.")

    def describe(self) -> dict[str, Any]:
        """The rates are spelt out, so that giving a default is the same as leaving it."""
        own = {key: value for key, value in vars(self).items() if key != "sft"}
        sft = asdict(self.sft) | {"lr": self.sft.lr or defaults.SFT_LORA_LR}
        own |= {"lr": self.lr or defaults.LORA_LR, "seed": self.sft.seed}
        return own | {f"sft_{key}": value for key, value in sft.items()}

    def filled_from(self, described: dict[str, Any]) -> "DistillSettings":
        """These settings, with an earlier invocation's values where none is given now."""

        def filled(record: Any, prefix: str) -> Any:
            unset = [key for key, value in vars(record).items() if value is None]
            return replace(record, **{key: described.get(prefix + key) for key in unset})

        return replace(filled(self, ""), sft=filled(self.sft, "sft_"))  # type: ignore[no-any-return]

    @property
    def sizes_a_stage(self) -> bool:
        return bool(self.sft.steps or self.steps or self.sft.eval_limit)


@dataclass(frozen=True)
class Sizes:
    sft_conversations: int
    sft_steps: int
    loss_conversations: int
    """Conversations for SFT's validation loss."""
    context: int
    """A training turn that ends past this many tokens is left out."""
    steps: int
    """RL steps."""
    tasks_per_step: int
    samples: int
    pivot_trials: int
    """Logged turns that are sampled before RL, to find those whose samples disagree."""
    max_tokens: int | None
    validation_tasks: int
    test_tasks: int
    test_base: bool
    """Whether the base model is evaluated on the test tasks too."""
