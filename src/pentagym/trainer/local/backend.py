"""The `Backend` on torch. Each of its methods does its tensor work on the torch thread."""

import atexit
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from pentagym.core.errors import InputError, RunError, require
from pentagym.core.settings import TrainingSettings
from pentagym.models.local.engines import TreeEngine
from pentagym.models.local.model import LocalSampler
from pentagym.models.local.policy import TORCH_THREAD, Policy, load_policy, on_torch_thread
from pentagym.models.pretrained import describe_local, local_name
from pentagym.models.templates.arguments import describe_template_args, set_template_args
from pentagym.system.files import atomic_folder
from pentagym.trainer.algorithms import Algorithm, CrossEntropy, Loss
from pentagym.trainer.local import passes
from pentagym.trainer.local.checkpoints import load_checkpoint, save_checkpoint, stored_weights
from pentagym.trainer.local.objectives import Likelihood, PolicyGradient
from pentagym.trainer.local.replica import Optimizer, Replica
from pentagym.trainer.sequences import TokenSequence, trained_tokens
from pentagym.trainer.tracking.metrics import Update

if TYPE_CHECKING:
    from pentagym.trainer.local.distributed import ProcessGroup

process_group: "ProcessGroup | None" = None
"""None in a process that trains alone."""


class LocalBackend:
    """The sampler and the optimiser share one copy of the weights."""

    def __init__(
        self, name: str, policy: Policy, keep_base: bool = False, teacher: Policy | None = None
    ) -> None:
        """`keep_base` copies the trained weights as they are now, for a KL term."""
        if teacher is not None:
            check_same_tokenizer(policy, teacher)
        self.policy, self.tokenizer, self.context = policy, policy.tokenizer, policy.context
        self.vocab_size: int = policy.network.config.get_text_config().vocab_size
        self.renderer = policy.renderer()
        self._description = describe_local(name) | describe_template_args(policy.tokenizer)
        self._teacher = teacher
        keep = process_group is None  # other ranks have none of rank 0's activations
        self._tree = TreeEngine(policy, keep_activations=keep) if policy.on_tree else None
        self._sampler = LocalSampler(policy, self._tree)
        self._optimizer = _optimizer(policy, keep_base, teacher)
        self._previous: dict[str, Tensor] = {}

    @property
    def version(self) -> int:
        return self.policy.version

    @property
    def computed(self) -> int:
        return self._sampler.engine.computed

    def describe(self) -> dict[str, str]:
        return self._description

    def sampler(self) -> LocalSampler:
        return self._sampler

    async def update(self, sequences: list[TokenSequence], loss: Loss, lr: float) -> Update:
        return await on_torch_thread(self._update, sequences, loss, lr)

    async def cross_entropy(self, sequences: list[TokenSequence]) -> float:
        return await on_torch_thread(passes.cross_entropy, self.policy, sequences)

    async def save(self, folder: Path, step: int) -> float:
        def timed() -> float:
            started = time.monotonic()
            save_checkpoint(folder, step, self.policy, self._optimizer)
            return time.monotonic() - started

        return await on_torch_thread(timed)

    async def load(self, folder: Path) -> int:
        return await on_torch_thread(load_checkpoint, folder, self.policy, self._optimizer)

    async def export(self, folder: Path) -> None:
        def write() -> None:
            with atomic_folder(folder) as draft:
                self.policy.save(draft)

        await on_torch_thread(write)

    # The next three are for inference servers: see `servers.logprob_check.ServableBackend`.

    async def export_adapter(self, folder: Path) -> None:
        # Left to decide about embeddings, peft would ask the Hugging Face Hub every time.
        await on_torch_thread(
            self.policy.model.save_pretrained, folder, save_embedding_layers=False
        )

    async def snapshot(self) -> None:
        def copy() -> None:
            self._previous = {n: w.detach().clone() for n, w in self.policy.trainable().items()}

        await on_torch_thread(copy)

    async def logprob_gap(
        self,
        sequences: list[TokenSequence],
        temperature: float,
        weights: Literal["current", "base", "snapshot"] = "current",
    ) -> float:
        def measure() -> float:
            own, values = self.policy.trainable(), self._previous if weights == "snapshot" else {}
            if weights == "base":
                values = {name: torch.zeros_like(weight) for name, weight in own.items()}
            with _replaced(own, values):
                ours = torch.cat(passes.score(self.policy, sequences, temperature))
            sampled = ours.new_tensor([value for s in sequences for value in s.logprobs])
            return (ours - sampled).abs().mean().item()

        if weights == "snapshot" and not self._previous:
            return math.inf
        return await on_torch_thread(measure)

    def _update(self, sequences: list[TokenSequence], loss: Loss, lr: float) -> Update:
        # In one job with the update, or rollouts in flight would fill the KV cache again first.
        activations = self._tree.take_activations() if self._tree else None
        if not sequences:
            return Update()
        if isinstance(loss, CrossEntropy):
            sums = self._optimizer.learn(Likelihood(sequences), lr)
        else:
            if self._teacher is not None:
                _check_teacher_can_score(self._teacher, sequences)
            sums = self._optimizer.learn(PolicyGradient(sequences, loss, activations), lr)
        self.policy.version += 1
        return _summarize(sums, trained_tokens(sequences))


