"""The training loop: gather groups, update the weights, record, and repeat."""

import math
import time
from contextlib import aclosing, closing
from functools import partial

from pentagym.core.errors import InputError, RunError
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.models.local.policy import on_torch_thread
from pentagym.models.open import trained_model
from pentagym.runs.folder import RunFolder
from pentagym.system.progress import Progress, say
from pentagym.trainer.algorithms import Algorithm, with_crashes_scored
from pentagym.trainer.batches import Gatherer, Group, Overlap
from pentagym.trainer.curriculum import Curriculum
from pentagym.trainer.local.checkpoints import Checkpoints, save_model
from pentagym.trainer.local.learner import Learner
from pentagym.trainer.sampling import RolloutSource
from pentagym.trainer.settings import RunOptions, Settings
from pentagym.trainer.tracking.metrics import (
    MetricsLog,
    Row,
    check_any_signal,
    check_improved,
    format_row,
    measure,
    stalled,
    warning,
)
from pentagym.trainer.tracking.trackers import Trackers
from pentagym.trainer.validation import BestModel, Validator

_RESAMPLING_ROUNDS = 3


class Loop:
    def __init__(
        self,
        env: Environment,
        source: RolloutSource,
        learner: Learner,
        algorithm: Algorithm,
        folder: RunFolder,
        settings: Settings,
        sitting: RunOptions,
    ) -> None:
        self._source, self._learner, self._algorithm = source, learner, algorithm
        self._folder, self._settings, self._sitting = folder, settings, sitting
        self._checkpoints = Checkpoints(folder.path, learner)
        self._curriculum = Curriculum(env.tasks, settings, folder.path)
        gatherer = Overlap if sitting.max_staleness else Gatherer
        self._gatherer = gatherer(source, self._curriculum, folder, settings.samples, sitting)
        self._best = BestModel(learner.policy, folder)
        self._done = 0

    async def run(self, held_out: list[Task]) -> None:
        await self._restore()
        policy, folder, sitting = self._learner.policy, self._folder, self._sitting
        with Trackers(sitting.log, folder, self._done) as trackers:
            examiner = Validator(held_out, self._source, self._best, folder, sitting, trackers)
            async with self._source.running():
                if not self._done:
                    await examiner.before()
                rows = await self._train(examiner, trackers)
                if not self._algorithm.entropy:
                    check_any_signal(rows)
                await on_torch_thread(save_model, policy, folder.path)
                folder.run["results"].pop("after", None)  # it measured an earlier model
                folder.save(steps=self._done, stopped=self._why_stopped(rows))
                await examiner.after(self._done)
        if self._stalled(rows):
            check_improved(rows, examiner.reward_rose, str(trained_model(folder.path)))

    async def _restore(self) -> None:
        await self._best.recall("before", 0)
        self._done = done = await on_torch_thread(self._checkpoints.restore)
        if done > (steps := self._sitting.steps):
            raise InputError(f"{self._folder.path} is at step {done}, past --steps {steps}.")
        if done:
            self._curriculum.restore(done)
            if done == self._folder.run["results"].get("steps"):
                await self._best.recall("after", done)
            say(f"Resuming after step {done}.")

    async def _train(self, examiner: Validator, trackers: Trackers) -> list[Row]:
        """Returns the metrics of every step so far."""
        with closing(MetricsLog(self._folder.path, self._done)) as metrics:
            async with aclosing(self._gatherer):
                # A sitting takes at least one step, however short its time.
                over = self._done == self._sitting.steps
                while not over:
                    await examiner.if_due(self._done)
                    over = await self._stretch(metrics, trackers)
        return metrics.rows

    def _stalled(self, rows: list[Row]) -> bool:
        """An entropy bonus changes the weights whatever the rewards are."""
        return not self._algorithm.entropy and stalled(rows)

    def _why_stopped(self, rows: list[Row]) -> str | None:
        if self._done == self._sitting.steps:
            return None
        return "no signal" if self._stalled(rows) else "out of time"

    async def _stretch(self, metrics: MetricsLog, trackers: Trackers) -> bool:
        """Steps up to the next held-out evaluation. Returns whether the run is over."""
        sitting, over, pause = self._sitting, False, False
        with Progress("Training", sitting.steps, done=self._done) as progress:
            while not pause:
                step = self._done + 1
                row = await self._step(step)
                row |= warning([*metrics.rows, row])
                # The line goes first: a spare line is dropped on resuming, a missing one is lost.
                metrics.append(row)
                trackers.log(step, row)
                over = step == sitting.steps or sitting.out_of_time or self._stalled(metrics.rows)
                pause = over or step % (sitting.eval_every or math.inf) == 0
                if over:
                    self._gatherer.check_failures()
                if pause or self._checkpoints.due():
                    await self._save(step)
                self._done = step
                progress.advance(format_row(row, sitting.steps))
                if "warning" in row:
                    say(row["warning"])
        return over

    async def _step(self, step: int) -> Row:
        started, source, curriculum = time.perf_counter(), self._source, self._curriculum
        before = source.computed
        groups = await self._gatherer.take(step, curriculum.size)
        # Only at the start: later, a step may draw long tasks by chance.
        if step == 1:
            self._check_prompts_fit(groups)
        if self._algorithm.resamples:
            await self._resample(step, groups)
        scored = with_crashes_scored(groups)
        chosen = self._informative(groups) if self._algorithm.resamples else scored
        sampled, after = time.perf_counter(), source.computed
        learn = partial(self._learner.update, chosen, self._settings.temperature)
        update = await source.change(learn)
        for group in scored:
            curriculum.note(group)
        computed = None if before is None or after is None else after - before
        row = measure(step, groups, len(chosen), update, computed) | self._gatherer.figures()
        row["solved_groups"] = curriculum.solved_share(scored)
        if self._settings.retire_after:
            row["retired"] = len(curriculum.retired)
        return row | {
            "seconds": time.perf_counter() - started,
            "sampling_seconds": sampled - started,
        }

    async def _resample(self, step: int, groups: list[Group]) -> None:
        """Add to `groups` until enough are informative."""
        size = len(groups)
        for _ in range(_RESAMPLING_ROUNDS):
            if (found := len(self._informative(groups))) >= size:
                break
            # As many as should fill the gap, going by the share that was informative so far.
            likely = math.ceil((size - found) * len(groups) / max(1, found))
            groups += await self._gatherer.take(step, min(size, likely))

    def _informative(self, groups: list[Group]) -> list[Group]:
        return list(filter(self._algorithm.informative, with_crashes_scored(groups)))

    async def _save(self, step: int) -> None:
        self._curriculum.save(step, self._gatherer.unfinished())
        await on_torch_thread(self._checkpoints.save, step)
        self._curriculum.forget_all_but(step)

    def _check_prompts_fit(self, groups: list[Group]) -> None:
        rollouts = (rollout for group in groups for rollout in group)
        if all(r.status is Status.OUT_OF_CONTEXT and not r.turns for r in rollouts):
            raise RunError(
                "No prompt of the first step fits the model's context of "
                f"{self._source.context:,} tokens, so there is nothing to learn from."
            )
