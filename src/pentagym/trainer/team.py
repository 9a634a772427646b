"""The processes of one launch. The first gives orders, and all carry each one out together."""

import io
import os
import pickle
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from pentagym.core import secrets
from pentagym.core.errors import InputError, PentagymError, RunError, describe
from pentagym.core.tracebacks import with_own_frames
from pentagym.rollout.progress import say


class Team:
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
