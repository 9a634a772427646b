"""One device's part in an update: its weights, its passes and its optimiser."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from pentagym.core.errors import RunError
from pentagym.models.local.memory import checkpointing_threshold, pass_capacity
from pentagym.models.local.policy import Policy
from pentagym.system.progress import say
from pentagym.trainer.local.objectives import Objective
from pentagym.trainer.local.passes import BatchLoss, Scored, accumulate_gradients, collect_logprobs
from pentagym.trainer.sequences import TokenSequence

_MAX_GRADIENT_NORM = 1.0


class Optimizer(Protocol):
    """One `Replica`, or the replicas of several processes."""

    def learn(self, objective: Objective, lr: float) -> dict[str, float]:
        """Take one step. Returns the objective's sums, "computed" and "gradient_norm"."""

    def state(self, name: str) -> dict[str, Tensor]:
        """One trained "weight", and AdamW's state for it."""

    def restore(self, name: str, state: dict[str, Tensor]) -> None: ...


class Replica:
    """Trains alone. Its subclasses in `distributed` share each step with other processes."""

    def __init__(self, policy: Policy, keep_base: bool, teacher: Policy | None) -> None:
        self.policy, self._teacher = policy, teacher
        self.weights = policy.trainable()
        self._optimizer = torch.optim.AdamW(
            [{"params": weights} for weights in self._weight_groups()],
            betas=(0.9, 0.99),
            weight_decay=0.0,
            fused=True,
        )
        # Switching the adapter off would not do: one that is continued is part of the base.
        self._base = [w.detach().clone() for w in self.weights.values()] if keep_base else None
        self._capacity: int | None = None

    def learn(self, objective: Objective, lr: float) -> dict[str, float]:
        totals = self._gradients(objective, objective.sequences)
        return totals | {"gradient_norm": self._step(lr)}

    def state(self, name: str) -> dict[str, Tensor]:
        weight = self.weights[name]
        return {"weight": weight.detach(), **self._optimizer.state.get(weight, {})}

    @torch.no_grad()
    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        weight = self.weights[name]
        weight.copy_(state["weight"])
        held = {key: value.to(weight.device) for key, value in state.items() if key != "weight"}
        self._optimizer.state[weight] = held

    def _gradients(self, objective: Objective, sequences: list[TokenSequence]) -> dict[str, float]:
        while True:
            self._optimizer.zero_grad()
            try:
                return self._passes(objective, sequences)
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
            # Only here, past the handler, has the failed pass let go of its tensors.
            clear_device_cache(garbage_collection=True)
            self._shrink(sequences)

    def _shrink(self, sequences: list[TokenSequence]) -> None:
        lengths = [len(sequence.ids) for sequence in sequences]
        tried = min(self._capacity or pass_capacity(self.policy.network), sum(lengths))
        alone = tried <= min(len(sequence.trained) for sequence in sequences)
        checkpointed = checkpointing_threshold(self.policy.network, tried) < min(lengths) - 1
        if alone and checkpointed:
            self._capacity = None
            raise RunError(
                "The device is out of memory, even with one sequence at a time. The longest has "
                f"{max(lengths):,} tokens. Use shorter rollouts, a smaller model, or LoRA."
            )
        self._capacity = max(1, tried // 2)
        say(f"Out of memory. Trying again with micro-batches of {self._capacity:,} tokens.")

    def _passes(self, objective: Objective, sequences: list[TokenSequence]) -> dict[str, float]:
        references = {}
        if self._base is not None:
            with _swapped(list(self.weights.values()), self._base):
                references["base"] = self._score(self.policy, sequences, objective)
        if self._teacher is not None:
            references["teacher"] = self._score(self._teacher, sequences, objective)
        totals: Counter[str] = Counter()

        def loss(batch: list[TokenSequence], scored: Scored) -> Tensor:
            terms = objective.terms(batch, scored, references)
            totals.update({name: value.item() for name, value in terms.items()})
            return terms["loss"]

        computed = self._run(self.policy, sequences, loss, objective)
        return {**totals, "computed": computed}

    @torch.no_grad()
    def _score(
        self, policy: Policy, sequences: list[TokenSequence], objective: Objective
    ) -> dict[TokenSequence, Tensor]:
        found: dict[TokenSequence, Tensor] = {}
        self._run(policy, sequences, collect_logprobs(found), objective)
        return found

    def _run(
        self, policy: Policy, sequences: list[TokenSequence], loss: BatchLoss, objective: Objective
    ) -> int:
        return accumulate_gradients(
            policy,
            sequences,
            loss,
            objective.temperature,
            self._capacity,
            entropy_gradient=objective.entropy_gradient,
            exact=objective.exact,
            # The passes with no gradient are the base model's and the teacher's.
            kept=objective.activations if torch.is_grad_enabled() else None,
        )

    def _step(self, lr: float) -> float:
        norm = self._gradient_norm()
        if not norm.isfinite():
            raise RunError("The gradient is not finite. Start again with a lower --lr.")
        for weights in self._weight_groups():
            torch.nn.utils.clip_grads_with_norm_(weights, _MAX_GRADIENT_NORM, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def _gradient_norm(self) -> Tensor:
        return gradient_norm(list(self.weights.values()))

    def _weight_groups(self) -> list[list[torch.nn.Parameter]]:
        """torch's operations on many tensors at once cannot mix sharded ones with whole ones."""
        types = dict.fromkeys(map(type, self.weights.values()))
        return [[w for w in self.weights.values() if type(w) is kind] for kind in types]


def gradient_norm(weights: list[torch.nn.Parameter]) -> Tensor:
    return torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])


def out_of_memory(error: Exception) -> bool:
    """CUDA has an exception type for it. Other devices have only a message."""
    reported = should_reduce_batch_size(error) or "MPS backend out of memory" in str(error)
    return reported or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def _swapped(weights: list[torch.nn.Parameter], values: list[Tensor]) -> Iterator[None]:
    """Run the network with other values of its trained weights, so that no second one is needed."""
    done: list[tuple[Tensor, Tensor]] = []
    try:
        for pair in zip(weights, values, strict=True):
            _swap(*pair)
            done.append(pair)
        yield
    finally:
        for held in done:
            _swap(*held)


@torch.no_grad()
def _swap(one: Tensor, other: Tensor) -> None:
    spare = one.clone()
    one.copy_(other)
    other.copy_(spare)
