"""The supervised loop: raise the probability of demonstrated replies."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from pentagym.core.errors import InputError
from pentagym.models.local.policy import TORCH_THREAD, Policy
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.progress import Progress, say
from pentagym.trainer.checkpoints import Checkpoints, save_model
from pentagym.trainer.demonstrations import Demonstrations
from pentagym.trainer.learner import Learner
from pentagym.trainer.metrics import MetricsLog, Row
from pentagym.trainer.passes import mean_surprise
from pentagym.trainer.schedule import index_batches


class Imitation:
    def __init__(self, policy: Policy, folder: RunFolder, lr: float) -> None:
        self._policy, self._folder = policy, folder
        self._learner = Learner(policy, lr)
        self._checkpoints = Checkpoints(folder.path, self._learner)

    def run(
        self, train: Demonstrations, held_out: Demonstrations, steps: int, size: int, seed: int
    ) -> None:
        done = TORCH_THREAD.submit(self._checkpoints.restore).result()
        if done > steps:
            raise InputError(f"{self._folder.path} is at step {done}, past --steps {steps}.")
        if done == steps == self._folder.run["results"].get("steps"):
            return
        if done:
            say(f"Resuming after step {done}.")
        else:
            self._folder.save(loss_before=self._held_out_loss(held_out))
        self._train(train, index_batches(len(train), size, seed), done, steps)
        TORCH_THREAD.submit(save_model, self._policy, self._folder.path).result()
        self._folder.save(loss_after=self._held_out_loss(held_out), steps=steps)

    def _train(
        self, train: Demonstrations, batches: Iterator[list[int]], done: int, steps: int
    ) -> None:
        metrics = MetricsLog(self._folder.path, done)
        with closing(metrics), Progress("Fine-tuning", steps, done=done) as progress:
            for step, batch in islice(enumerate(batches, 1), done, steps):
                started = time.perf_counter()
                update = TORCH_THREAD.submit(self._learner.imitate, train.sequences(batch)).result()
                row = {"step": step, "reward": None, "seconds": time.perf_counter() - started}
                metrics.append(row := row | update)
                if step == steps or self._checkpoints.due():
                    TORCH_THREAD.submit(self._checkpoints.save, step).result()
                progress.advance(_format_row(row, steps))

    def _held_out_loss(self, held_out: Demonstrations) -> float | None:
        if not len(held_out):
            return None
        say(f"Measuring the loss on {len(held_out)} held-out conversations.")
        sequences = held_out.sequences(range(len(held_out)))
        return TORCH_THREAD.submit(mean_surprise, self._policy, sequences).result()


def _format_row(row: Row, steps: int) -> str:
    saved = row["tokens_saved"] / (row["tokens_saved"] + row["tokens_computed"])
    return (
        f"step {row['step']:>{len(str(steps))}}/{steps}  loss {row['loss']:.3f}"
        f"  saved {saved:.0%}  {row['seconds']:.1f}s"
    )
