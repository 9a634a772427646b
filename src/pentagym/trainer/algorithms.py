"""The algorithms. Each is an advantage, a loss and a way to average that loss.

To add one, write its advantage or loss function here, and give it an entry in `PRESETS`. Then
list its name for the help, in `core.settings.ALGORITHMS`.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, TypeAlias

from pentagym.core.errors import InputError, PentagymError, unknown, with_own_frames
from pentagym.core.rollout import Rollout, Score
from pentagym.environment.loading import import_file
from pentagym.rollout.fingerprint import digest
from pentagym.trainer.sequences import TokenSequence, sequences_of, trained_tokens

Tensor: TypeAlias = Any
"""A torch tensor. Losses use only its own methods, so that this module imports no torch."""

Advantage = Callable[[list[Rollout]], list[float]]
"""From a group's scored rollouts, to how much better than the group each did."""

TokenLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From one sequence's `logprobs`, `old` and `advantages`, to its losses. All are [tokens].

`logprobs` has the gradient, and ratios are measured from `old`.
"""

MAX_WEIGHT = 3.0
"""Where importance weights are truncated."""

# Dr. GRPO divides by a token budget. Any constant has the same effect, as Adam cancels it.
_FIXED_LENGTH = 512
# Rewards that differ by less than this differ by rounding, which dividing by their spread would
# blow up into a full-size update.
_EQUAL = 1e-9


@dataclass(frozen=True)
class Algorithm:
    name: str
    advantage: Advantage
    loss: TokenLoss
    average: Literal["tokens", "rollouts", "constant"] = "tokens"
    """How the loss is normalised: a mean over tokens, a mean of rollouts' means, or a constant."""
    resamples: bool = False
    """Whether the loop samples more groups in place of those that are not informative."""
    needs_teacher: bool = False
    kl: float = 0.0
    entropy: float = 0.0

    def advantages(self, group: list[Rollout]) -> list[tuple[Rollout, float]]:
        """The scored rollouts, each with its advantage. An outage counts in no statistic."""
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

    def informative(self, advantages: list[tuple[Rollout, float]]) -> bool:
        """Whether a group with these advantages has anything to teach."""
        return any(value or self.needs_teacher for _, value in advantages)

    def with_teacher(self) -> "Algorithm":
        """With a teacher's term in the loss, every group is informative."""
        return replace(self, needs_teacher=True, resamples=False)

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


def centred(group: list[Rollout]) -> list[float]:
    """The reward minus the group's mean."""
    rewards = [rollout.reward for rollout in group if rollout.reward is not None]
    if max(rewards) - min(rewards) < _EQUAL:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def standardized(group: list[Rollout]) -> list[float]:
    """The centred reward, in standard deviations."""
    values = centred(group)
    spread = stdev(values) + 1e-4 if any(values) else 1.0
    return [value / spread for value in values]


def leave_one_out(group: list[Rollout]) -> list[float]:
    """The reward minus the mean of the others."""
    return [value * len(group) / max(1, len(group) - 1) for value in centred(group)]


def no_advantage(group: list[Rollout]) -> list[float]:
    return [0.0] * len(group)


def clipped(
    logprobs: Tensor, old: Tensor, advantages: Tensor, low: float = 0.2, high: float = 0.2
) -> Tensor:
    """PPO's loss: a token has no gradient once its ratio has followed its advantage far enough."""
    return _clip((logprobs - old).exp(), advantages, low, high)


