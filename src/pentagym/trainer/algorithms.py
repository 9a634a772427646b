"""The algorithms: each is an advantage, a loss and a way to average it. No torch is imported."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pentagym.core.errors import InputError, PentagymError
from pentagym.core.limits import check_not_negative
from pentagym.core.rollout import Rollout
from pentagym.core.suggest import unknown
from pentagym.core.tracebacks import with_own_frames
from pentagym.loading import import_file
from pentagym.rollout.identity import digest
from pentagym.trainer import losses
from pentagym.trainer.advantages import (
    Advantage,
    centred,
    leave_one_out,
    no_advantage,
    standardized,
)
from pentagym.trainer.losses import TokenLoss


@dataclass(frozen=True)
class Algorithm:
    name: str
    advantage: Advantage
    loss: TokenLoss
    average: Literal["tokens", "rollouts", "constant"] = "tokens"
    """Over the step's trained tokens; in each rollout first; or as if all had one fixed length."""
    resamples: bool = False
    """Whether the loop samples more groups in place of those that are not informative."""
    needs_teacher: bool = False
    kl: float = 0.0
    entropy: float = 0.0

    def advantages(self, group: list[Rollout]) -> list[tuple[Rollout, float]]:
        """The scored rollouts, each with its own. An outage counts in no statistic."""
        scored = [rollout for rollout in group if rollout.reward is not None]
        if not scored:
            return []
        try:
            values = [float(value) for value in self.advantage(list(scored))]
        except Exception as error:
            raise InputError(f"The advantage function failed: {with_own_frames(error)}") from None
        if len(values) != len(scored) or not all(map(math.isfinite, values)):
            raise InputError(
                f"The advantage function must return a finite number for each of the {len(scored)} "
                f"rollouts that it is given, not {values!r:.200}."
            )
        return list(zip(scored, values, strict=True))

    def informative(self, group: list[Rollout]) -> bool:
        return any(value or self.needs_teacher for _, value in self.advantages(group))

    def describe(self) -> dict[str, Any]:
        """What a resumed run must agree on. Parts that are the preset's own are left out."""
        preset = PRESETS[self.name]
        described = {
            "algorithm": self.name,
            "advantage": self.advantage is not preset.advantage and _label(self.advantage),
            "loss": self.loss is not preset.loss and _label(self.loss),
            "kl": self.kl,
            "entropy": self.entropy,
        }
        return {key: value for key, value in described.items() if value}


GRPO = Algorithm("grpo", standardized, losses.clipped)
PRESETS = {
    algorithm.name: algorithm
    for algorithm in (
        GRPO,
        Algorithm("dr-grpo", centred, losses.clipped, "constant"),
        Algorithm("dapo", standardized, partial(losses.clipped, high=0.28), resamples=True),
        Algorithm("rloo", leave_one_out, losses.rloo, "rollouts"),
        Algorithm("gspo", standardized, losses.gspo, "rollouts"),
        Algorithm("cispo", standardized, losses.cispo),
        Algorithm("distillation", no_advantage, losses.cispo, needs_teacher=True),
    )
}


def choose_algorithm(
    name: str = "grpo",
    *,
    advantage: Advantage | str | None = None,
    loss: TokenLoss | str | None = None,
    kl: float = 0.0,
    entropy: float = 0.0,
) -> Algorithm:
    """A preset, with any of its parts replaced. A function may be given as `file.py:name`."""
    preset = PRESETS.get(str(name).lower().replace("_", "-"))
    if preset is None:
        raise InputError(unknown("algorithm", name, PRESETS))
    check_not_negative(kl=kl, entropy=entropy)
    if advantage is not None:
        preset = replace(preset, advantage=_function(advantage, "advantage", "group"))
    if loss is not None:
        preset = replace(preset, loss=_function(loss, "loss", "logprobs", "old", "advantages"))
    return replace(preset, kl=float(kl or 0), entropy=float(entropy or 0))


def _label(function: object) -> str:
    return f"{getattr(function, '__name__', 'code')} {digest(function)}"


def _function(given: object, role: str, *parameters: str) -> Callable[..., Any]:
    function = _from_file(given, role) if isinstance(given, str) else given
    wanted = f"The {role} must be a plain function of ({', '.join(parameters)})"
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise InputError(f"{wanted}, not {function!r:.200}.")
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}.") from None
    return function


def _from_file(address: str, role: str) -> object:
    file, _, name = address.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"Give the {role} function as file.py:name, not {address!r}.")
    try:
        module = import_file(Path(file))
    except PentagymError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {address}: {with_own_frames(error)}") from None
    if not hasattr(module, name):
        raise InputError(f"{file} has no {name}.")
    return getattr(module, name)
