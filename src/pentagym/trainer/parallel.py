"""Replicas that share each step: every process computes the gradient of its part of the tree."""

import copy
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from pentagym.core.errors import InputError, RunError
from pentagym.models.local.memory import pass_capacity
from pentagym.models.local.policy import Policy
from pentagym.rollout.progress import say
from pentagym.trainer.balance import balance, pack
from pentagym.trainer.objectives import Objective
from pentagym.trainer.passes import Loss, accumulate_gradients
from pentagym.trainer.replica import Replica, gradient_norm, out_of_memory
from pentagym.trainer.sequences import Sequence
from pentagym.trainer.team import Team

_IDLE = Sequence([0, 0], [1], [0.0], 0.0)


class Everywhere:
    """In the first process, this stands for the replicas of them all."""

    def __init__(
        self, team: Team, policy: Policy, lr: float, keep_base: bool, teacher: Policy | None
    ) -> None:
        how = "FSDP: each holds a shard of the layers" if team.sharded else "DDP"
        say(f"Training in {team.size} processes on {team.device.type} ({how}).")
        self._team = team
        if team.held:  # an earlier run's model goes before this one arrives
            team.everywhere(_release)
        teacher = teacher and replace(teacher, tokenizer=None)
        team.everywhere(_start, replace(policy, tokenizer=None), lr, keep_base, teacher)

    def learn(self, objective: Objective) -> dict[str, float]:
        totals: dict[str, float] = self._team.everywhere(_call, "learn", objective)
        return totals

    def state(self, name: str) -> dict[str, Tensor]:
        team = self._team
        state: dict[str, Tensor] = (
            team.everywhere(_call, "state", name) if team.sharded else team.held.state(name)
        )
        return state

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        self._team.everywhere(_call, "restore", name, state)


def _release(team: Team) -> None:
    team.held = None
    clear_device_cache(garbage_collection=True)


def _start(team: Team, *arguments: Any) -> None:
    team.held = (_Sharded if team.sharded else _Copied)(team, *arguments)


def _call(team: Team, method: str, *arguments: Any) -> Any:
    return getattr(team.held, method)(*arguments)


class _Copied(Replica):
    """DDP. Gradients are added up once a step, so each process makes as many passes as it likes."""

    def __init__(self, team: Team, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._team = team

    def learn(self, objective: Objective) -> dict[str, float]:
        team, totals = self._team, Counter[str]()
        own = balance(objective.sequences, team.size, self.policy.on_tree)[team.rank]
        for part in team.gather(self._gradients(objective, own)):
            totals.update(part)
        self._add_up()
        return {**totals, "gradient_norm": self._step(objective.lr_factor)}

    def _add_up(self) -> None:
        whole = [weight for weight in self.weights.values() if not isinstance(weight, DTensor)]
        for weight in whole:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        for work in [dist.all_reduce(weight.grad, async_op=True) for weight in whole]:
            work.wait()


class _Sharded(_Copied):
    """FSDP. The layers are sharded; embeddings and head, which a pass calls on their own, are not.

    The first process also keeps the whole policy, to sample from and save, and keeps it current.
    """

    def __init__(self, team: Team, policy: Policy, *arguments: Any) -> None:
        self._whole = policy.trainable() if team.rank == 0 else {}
        if team.rank == 0:
            policy = _twin(policy)
        _shard(policy.network, team)
        super().__init__(team, policy, *arguments)

    def learn(self, objective: Objective) -> dict[str, float]:
        totals = super().learn(objective)
        for name, weight in self.weights.items():
            self._publish(name, _whole(weight.detach()))
        return totals

    def state(self, name: str) -> dict[str, Tensor]:
        return {key: _whole(value) for key, value in super().state(name).items()}

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        self._publish(name, state["weight"])
        weight = self.weights[name]
        if isinstance(weight, DTensor):
            layout = weight.device_mesh, weight.placements
            state = {
                key: distribute_tensor(value, *layout, src_data_rank=None) if value.ndim else value
                for key, value in state.items()
            }
        super().restore(name, state)

    @torch.no_grad()
    def _publish(self, name: str, value: Tensor) -> None:
        if self._whole:
            self._whole[name].copy_(value)

    def _gradients(self, objective: Objective, sequences: list[Sequence]) -> dict[str, float]:
        try:
            return self._passes(objective, sequences)
        except RuntimeError as error:
            if not out_of_memory(error):
                raise
            raise RunError(
                "The device is out of memory, and under FSDP a pass cannot be tried again. Use "
                "more devices, shorter rollouts, or LoRA without FSDP."
            ) from None

    def _run(
        self, policy: Policy, sequences: list[Sequence], loss: Loss, objective: Objective
    ) -> int:
        """Every pass gathers every layer, so all must make the same passes: no trunk is held."""
        if policy is not self.policy:
            return super()._run(policy, sequences, loss, objective)
        heat, entropy = objective.temperature, objective.entropy_gradient
        capacity = pass_capacity(policy.network)
        batches = pack(sequences, capacity, policy.on_tree)
        passes = max(self._team.gather(len(batches)))
        computed = sum(
            accumulate_gradients(policy, batch, loss, heat, capacity, entropy_gradient=entropy)
            for batch in batches
        )
        for _ in range(passes - len(batches)):
            accumulate_gradients(policy, [_IDLE], lambda _, s: 0 * s.logprobs.sum(), 1.0)
        return computed

    def _add_up(self) -> None:
        super()._add_up()
        for weight in self.weights.values():
            if isinstance(weight, DTensor) and weight.grad is not None:
                weight.grad *= self._team.size  # FSDP took the mean

    def _gradient_norm(self) -> Tensor:
        norms = [_whole(gradient_norm(kind)) for kind in self._kinds()]
        norm: Tensor = torch.stack(norms).norm()
        return norm


def _twin(policy: Policy) -> Policy:
    """Modules of its own over the same memory, which sharding then replaces layer by layer."""
    same: dict[int, Any] = {
        id(weight): torch.nn.Parameter(weight.detach(), weight.requires_grad)
        for weight in policy.model.parameters()
    }
    return copy.deepcopy(policy, same)


def _shard(network: Any, team: Team) -> None:
    kinds = getattr(network, "_no_split_modules", None) or ()
    layers = [module for module in network.base_model.modules() if type(module).__name__ in kinds]
    if not layers:
        raise InputError("This model does not name its layers for FSDP. Launch with --multi_gpu.")
    mesh = init_device_mesh(team.device.type, (team.size,))
    rest = set(network.parameters()) - {weight for m in layers for weight in m.parameters()}
    for layer in reversed(layers):  # inner ones first
        fully_shard(layer, mesh=mesh)
    fully_shard(network.base_model, mesh=mesh, ignored_params=rest)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
