"""One device's part in an update: its weights, its passes and its optimiser."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from pentagym.core.errors import RunError
from pentagym.models.local.memory import longest_held, pass_capacity
from pentagym.models.local.policy import Policy
from pentagym.system.progress import say
from pentagym.trainer.local.objectives import Objective
from pentagym.trainer.local.passes import Loss, Scored, accumulate_gradients, keeping
from pentagym.trainer.sequences import TokenSequence

_MAX_GRADIENT_NORM = 1.0


class Replica:
    """As it is, it trains alone. `parallel.py` has the kinds that share a step with others."""

    def __init__(self, policy: Policy, lr: float, keep_base: bool, teacher: Policy | None) -> None:
        self.policy, self._teacher, self._lr = policy, teacher, lr
        self.weights = policy.trainable()
        self._optimizer = torch.optim.AdamW(
            [{"params": kind} for kind in self._kinds()],
            lr=lr,
            betas=(0.9, 0.99),
            weight_decay=0.0,
            fused=True,
        )
        # Switching the adapter off would not do: one that is continued is part of the base.
        self._base = [w.detach().clone() for w in self.weights.values()] if keep_base else None
        self._capacity: int | None = None

    def learn(self, objective: Objective) -> dict[str, float]:
        """Take one step. Returns the objective's sums, "computed" and "gradient_norm"."""
        totals = self._gradients(objective, objective.sequences)
        return totals | {"gradient_norm": self._step(objective.lr_factor)}

    def state(self, name: str) -> dict[str, Tensor]:
        """One weight, and what the optimiser holds for it."""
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
        checkpointed = longest_held(self.policy.network, tried) < min(lengths) - 1
        if alone and checkpointed:
            self._capacity = None
            raise RunError(
                "The device is out of memory, even with one sequence at a time. The longest has "
                f"{max(lengths):,} tokens. Use shorter rollouts, a smaller model, or LoRA."
            )
        self._capacity = max(1, tried // 2)
        say(f"Out of memory. Trying again with micro-batches of {self._capacity:,} tokens.")

    def _passes(self, objective: Objective, sequences: list[TokenSequence]) -> dict[str, float]:
        others = {}
        if self._base is not None:
            with _exchanged(list(self.weights.values()), self._base):
                others["base"] = self._score(self.policy, sequences, objective)
        if self._teacher is not None:
            others["teacher"] = self._score(self._teacher, sequences, objective)
        totals: Counter[str] = Counter()

        def loss(batch: list[TokenSequence], scored: Scored) -> Tensor:
            terms = objective.terms(batch, scored, others)
            totals.update({name: value.item() for name, value in terms.items()})
            return terms["loss"]

        computed = self._run(self.policy, sequences, loss, objective)
        return {**totals, "computed": computed}

    @torch.no_grad()
    def _score(
        self, policy: Policy, sequences: list[TokenSequence], objective: Objective
    ) -> dict[TokenSequence, Tensor]:
        found: dict[TokenSequence, Tensor] = {}
        self._run(policy, sequences, keeping(found), objective)
        return found

    def _run(
        self, policy: Policy, sequences: list[TokenSequence], loss: Loss, objective: Objective
    ) -> int:
        return accumulate_gradients(
            policy,
            sequences,
            loss,
            objective.temperature,
            self._capacity,
            entropy_gradient=objective.entropy_gradient,
            exact=objective.exact,
        )

    def _step(self, lr_factor: float) -> float:
        norm = self._gradient_norm()
        if not norm.isfinite():
            raise RunError("The gradient is not finite. Start again with a lower --lr.")
        for kind in self._kinds():
            torch.nn.utils.clip_grads_with_norm_(kind, _MAX_GRADIENT_NORM, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = self._lr * lr_factor
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def _gradient_norm(self) -> Tensor:
        return gradient_norm(list(self.weights.values()))

    def _kinds(self) -> list[list[torch.nn.Parameter]]:
        """torch's operations on many tensors at once cannot mix sharded ones with whole ones."""
        types = dict.fromkeys(map(type, self.weights.values()))
        return [[w for w in self.weights.values() if type(w) is kind] for kind in types]


def gradient_norm(weights: list[torch.nn.Parameter]) -> Tensor:
    return torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])


def out_of_memory(error: Exception) -> bool:
    """CUDA has a type for it. Other devices have only their words."""
    said = should_reduce_batch_size(error) or "MPS backend out of memory" in str(error)
    return said or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def _exchanged(weights: list[torch.nn.Parameter], others: list[Tensor]) -> Iterator[None]:
    """Run the network with other values of its trained weights, so that no second one is needed."""
    done: list[tuple[Tensor, Tensor]] = []
    try:
        for pair in zip(weights, others, strict=True):
            _exchange(*pair)
            done.append(pair)
        yield
    finally:
        for held in done:
            _exchange(*held)


@torch.no_grad()
def _exchange(one: Tensor, other: Tensor) -> None:
    spare = one.clone()
    one.copy_(other)
    other.copy_(spare)
