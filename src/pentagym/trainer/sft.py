"""Supervised fine-tuning on a run folder's conversations: `pentagym sft`, and its loop."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from pentagym.core import defaults
from pentagym.core.errors import InputError, RunError
from pentagym.core.settings import (
    SFT,
    SFT_BATCH_TOKENS,
    SFT_CALL_TIMEOUT,
    SFT_MIN_STEPS,
    SFT_PASSES,
    Limits,
    SftSettings,
    takes,
)
from pentagym.models.templates.stored.resuming import keep_tool_format
from pentagym.runs.curation import Curated, Curation
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import RUN_FILE, read_run
from pentagym.system.progress import Progress, counting, say, waiting
from pentagym.system.threads import close_or_warn, run_sync
from pentagym.trainer.algorithms import CrossEntropy
from pentagym.trainer.backend import Backend, Checkpoints, join_devices, open_backend
from pentagym.trainer.curriculum import epochs
from pentagym.trainer.drop_system import dropping, shared_system
from pentagym.trainer.hyperparameters import check_model_name
from pentagym.trainer.sequences import Demonstrations, ProseParts, input_tokens, trained_tokens
from pentagym.trainer.tracking.metrics import MetricsLog, Row

OVERFITTING, OUT_OF_TIME = "the validation loss rose", "out of time"

_NOISE = 1.02  # a validation loss may be this many times another by chance
_TIMED_STEPS = 5  # fewer say too little about how long the rest will take
_WARM_UP_SHARE, _DECAY_SHARE = 0.05, 0.6
_EPOCH_STEPS = 10, 1000  # the default batch is sized to stay within these
_MAX_VALIDATIONS = 4


@dataclass(frozen=True)
class SftResult:
    loss_before: float | None
    """Nats for each assistant token of the validation conversations. None if there are none."""
    loss_after: float | None
    conversations: int
    """How many conversations there were to train on."""
    turns: int
    conversations_left_out: dict[str, int]
    turns_left_out: dict[str, int]
    """By reason, within the conversations that were kept for training."""
    model: str
    steps: int
    """The updates that `model` has had."""
    out: str
    stopped: str | None = None
    """Why that is fewer than were planned."""


@dataclass(frozen=True)
class SftBudget:
    """The limits that the plan of `distill` puts on one invocation. None is no limit."""

    steps: int | None = None
    conversations: int | None = None
    validation_conversations: int | None = None
    context: int | None = None
    deadline: float = math.inf
    """On the monotonic clock."""


@takes(*SFT, SFT_CALL_TIMEOUT)
def sft(
    run: str | Path, model: str | Path, *, out: str | Path | None = None, **keywords: Any
) -> SftResult:
    """Train a model to give the assistant turns of imported logs, or of a teacher's run.

    The arguments are those of `pentagym sft`. The same call on the same `out` resumes it, and a
    larger `steps` extends it. Raises InputError for bad input, and RunError if it cannot go on.
    """
    join_devices()
    settings = SftSettings.pick(keywords)
    curated = Curated(run, Curation.pick(keywords))
    say(f"Conversations: {curated.tally()}.")
    for warning in curated.warnings:
        say(f"Warning: {warning}")
    timeout = Limits.pick(keywords).call_timeout
    return fine_tune(curated, model, out, settings, SftBudget(), timeout=timeout)


def fine_tune(
    curated: Curated,
    model: str | Path,
    out: str | Path | None,
    settings: SftSettings,
    budget: SftBudget,
    prose: ProseParts | None = None,
    timeout: float = defaults.CALL_TIMEOUT,
) -> SftResult:
    check_model_name(model)
    settings = _with_stored(settings, out)
    dropped = shared_system(curated) if settings.drop_system else None
    backend = open_backend(model, settings, None, timeout, out)
    tool_format = keep_tool_format(backend, out)
    if dropped:
        backend.renderer = dropping(backend.renderer, dropped)
    reading = backend.renderer, budget.context or backend.context, curated.objections
    total = min(curated.counts["train"], budget.conversations or curated.counts["train"])
    chosen = curated.sample("train", budget.conversations)
    train = Demonstrations(counting(chosen, "Tokenizing", total, "conversations"), *reading, prose)
    validation = curated.sample(
        "validation", settings.eval_limit or budget.validation_conversations
    )
    held_out = Demonstrations(validation, *reading)
    _announce(curated, train, held_out)
    schedule = _schedule(train, settings, budget)

    identity = backend.describe() | tool_format | curated.describe() | _describe(settings)
    may_change = {"run": str(curated.run), "steps": schedule.steps}
    with RunFolder(out, "sft", identity, may_change) as folder:
        run_sync(_SftLoop(backend, folder, train, held_out, schedule).run())
        results = folder.record.results
        return SftResult(
            results["loss_before"],
            results["loss_after"],
            len(train),
            train.turns,
            dict(curated.left_out),
            dict(train.left_out),
            str(folder.path / "model"),
            results["steps"],
            str(folder.path),
            results.get("stopped"),
        )


@dataclass(frozen=True)
class _Schedule:
    batches: Iterator[list[int]]
    steps: int
    lr: float
    validate_every: int | None = None
    """With this, training stops once the validation loss has risen, and the better model stays."""
    deadline: float = math.inf
    """On the monotonic clock. The steps are cut to end by then, with the rate decayed."""


class _SftLoop:
    def __init__(
        self,
        backend: Backend,
        folder: RunFolder,
        train: Demonstrations,
        held_out: Demonstrations,
        schedule: _Schedule,
    ) -> None:
        self._backend, self._folder, self._schedule = backend, folder, schedule
        self._demonstrations, self._held_out = train, held_out
        self._checkpoints = Checkpoints(backend, folder.path)

    async def run(self) -> None:
        try:
            await self._run()
        finally:
            await close_or_warn(self._backend)

    async def _run(self) -> None:
        steps, results = self._schedule.steps, self._folder.record.results
        done = await self._checkpoints.restore(steps)
        if done and steps == results.get("planned_steps", results.get("steps")):
            return
        if done:
            say(f"Resuming after step {done}.")
        else:
            self._folder.save(loss_before=await self._validation_loss())
        self._folder.save(planned_steps=steps, stopped=await self._train(done))

    async def _step(self, batch: list[int], step: int, steps: int) -> Row:
        started, sequences = time.perf_counter(), self._demonstrations.sequences(batch)
        lr = self._schedule.lr * lr_factor(step, steps)
        update = await self._backend.update(sequences, CrossEntropy(), lr)
        return {
            "step": step,
            "reward": None,
            "seconds": time.perf_counter() - started,
            "loss": update.loss,
            "gradient_norm": update.gradient_norm,
            "tokens_trained": trained_tokens(sequences),
            "tokens_computed": update.computed,
            "tokens_saved": input_tokens(sequences) - update.computed,
        }

    async def _train(self, done: int) -> str | None:
        """Returns why it stopped early, if it did."""
        schedule, started = self._schedule, time.monotonic()
        log = MetricsLog(self._folder.path, done)
        step, steps, batches = done, schedule.steps, islice(schedule.batches, done, None)
        every = schedule.validate_every if len(self._held_out) else None
        with closing(log), Progress("Fine-tuning", steps, done=done) as progress:
            while step < steps:
                step += 1
                log.append(row := await self._step(next(batches), step, steps))
                progress.advance(_format_row(row, steps))
                if step - done >= _TIMED_STEPS:
                    now = time.monotonic()
                    fit = (schedule.deadline - now) / ((now - started) / (step - done))
                    steps = max(step, int(min(schedule.steps, step + fit)))
                due = every is not None and step % every == 0 and step + every // 2 < steps
                if due or step == steps or self._checkpoints.due():
                    await self._checkpoints.save(step)
                if due and not await self._export(step, if_better=True):
                    return OVERFITTING
        if not await self._export(step, if_better=every is not None):
            return OVERFITTING
        return OUT_OF_TIME if step < schedule.steps else None

    async def _export(self, step: int, *, if_better: bool) -> bool:
        """Write the model. Returns False if the one that was written earlier stays."""
        loss, results = await self._validation_loss(), self._folder.record.results
        if if_better and loss is not None and not loss <= (results.get("loss_after") or loss):
            say(f"The validation loss rose to {loss:.3f}, so step {results['steps']} is kept.")
            return False
        if loss is not None and not loss <= _NOISE * (results["loss_before"] or loss):
            raise RunError(
                f"Fine-tuning raised the validation loss from {results['loss_before']:.3f} to "
                f"{loss:.3f} by step {step}, so the model that it began with is the better one. "
                "Try a lower learning rate or fewer steps, with another --out."
            )
        await self._backend.export(self._folder.path / "model")
        self._folder.save(loss_after=loss, steps=step, planned_steps=None)
        return True

    async def _validation_loss(self) -> float | None:
        if not (count := len(self._held_out)):
            return None
        with waiting(f"Measuring the loss on {count} validation conversations"):
            loss = await self._backend.cross_entropy(self._held_out.sequences(range(count)))
        say(f"Validation loss {loss:.3f}, on {count} conversations.")
        return loss


def _describe(settings: SftSettings) -> dict[str, Any]:
    """What a resumed run must agree on."""
    described = {
        "batch_size": settings.batch_size,
        "lr": settings.learning_rate,
        "lora_rank": settings.adapter_rank,
        "seed": settings.seed,
        "eval_limit": settings.eval_limit,
    }
    return described | settings.changed(but=[*described, "full", "steps"])


def _schedule(train: Demonstrations, settings: SftSettings, budget: SftBudget) -> _Schedule:
    """What each step trains on follows from the seed, so a resumed run gets the same batches."""
    sizes, lr = train.sizes(), settings.learning_rate
    own = [tokens for _, tokens in sizes]
    tokens = batch_tokens(int(median(shared for shared, _ in sizes)), sum(own))
    if settings.batch_size:
        batches = _index_batches(len(train), settings.batch_size, settings.seed)
    else:
        batches = token_batches(own, tokens, settings.seed)
    if settings.steps:
        return _Schedule(batches, settings.steps, lr)
    epoch = steps_per_epoch(len(train), sum(own), tokens, settings.batch_size)
    steps = budget.steps or default_steps(epoch)
    return _Schedule(batches, steps, lr, validation_interval(epoch, steps), budget.deadline)


def _index_batches(total: int, size: int, seed: int) -> Iterator[list[int]]:
    """Batches of positions below `total`, without end, from shuffled epochs."""
    positions = epochs(range(total), seed)
    while True:
        yield list(islice(positions, min(size, total)))


def token_batches(sizes: Sequence[int], tokens: int, seed: int) -> Iterator[list[int]]:
    """Batches of positions whose `sizes` add up to `tokens` on average, from shuffled epochs."""
    batch: list[int] = []
    room = tokens = min(tokens, sum(sizes))
    for at in epochs(range(len(sizes)), seed):
        if batch and sizes[at] > 2 * room:
            yield batch
            # A batch's excess or shortfall goes to the next, so an epoch has a known length.
            batch, room = [], room + tokens
        batch.append(at)
        room -= sizes[at]


def lr_factor(step: int, steps: int) -> float:
    """A linear warm-up, a constant rate, and a linear decay to zero. Steps count from 1."""
    warming, decaying = step / (_WARM_UP_SHARE * steps + 1), (steps + 1 - step) / steps
    return min(1.0, warming, decaying / _DECAY_SHARE) if steps > 1 else 1.0


def batch_tokens(prefix: int, total: int) -> int:
    """How many of `total` tokens go in a batch, beside a shared prefix that each step computes."""
    fewest, most = _EPOCH_STEPS
    wanted = max(SFT_BATCH_TOKENS, prefix, total // most)
    return max(1, min(wanted, total // fewest))


def steps_per_epoch(conversations: int, total: int, tokens: int, batch_size: int | None) -> int:
    if batch_size:
        return math.ceil(conversations / batch_size)
    return min(conversations, math.ceil(total / tokens))


def default_steps(epoch: int) -> int:
    return max(SFT_MIN_STEPS, SFT_PASSES * epoch)


def validation_interval(epoch: int, steps: int) -> int:
    """A model can overfit only what it has seen before, so validate at most once an epoch."""
    return max(epoch, math.ceil(steps / _MAX_VALIDATIONS))


def _with_stored(settings: SftSettings, out: str | Path | None) -> SftSettings:
    """A run that has trained keeps its batch size and rate, even if the defaults have changed."""
    earlier = stored_settings(out, "checkpoints")
    batch_size = settings.batch_size or earlier.get("batch_size")
    return replace(settings, batch_size=batch_size, lr=settings.lr or earlier.get("lr"))


def stored_settings(out: str | Path | None, checkpoints: str) -> dict[str, Any]:
    """The settings of the run in `out`, if it has got as far as the folder `checkpoints`."""
    folder = Path(out or "").expanduser()
    started = out and (folder / RUN_FILE).is_file() and (folder / checkpoints).is_dir()
    return dict(read_run(folder).settings) if started else {}


def _announce(curated: Curated, train: Demonstrations, held_out: Demonstrations) -> None:
    if not len(train):
        reasons = train.left_out_text()
        raise InputError(f"{curated.run} has no turn that this model can learn{reasons}.")
    say(f"Assistant turns: {train.turns} to train on{train.left_out_text()}.")
    if held_out.left_out:
        say(f"For the validation loss: {held_out.turns} turns{held_out.left_out_text()}.")


def _format_row(row: Row, steps: int) -> str:
    saved = row["tokens_saved"] / (row["tokens_saved"] + row["tokens_computed"])
    return (
        f"step {row['step']:>{len(str(steps))}}/{steps}  loss {row['loss']:.3f}"
        f"  saved {saved:.0%}  {row['seconds']:.1f}s"
    )
