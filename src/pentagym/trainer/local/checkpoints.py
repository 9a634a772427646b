"""Save and restore the learner, and write the finished model. Nothing is pickled."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pentagym.core.errors import InputError, RunError, describe
from pentagym.models.local.policy import Policy
from pentagym.system.files import atomic, atomic_folder
from pentagym.trainer.local.learner import Learner
from pentagym.trainer.local.replica import out_of_memory

_SAVING_SHARE = 0.03


class Checkpoints:
    """Keeps the latest one. It saves after any step unless that would take 3% of the run's time."""

    def __init__(self, folder: Path, learner: Learner) -> None:
        self._folder = folder / "checkpoints"
        self._learner = learner
        self._next_due = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._next_due

    def save(self, step: int) -> None:
        started, learner = time.monotonic(), self._learner
        tensors = {"version": torch.tensor(learner.policy.version)}
        for name in learner.policy.trainable():
            state = learner.state(name)
            tensors |= {f"{key}/{name}": value.cpu().contiguous() for key, value in state.items()}
        path = self._folder / f"step-{step:06}.safetensors"
        with atomic(path) as draft, as_os_error():
            self._folder.mkdir(exist_ok=True)
            save_file(tensors, draft)
        # This also clears away drafts that a kill left behind.
        for other in [*self._folder.glob("step-*"), *self._folder.glob(".*")]:
            if other != path:
                other.unlink()
        self._next_due = started + (time.monotonic() - started) / _SAVING_SHARE

    def restore(self) -> int:
        """Load the latest checkpoint, and return its step; 0 if there is none."""
        steps = {int(path.stem[5:]): path for path in self._folder.glob("step-*.safetensors")}
        if not steps and (model := self._folder.with_name("model")).exists():
            raise InputError(
                f"{model} has no checkpoint to go on from, and starting again would replace it. "
                "To train it further, give it as --model, with another --out."
            )
        if not steps:
            return 0
        try:
            self._load(load_file(steps[max(steps)]))
        except (SafetensorError, KeyError, RuntimeError) as error:
            if out_of_memory(error):
                raise RunError("The device is out of memory for the checkpoint.") from None
            raise InputError(f"{steps[max(steps)]} is damaged ({describe(error)}).") from None
        return max(steps)

    def _load(self, tensors: dict[str, torch.Tensor]) -> None:
        learner = self._learner
        learner.policy.version = int(tensors.pop("version"))
        by_weight: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            by_weight[name][kind] = value
        for name, weight in learner.policy.trainable().items():
            if by_weight[name]["weight"].shape != weight.shape:
                raise RuntimeError(f"{name} has another shape")
            learner.restore(name, by_weight[name])


def save_model(policy: Policy, folder: Path) -> None:
    """Write `model/`. It is whole or absent, and the checkpoint can always make it again."""
    with atomic_folder(folder / "model") as draft, as_os_error():
        policy.save(draft)


@contextmanager
def as_os_error() -> Iterator[None]:
    """safetensors reports a full disk with an error of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from None
