"""The supervised loop: raise the probability of demonstrated replies."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from pentagym.core.errors import InputError, RunError
from pentagym.models.local.policy import TORCH_THREAD, Policy
from pentagym.runs.folder import RunFolder
from pentagym.system.progress import Progress, say, waiting
from pentagym.trainer.demonstrations import Demonstrations
from pentagym.trainer.local.checkpoints import Checkpoints, save_model
from pentagym.trainer.local.learner import Learner
from pentagym.trainer.local.objectives import Likelihood
from pentagym.trainer.local.passes import mean_surprise
from pentagym.trainer.schedule import lr_factor
from pentagym.trainer.tracking.metrics import MetricsLog, Row

OVERFITTING, OUT_OF_TIME = "the validation loss rose", "out of time"

_NOISE = 1.02  # a validation loss may be this many times another by chance
_TIMED_STEPS = 5  # fewer say too little about how long the rest will take


@dataclass(frozen=True)
class Schedule:
    batches: Iterator[list[int]]
    steps: int
    validate_every: int | None = None
    """With this, training stops once the validation loss has risen, and the better model stays."""
    deadline: float = math.inf
    """On the monotonic clock. The steps are cut to end by then, with the rate decayed."""


class Imitation:
    def __init__(
        self, policy: Policy, folder: RunFolder, lr: float, held_out: Demonstrations
    ) -> None:
        self._policy, self._folder, self._held_out = policy, folder, held_out
        self._learner = Learner(policy, lr)
        self._checkpoints = Checkpoints(folder.path, self._learner)

    def run(self, train: Demonstrations, schedule: Schedule) -> None:
        done, steps = TORCH_THREAD.submit(self._checkpoints.restore).result(), schedule.steps
        results = self._folder.run["results"]
        if done > steps:
            raise InputError(f"{self._folder.path} is at step {done}, past --steps {steps}.")
        if done and steps == results.get("planned_steps", results.get("steps")):
            return
        if done:
            say(f"Resuming after step {done}.")
        else:
            self._folder.save(loss_before=self._validation_loss())
        stopped = self._train(train, schedule, done)
        self._folder.save(planned_steps=steps, stopped=stopped)

    def _train(self, train: Demonstrations, schedule: Schedule, done: int) -> str | None:
        """Returns why it stopped early, if it did."""
        metrics, started = MetricsLog(self._folder.path, done), time.monotonic()
        step, steps, batches = done, schedule.steps, islice(schedule.batches, done, None)
        every = schedule.validate_every if len(self._held_out) else None
        with closing(metrics), Progress("Fine-tuning", steps, done=done) as progress:
            while step < steps:
                step += 1
                metrics.append(row := self._step(train, next(batches), step, steps))
                progress.advance(_format_row(row, steps))
                if step - done >= _TIMED_STEPS:
                    fit = (schedule.deadline - time.monotonic()) / _each(started, step - done)
                    steps = max(step, int(min(schedule.steps, step + fit)))
                due = every is not None and step % every == 0 and step + every // 2 < steps
                if due or step == steps or self._checkpoints.due():
                    TORCH_THREAD.submit(self._checkpoints.save, step).result()
                if due and not self._keep(step, if_better=True):
                    return OVERFITTING
        if not self._keep(step, if_better=every is not None):
            return OVERFITTING
        return OUT_OF_TIME if step < schedule.steps else None

    def _step(self, train: Demonstrations, batch: list[int], step: int, steps: int) -> Row:
        started = time.perf_counter()
        objective = Likelihood(train.sequences(batch), lr_factor(step, steps))
        update = TORCH_THREAD.submit(self._learner.imitate, objective).result()
        return {"step": step, "reward": None, "seconds": time.perf_counter() - started} | update

    def _keep(self, step: int, *, if_better: bool) -> bool:
        """Write the model. Returns False if the one that was written earlier stays."""
        loss, results = self._validation_loss(), self._folder.run["results"]
        if if_better and loss is not None and not loss <= (results.get("loss_after") or loss):
            say(f"The validation loss rose to {loss:.3f}, so step {results['steps']} is kept.")
            return False
        if loss is not None and not loss <= _NOISE * (results["loss_before"] or loss):
            raise RunError(
                f"Fine-tuning raised the validation loss from {results['loss_before']:.3f} to "
                f"{loss:.3f} by step {step}, so the model that it began with is the better one. "
                "Try a lower learning rate or fewer steps, with another --out."
            )
        TORCH_THREAD.submit(save_model, self._policy, self._folder.path).result()
        self._folder.save(loss_after=loss, steps=step, planned_steps=None)
        return True

    def _validation_loss(self) -> float | None:
        if not (count := len(self._held_out)):
            return None
        with waiting(f"Measuring the loss on {count} validation conversations"):
            sequences = self._held_out.sequences(range(count))
            loss = TORCH_THREAD.submit(mean_surprise, self._policy, sequences).result()
        say(f"Validation loss {loss:.3f}, on {count} conversations.")
        return loss


def _each(started: float, steps: int) -> float:
    return (time.monotonic() - started) / steps


def _format_row(row: Row, steps: int) -> str:
    saved = row["tokens_saved"] / (row["tokens_saved"] + row["tokens_computed"])
    return (
        f"step {row['step']:>{len(str(steps))}}/{steps}  loss {row['loss']:.3f}"
        f"  saved {saved:.0%}  {row['seconds']:.1f}s"
    )