def open_local(
    model: str | Path,
    settings: TrainingSettings,
    algorithm: Algorithm | None,
    teacher: str | Path | None,
    checkpoints: Path | None = None,
) -> LocalBackend:
    """A run that resumes from `checkpoints` adapts the layers that it adapted before."""

    def load() -> LocalBackend:
        name = local_name(model)
        policy = load_policy(
            name,
            lora_rank=settings.adapter_rank,
            full=settings.full,
            load_in_4bit=settings.load_in_4bit,
            image_size=settings.image_size,
            seed=settings.seed,
            resumed=stored_weights(checkpoints) if checkpoints else (),
        )
        set_template_args(policy.tokenizer, settings.template_args)
        loaded = (
            None
            if teacher is None
            else load_policy(local_name(teacher), image_size=settings.image_size)
        )
        return LocalBackend(name, policy, bool(algorithm and algorithm.kl), loaded)

    return TORCH_THREAD.submit(load).result()


def join_process_group() -> None:
    """Only rank 0 returns. The other ranks share in its updates until it exits."""
    global process_group
    if process_group:
        return
    require("cloudpickle", "train")
    from pentagym.trainer.local.distributed import ProcessGroup

    process_group = ProcessGroup()
    if process_group.rank:
        process_group.follow()
    atexit.register(process_group.shut_down)


def _optimizer(policy: Policy, keep_base: bool, teacher: Policy | None) -> Optimizer:
    if process_group is None:
        return Replica(policy, keep_base, teacher)
    from pentagym.trainer.local.distributed import Distributed

    return Distributed(process_group, policy, keep_base, teacher)


def _summarize(sums: dict[str, float], tokens: int) -> Update:
    means = {name: value / tokens for name, value in sums.items()}
    fresh = tokens - sums.get("stale", tokens)
    return Update(
        computed=int(sums["computed"]),
        loss=sums["loss"],
        gradient_norm=sums["gradient_norm"],
        logprob_gap=sums["fresh_gap"] / fresh if fresh else None,
        entropy=means.get("entropy"),
        kl=means.get("kl"),
        teacher_kl=means.get("teacher_kl"),
        stale_tokens=means.get("stale"),
        truncated_tokens=means.get("truncated"),
    )


@contextmanager
def _replaced(weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> Iterator[None]:
    own = {name: weights[name].data for name in values}
    try:
        for name, value in values.items():
            weights[name].data = value
        yield
    finally:
        for name, value in own.items():
            weights[name].data = value


def check_same_tokenizer(policy: Policy, teacher: Policy) -> None:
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


def _check_teacher_can_score(teacher: Policy, sequences: list[TokenSequence]) -> None:
    if isinstance(teacher.images, str) and any(sequence.images for sequence in sequences):
        raise RunError(f"The teacher cannot take an image: {teacher.images}.")
    if (longest := max(len(sequence.ids) for sequence in sequences)) > teacher.context:
        raise RunError(
            f"A rollout has {longest:,} tokens, but the teacher's context is {teacher.context:,}."
        )
    # Models of one family pad their vocabularies to different sizes.
    known = teacher.network.get_input_embeddings().num_embeddings
    if (highest := max(max(sequence.ids) for sequence in sequences)) >= known:
        raise RunError(f"The model sampled id {highest}, and the teacher's ids end at {known - 1}.")
