"""Replicas that share each step: every process computes the gradient of its part of the tree.

MERGED: The processes of one launch. The first gives orders, and all carry each one out together.

MERGED: Cut a step's sequences into parts of like cost, keeping those that share a prefix together.
"""

import copy
import io
import os
import pickle
import signal
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from pentagym.core import secrets
from pentagym.core.errors import InputError, PentagymError, RunError, describe, with_own_frames
from pentagym.models.local.memory import pass_capacity
from pentagym.models.local.policy import Policy
from pentagym.system.progress import say
from pentagym.trainer.local.objectives import Objective
from pentagym.trainer.local.passes import Loss, accumulate_gradients
from pentagym.trainer.local.replica import Replica, gradient_norm, out_of_memory
from pentagym.trainer.sequences import TokenSequence, common_length


class ProcessGroup:
    def __init__(self) -> None:
        state = PartialState(cpu=not torch.cuda.is_available())
        self.rank: int = state.process_index
        self.size: int = state.num_processes
        self.device: torch.device = state.device
        self.sharded = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        self.held: Any = None
        """What this process keeps from one order to the next."""
        # Sampling may take hours. NCCL would spin while it waited, and then time out.
        self._orders = dist.new_group(backend="gloo", timeout=timedelta(days=365))
        self._midway = False

    def everywhere(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run `function(team, *arguments)` in every process. Returns the first's result."""
        if self._midway:
            raise RunError("The processes are out of step after an earlier error. Launch again.")
        order, tensors = _pack((function, arguments))
        self._midway = True
        try:
            dist.broadcast_object_list([sys.path, order], 0, self._orders)
            for tensor in tensors:
                dist.broadcast(tensor.to(self.device).contiguous(), 0)
            result = function(self, *arguments)
        except RuntimeError as error:
            if not _is_lost_peer(error):
                raise
            raise RunError(f"Another process of this launch stopped. ({describe(error)})") from None
        self._midway = False
        return result

    def gather(self, value: Any) -> list[Any]:
        """Every process's value."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self._orders)
        return values

    def follow(self) -> NoReturn:
        for number in (signal.SIGINT, signal.SIGTERM):  # Python's handlers wait for torch to return
            signal.signal(number, signal.SIG_DFL)
        try:
            while self._obey():
                pass
        except BaseException as error:
            if not _is_lost_peer(error):
                cause = str(error) if isinstance(error, PentagymError) else with_own_frames(error)
                say(secrets.redact_text(f"Error in process {self.rank}: {cause}"))
            # An orderly exit could wait for the others. Closed sockets are what tells them.
            os._exit(1)
        dist.destroy_process_group()
        sys.exit(0)

    def dismiss(self) -> None:
        if self._midway:
            return
        try:
            dist.broadcast_object_list([None, None], 0, self._orders)
        except RuntimeError:  # the launcher has ended them already
            return
        dist.destroy_process_group()

    def _obey(self) -> bool:
        message: list[Any] = [None, None]
        dist.broadcast_object_list(message, 0, self._orders)
        path, order = message
        if order is None:
            return False
        sys.path += [folder for folder in path if folder not in sys.path]
        function, arguments = _Unpickler(order, self.device).load()
        function(self, *arguments)
        return True


def _pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """Tensors are left out, to go from device to device. A whole model is sent in this way."""
    tensors: dict[int, Tensor] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            tensors.setdefault(id(item), item)
            trained = item.requires_grad if isinstance(item, torch.nn.Parameter) else None
            return id(item), tuple(item.shape), item.dtype, trained

    # The other processes have not loaded the files that `file.py:name` names.
    for name, module in list(sys.modules.items()):
        if name.startswith("pentagym_env_"):
            cloudpickle.register_pickle_by_value(module)
    stream = io.BytesIO()
    try:
        Pickler(stream).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The model or the loss function cannot be sent to other processes ({describe(error)})."
        ) from None
    return stream.getvalue(), [tensor.detach() for tensor in tensors.values()]


class _Unpickler(pickle.Unpickler):
    """It meets tensors in the order in which they were packed, and so are sent."""

    def __init__(self, order: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(order))
        self._device = device
        self._received: dict[int, Tensor] = {}

    def persistent_load(self, pid: Any) -> Tensor:
        key, shape, dtype, trained = pid
        if key not in self._received:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            dist.broadcast(tensor, 0)
            self._received[key] = tensor if trained is None else torch.nn.Parameter(tensor, trained)
        return self._received[key]


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def pack(sequences: list[TokenSequence], capacity: int, on_tree: bool) -> list[list[TokenSequence]]:
    """Parts that each compute at most `capacity` tokens in one pass. A longer sequence is alone."""
    return _Cutter(sequences, on_tree, padded=not on_tree).cut(capacity)


def balance(sequences: list[TokenSequence], count: int, on_tree: bool) -> list[list[TokenSequence]]:
    """Exactly `count` parts, perhaps empty, whose largest computes as few tokens as cuts allow."""
    cutter = _Cutter(sequences, on_tree, padded=False)
    limits = range(sum(len(sequence.ids) for sequence in sequences) + 1)
    parts = cutter.cut(bisect_left(limits, True, key=lambda n: len(cutter.cut(n)) <= count))
    return parts + [[] for _ in range(count - len(parts))]


class _Cutter:
    """In sorted order every subtree is one run, and a sequence shares most with its neighbour."""

    def __init__(self, sequences: list[TokenSequence], on_tree: bool, padded: bool) -> None:
        self._padded = padded
        if on_tree:
            self._ordered = sorted(sequences, key=lambda sequence: sequence.inputs)
            pairs = pairwise(sequence.inputs for sequence in self._ordered)
            self._shared = [0] + [common_length(*pair) for pair in pairs]
        else:
            self._ordered = sorted(sequences, key=lambda sequence: -len(sequence.ids))
            self._shared = [0] * len(sequences)

    def cut(self, limit: int) -> list[list[TokenSequence]]:
        parts: list[list[TokenSequence]] = []
        cost = 0
        for sequence, shared in zip(self._ordered, self._shared, strict=False):
            widest = parts[-1][0] if self._padded and parts else sequence
            cost += len(widest.ids) - 1 - shared
            if not parts or cost > limit:
                parts.append([])
                cost = len(sequence.ids) - 1
            parts[-1].append(sequence)
        return parts


_IDLE = TokenSequence([0, 0], [1], [0.0], 0.0)


class Distributed:
    """In the first process, this stands for the replicas of them all."""

    def __init__(
        self, team: ProcessGroup, policy: Policy, lr: float, keep_base: bool, teacher: Policy | None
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


def _release(team: ProcessGroup) -> None:
    team.held = None
    clear_device_cache(garbage_collection=True)


def _start(team: ProcessGroup, *arguments: Any) -> None:
    team.held = (_Sharded if team.sharded else _Copied)(team, *arguments)


def _call(team: ProcessGroup, method: str, *arguments: Any) -> Any:
    return getattr(team.held, method)(*arguments)


class _Copied(Replica):
    """DDP. Gradients are added up once a step, so each process makes as many passes as it likes."""

    def __init__(self, team: ProcessGroup, *arguments: Any) -> None:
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

    def __init__(self, team: ProcessGroup, policy: Policy, *arguments: Any) -> None:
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

    def _gradients(self, objective: Objective, sequences: list[TokenSequence]) -> dict[str, float]:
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
        self, policy: Policy, sequences: list[TokenSequence], loss: Loss, objective: Objective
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


def _shard(network: Any, team: ProcessGroup) -> None:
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