def gspo(logprobs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    """One ratio for the sequence: the geometric mean of its tokens'."""
    return _clip((logprobs - old).mean().exp(), advantages, 3e-4, 4e-4)


def rloo(logprobs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    """The sequence is one action. Its ratio is a product of many, so it is truncated again."""
    log_ratio = (logprobs - old).sum()
    excess = (log_ratio.detach() - math.log(MAX_WEIGHT)).clamp(min=0)
    return _clip((log_ratio - excess).exp(), advantages, 0.2, 0.2)


def cispo(logprobs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    """The ratio is only a weight, which `importance` has truncated: no token loses its gradient."""
    return -(logprobs.detach() - old).exp() * advantages * logprobs


def _clip(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -(ratio * advantages).minimum(ratio.clamp(1 - low, 1 + high) * advantages)


GRPO = Algorithm("grpo", standardized, clipped)
PRESETS = {
    algorithm.name: algorithm
    for algorithm in (
        GRPO,
        Algorithm("dr-grpo", centred, clipped, "constant"),
        Algorithm("dapo", standardized, partial(clipped, high=0.28), resamples=True),
        Algorithm("rloo", leave_one_out, rloo, "rollouts"),
        Algorithm("gspo", standardized, gspo, "rollouts"),
        Algorithm("cispo", standardized, cispo),
        Algorithm("distillation", no_advantage, cispo, needs_teacher=True),
    )
}


@dataclass(frozen=True)
class CrossEntropy:
    """SFT's loss: the mean over the trained tokens, weighted by the sequences' `weights`."""


@dataclass(frozen=True)
class PolicyLoss:
    """RL's loss for one step: the sum over the trained tokens of `algorithm.loss` over a divisor.

    `local.objectives.PolicyGradient` has the whole formula, with the importance weights and any KL,
    entropy and teacher terms. A remote back end maps it to its own losses, and refuses the rest.
    """

    algorithm: Algorithm
    divisors: Mapping[TokenSequence, int]
    temperature: float
    """The temperature that the sequences were sampled at."""
    version: int
    """The policy's version now. A token that another version sampled is stale."""


Loss = CrossEntropy | PolicyLoss


def policy_loss(
    algorithm: Algorithm,
    groups: list[list[tuple[Rollout, float]]],
    temperature: float,
    version: int,
) -> tuple[list[TokenSequence], PolicyLoss]:
    """The sequences to train on and their loss, from a step's rollouts and their advantages."""
    scored = [pair for group in groups for pair in group]
    # With no other term in the loss, a rollout without advantage has no gradient.
    other_terms = algorithm.needs_teacher or algorithm.kl or algorithm.entropy
    rollout_tokens: dict[TokenSequence, int] = {}
    for rollout, advantage in scored:
        if advantage or other_terms:
            branches = [s for s in sequences_of(rollout, advantage) if s.trained]
            rollout_tokens |= dict.fromkeys(branches, trained_tokens(branches))
    step_tokens = trained_tokens(rollout_tokens)
    divisors = {
        sequence: {
            "tokens": step_tokens,
            "rollouts": len(scored) * tokens,
            "constant": len(scored) * _FIXED_LENGTH,
        }[algorithm.average]
        for sequence, tokens in rollout_tokens.items()
    }
    return list(divisors), PolicyLoss(algorithm, divisors, temperature, version)


def importance(logprobs: Tensor, sampled: Tensor, stale: Tensor) -> tuple[Tensor, Tensor]:
    """`old`, and a weight for the loss. Ratio times weight is min(trainer / sampler, MAX_WEIGHT).

    Where earlier weights sampled a token, that is its ratio, which a loss may clip. Where current
    ones did, any difference is rounding. That must not set off a clip, so it becomes the weight.
    """
    now = logprobs.detach()
    floor = sampled.maximum(now - math.log(MAX_WEIGHT))
    old = floor.where(stale, now)
    return old, (old - floor).exp()


def divergence(logprobs: Tensor, old: Tensor, base: Tensor) -> Tensor:
    """An estimate of KL(policy || base). Without the ratio, its gradient would be another KL's."""
    return ((base - logprobs).exp() - (base - logprobs) - 1) * (logprobs - old).exp()


def with_crashes_scored(groups: list[list[Rollout]]) -> list[list[Rollout]]:
    """A step's groups, with a copy of each crashed rollout that has the reward's floor."""
    floor = Score(min([0.0, *(r.reward or 0.0 for group in groups for r in group)]))
    return [[replace(r, score=floor) if r.crashed else r for r in group] for group in groups]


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
