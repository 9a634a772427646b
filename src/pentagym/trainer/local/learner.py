"""One update of the weights: from scored rollouts, or supervised from demonstrations."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from pentagym.core.errors import InputError, RunError
from pentagym.core.rollout import Rollout
from pentagym.models.local.policy import Policy
from pentagym.trainer import devices
from pentagym.trainer.algorithms import GRPO, Algorithm
from pentagym.trainer.local.objectives import Likelihood, Objective, PolicyGradient
from pentagym.trainer.local.replica import Replica
from pentagym.trainer.sequences import TokenSequence

if TYPE_CHECKING:
    from pentagym.trainer.local.distributed import Distributed


@dataclass(frozen=True)
class Update:
    """Means and shares are over the trained tokens. They are None where there were none."""

    useful_groups: float
    """Share of the groups that are informative."""
    tokens: int = 0
    """What a pass over each sequence on its own would compute."""
    computed: int = 0
    logprob_gap: float | None = None
    """Mean absolute difference between the sampler's logprobs and the trainer's, if not stale."""
    gradient_norm: float | None = None
    loss: float | None = None
    entropy: float | None = None
    kl: float | None = None
    """To the base model. None unless the algorithm has a KL term."""
    teacher_kl: float | None = None
    stale_tokens: float | None = None
    """Share that earlier weights sampled."""
    truncated_tokens: float | None = None
    """Share whose importance weight was cut."""


class Learner:
    """The base model, for a KL term, is the policy as it is now: make this before resuming."""

    def __init__(
        self, policy: Policy, lr: float, algorithm: Algorithm = GRPO, teacher: Policy | None = None
    ) -> None:
        if teacher is not None:
            _check_tokenizers(policy, teacher)
        elif algorithm.needs_teacher:
            raise InputError(f"The algorithm {algorithm.name} needs a --teacher.")
        self.policy, self._algorithm, self._teacher = policy, algorithm, teacher
        self._replica = _replica(policy, lr, bool(algorithm.kl), teacher)

    def update(self, groups: list[list[Rollout]], temperature: float) -> Update:
        """`temperature` is the one that the groups were sampled at."""
        algorithm, taught = self._algorithm, self._teacher is not None
        judged = [algorithm.advantages(group) for group in groups]
        useful = sum(any(a or taught for _, a in group) for group in judged) / max(1, len(groups))
        scored = [pair for group in judged for pair in group]
        # With no other term in the loss, a rollout without advantage has no gradient.
        trained = [(r, a) for r, a in scored if a or taught or algorithm.kl or algorithm.entropy]
        version = self.policy.version
        objective = PolicyGradient(algorithm, trained, len(scored), temperature, version)
        if not objective.sequences:
            return Update(useful)
        if self._teacher is not None:
            _check_readable(self._teacher, objective.sequences)
        sums = self._learn(objective)
        means = {name: value / objective.tokens for name, value in sums.items()}
        fresh = objective.tokens - sums["stale"]
        return Update(
            useful,
            tokens=_unshared(objective.sequences),
            computed=int(sums["computed"]),
            logprob_gap=sums["fresh_gap"] / fresh if fresh else None,
            gradient_norm=sums["gradient_norm"],
            loss=sums["loss"],
            entropy=means["entropy"],
            kl=means.get("kl"),
            teacher_kl=means.get("teacher_kl"),
            stale_tokens=means["stale"],
            truncated_tokens=means["truncated"],
        )

    def imitate(self, objective: Likelihood) -> dict[str, float]:
        """One supervised update. Returns what `metrics.jsonl` records of it."""
        sums = self._learn(objective)
        return {
            "loss": sums["loss"],
            "gradient_norm": sums["gradient_norm"],
            "tokens_trained": objective.tokens,
            "tokens_computed": int(sums["computed"]),
            "tokens_saved": _unshared(objective.sequences) - int(sums["computed"]),
        }

    def state(self, name: str) -> dict[str, Tensor]:
        """One trained "weight", and what the optimiser holds for it."""
        return self._replica.state(name)

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        self._replica.restore(name, state)

    def _learn(self, objective: Objective) -> dict[str, float]:
        sums = self._replica.learn(objective)
        self.policy.version += 1
        return sums


def _replica(
    policy: Policy, lr: float, keep_base: bool, teacher: Policy | None
) -> "Replica | Distributed":
    if devices.team is None:
        return Replica(policy, lr, keep_base, teacher)
    from pentagym.trainer.local.distributed import Distributed

    return Distributed(devices.team, policy, lr, keep_base, teacher)


def _unshared(sequences: list[TokenSequence]) -> int:
    return sum(len(sequence.ids) - 1 for sequence in sequences)


def _check_tokenizers(policy: Policy, teacher: Policy) -> None:
    ours, theirs = policy.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    # Tokens that only the teacher has do no harm: the model never samples them.
    if differing := ours.items() - theirs.items():
        token, number = min(differing, key=lambda item: item[1])
        raise InputError(
            "The teacher scores the model's own token ids, so it needs the same tokenizer. But "
            f"{token!r} is {number} to the model and {theirs.get(token, 'unknown')} to the "
            "teacher. To learn from this teacher's text, run it with `pentagym eval --split "
            "train`, then use `pentagym sft`."
        )


def _check_readable(teacher: Policy, sequences: list[TokenSequence]) -> None:
    if (longest := max(len(sequence.ids) for sequence in sequences)) > teacher.context:
        raise RunError(
            f"A rollout has {longest:,} tokens, but the teacher's context is {teacher.context:,}."
        )
    # Models of one family pad their vocabularies to different sizes.
    known = teacher.network.get_input_embeddings().num_embeddings
    if (highest := max(max(sequence.ids) for sequence in sequences)) >= known:
        raise RunError(f"The model sampled id {highest}, and the teacher's ids end at {known - 1}.")
