"""Training in several processes, with DDP or FSDP, under `accelerate launch`.

Rank 0 runs the training loop and broadcasts each call, which all ranks then make together. Every
rank computes the gradient of its part of the step's token tree.
"""

import copy
import io
import math
import os
import pickle
import signal
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from pentagym.core import secrets
from pentagym.core.errors import InputError, PentagymError, RunError, describe, with_own_frames
from pentagym.models.local.head import head_inputs
from pentagym.models.local.memory import pass_capacity
from pentagym.models.local.policy import Policy
from pentagym.models.local.quantized import is_quantized
from pentagym.models.local.tree.long_rope import long_rope_threshold
from pentagym.system.progress import say
from pentagym.trainer.local.micro_batches import balance, pack
from pentagym.trainer.local.objectives import Objective
from pentagym.trainer.local.passes import BatchLoss, accumulate_gradients
from pentagym.trainer.local.replica import Replica, gradient_norm, out_of_memory
from pentagym.trainer.sequences import TokenSequence

_IDLE = TokenSequence([0, 0], [1], [0.0], 0.0)


class ProcessGroup:
    def __init__(self) -> None:
        state = PartialState(cpu=not torch.cuda.is_available())
        self.rank: int = state.process_index
        self.size: int = state.num_processes
        self.device: torch.device = state.device
        self.sharded = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        self.replica: Any = None
        """This rank's replica, which lasts from one call to the next."""
        # Sampling may take hours. NCCL would spin while it waited, and then time out.
        self._control = dist.new_group(backend="gloo", timeout=timedelta(days=365))
        self._in_call = False

    def run_on_all(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run `function(group, *arguments)` on every rank. Returns the result of rank 0."""
        if self._in_call:
            raise RunError("The processes are out of step after an earlier error. Launch again.")
        payload, tensors = _serialize((function, arguments))
        self._in_call = True
        try:
            dist.broadcast_object_list([sys.path, payload], 0, self._control)
            for tensor in tensors:
                dist.broadcast(tensor.to(self.device).contiguous(), 0)
            result = function(self, *arguments)
        except RuntimeError as error:
            if not _is_lost_peer(error):
                raise
            raise RunError(f"Another process of this launch stopped. ({describe(error)})") from None
        self._in_call = False
        return result

    def gather(self, value: Any) -> list[Any]:
        """Every process's value."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self._control)
        return values

    def follow(self) -> NoReturn:
        """On the other ranks: make the calls that rank 0 broadcasts, until it shuts down."""
        for number in (signal.SIGINT, signal.SIGTERM):  # Python's handlers wait for torch to return
            signal.signal(number, signal.SIG_DFL)
        try:
            while self._serve_one():
                pass
        except BaseException as error:
            if not _is_lost_peer(error):
                cause = str(error) if isinstance(error, PentagymError) else with_own_frames(error)
                say(secrets.redact_text(f"Error in process {self.rank}: {cause}"))
            # An orderly exit could wait for the others. Closed sockets are what tells them.
            os._exit(1)
        dist.destroy_process_group()
        sys.exit(0)

    def shut_down(self) -> None:
        if self._in_call:
            return
        try:
            dist.broadcast_object_list([None, None], 0, self._control)
        except RuntimeError:  # the launcher has ended them already
            return
        dist.destroy_process_group()

    def _serve_one(self) -> bool:
        message: list[Any] = [None, None]
        dist.broadcast_object_list(message, 0, self._control)
        path, payload = message
        if payload is None:
            return False
        sys.path += [folder for folder in path if folder not in sys.path]
        function, arguments = _Unpickler(payload, self.device).load()
        function(self, *arguments)
        return True


class Distributed:
    """On rank 0, this stands for the replicas of all ranks."""

    def __init__(
        self, group: ProcessGroup, policy: Policy, keep_base: bool, teacher: Policy | None
    ) -> None:
        if group.sharded and is_quantized(policy.network):
            raise InputError("FSDP does not shard 4-bit weights. Launch with --multi_gpu.")
        how = "FSDP: each holds a shard of the layers" if group.sharded else "DDP"
        say(f"Training in {group.size} processes on {group.device.type} ({how}).")
        self._group = group
        if group.replica:  # an earlier run's model goes before this one arrives
            group.run_on_all(_release)
        teacher = teacher and replace(teacher, tokenizer=None)
        group.run_on_all(_start, replace(policy, tokenizer=None), keep_base, teacher)

    def learn(self, objective: Objective, lr: float) -> dict[str, float]:
        totals: dict[str, float] = self._group.run_on_all(_call, "learn", objective, lr)
        return totals

    def state(self, name: str) -> dict[str, Tensor]:
        group = self._group
        state: dict[str, Tensor] = (
            group.run_on_all(_call, "state", name) if group.sharded else group.replica.state(name)
        )
        return state

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        self._group.run_on_all(_call, "restore", name, state)


def _release(group: ProcessGroup) -> None:
    group.replica = None
    clear_device_cache(garbage_collection=True)


def _start(group: ProcessGroup, *arguments: Any) -> None:
    group.replica = (_FsdpReplica if group.sharded else _DdpReplica)(group, *arguments)


def _call(group: ProcessGroup, method: str, *arguments: Any) -> Any:
    return getattr(group.replica, method)(*arguments)


class _DdpReplica(Replica):
    """DDP. Gradients are added up once a step, so each process makes as many passes as it likes."""

    def __init__(self, group: ProcessGroup, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group = group

    def learn(self, objective: Objective, lr: float) -> dict[str, float]:
        group, totals = self._group, Counter[str]()
        own = balance(objective.sequences, group.size, self.policy.on_tree)[group.rank]
        for part in group.gather(self._gradients(objective, own)):
            totals.update(part)
        self._all_reduce()
        return {**totals, "gradient_norm": self._step(lr)}

    def _all_reduce(self) -> None:
        whole = [weight for weight in self.weights.values() if not isinstance(weight, DTensor)]
        for weight in whole:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        for work in [dist.all_reduce(weight.grad, async_op=True) for weight in whole]:
            work.wait()


class _FsdpReplica(_DdpReplica):
    """FSDP. The layers are sharded; embeddings and head, which a pass calls on their own, are not.

    Rank 0 also keeps the whole policy, to sample from and save, and keeps it current.
    """

    def __init__(self, group: ProcessGroup, policy: Policy, *arguments: Any) -> None:
        self._whole = policy.trainable() if group.rank == 0 else {}
        if group.rank == 0:
            policy = _shallow_copy(policy)
        _check_head(policy.network, policy.on_tree)
        _shard(policy.network, group, policy.mixed)
        super().__init__(group, policy, *arguments)

    def learn(self, objective: Objective, lr: float) -> dict[str, float]:
        threshold = long_rope_threshold(self.policy.network) or math.inf
        if any(len(sequence.inputs) > threshold for sequence in objective.sequences):
            raise RunError(  # it would take this rank more passes than the others
                f"Under FSDP, this model (LongRoPE) trains on at most {threshold:,} tokens. "
                "Launch with --multi_gpu."
            )
        totals = super().learn(objective, lr)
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
        self, policy: Policy, sequences: list[TokenSequence], loss: BatchLoss, objective: Objective
    ) -> int:
        """Every pass gathers every layer, so all ranks make the same passes and hold no prefix."""
        if policy is not self.policy:
            return super()._run(policy, sequences, loss, objective)
        temperature, entropy = objective.temperature, objective.entropy_gradient
        capacity = pass_capacity(policy.network)
        batches = pack(sequences, capacity, policy.on_tree)
        passes = max(self._group.gather(len(batches)))
        computed = sum(
            accumulate_gradients(
                policy, batch, loss, temperature, capacity, entropy_gradient=entropy
            )
            for batch in batches
        )
        for _ in range(passes - len(batches)):
            accumulate_gradients(policy, [_IDLE], lambda _, s: 0 * s.logprobs.sum(), 1.0)
        return computed

    def _all_reduce(self) -> None:
        super()._all_reduce()
        for weight in self.weights.values():
            if isinstance(weight, DTensor) and weight.grad is not None:
                weight.grad *= self._group.size  # FSDP took the mean

    def _gradient_norm(self) -> Tensor:
        norms = [_whole(gradient_norm(weights)) for weights in self._weight_groups()]
        norm: Tensor = torch.stack(norms).norm()
        return norm


def _shallow_copy(policy: Policy) -> Policy:
    """New modules over the same memory, which sharding then replaces layer by layer."""
    same: dict[int, Any] = {
        id(weight): torch.nn.Parameter(weight.detach(), weight.requires_grad)
        for weight in policy.model.parameters()
    }
    return copy.deepcopy(policy, same)


@torch.no_grad()
def _check_head(network: Any, on_tree: bool) -> None:
    """`own_logits` runs the layers once for each chunk, and the ranks have unequal chunks."""
    ids = torch.tensor([_IDLE.ids], device=network.device)
    if not (on_tree or head_inputs(network, ids, [0], [0])[1]):
        raise InputError("FSDP cannot compute this model's logits. Launch with --multi_gpu.")


def _shard(network: Any, group: ProcessGroup, mixed: bool) -> None:
    kinds = getattr(network, "_no_split_modules", None) or ()
    # Not a vision tower's, which the ranks run unequally often.
    layers = [m for m in network.get_decoder().modules() if type(m).__name__ in kinds]
    if not layers:
        raise InputError("This model does not name its layers for FSDP. Launch with --multi_gpu.")
    mesh = init_device_mesh(group.device.type, (group.size,))
    rest = set(network.parameters()) - {weight for m in layers for weight in m.parameters()}
    # Gathered in bf16, a layer needs no cast, which the backward pass would hold unsharded.
    half = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    precision = half if mixed else MixedPrecisionPolicy()
    for layer in reversed(layers):  # inner ones first
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(network.base_model, mesh=mesh, ignored_params=rest)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _serialize(value: Any) -> tuple[bytes, list[Tensor]]:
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
    """Receives the tensors, in the order in which `_serialize` met them."""

    def __init__(self, payload: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(payload))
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
