"""The training loop: sample groups, update the weights, record, and repeat."""

import time
from contextlib import closing
from dataclasses import asdict
from itertools import islice

from pentagym.core.errors import InputError, RunError
from pentagym.core.limits import Limits
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.environment import Environment
from pentagym.models.local.chat import LocalModel
from pentagym.models.local.policy import on_torch_thread
from pentagym.models.protocols import Sampling
from pentagym.rollout.collect import FailureWatch, collect, workers_for
from pentagym.rollout.evaluation import Evaluation
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.progress import Progress, say
from pentagym.rollout.runner import Runner
from pentagym.trainer.checkpoints import Checkpoints, save_model
from pentagym.trainer.learner import Learner
from pentagym.trainer.metrics import MetricsLog, Row, format_row, measure, warning
from pentagym.trainer.schedule import schedule
from pentagym.trainer.settings import Settings

# The failure share starts afresh after this many rollouts, so a long healthy past hides no outage.
_WATCHED_ROLLOUTS = 200


class Loop:
    def __init__(
        self,
        env: Environment,
        model: LocalModel,
        folder: RunFolder,
        settings: Settings,
        limits: Limits,
        concurrency: int,
    ) -> None:
        self._env, self._model, self._folder = env, model, folder
        self._settings, self._limits, self._concurrency = settings, limits, concurrency
        self._learner = Learner(model.policy, settings.lr)
        self._checkpoints = Checkpoints(folder.path, self._learner)
        self._watch = FailureWatch(limits.max_failures)

    async def run(self, steps: int, held_out: list[Task]) -> None:
        done = await on_torch_thread(self._checkpoints.restore)
        if done > steps:
            raise InputError(f"{self._folder.path} is at step {done}, past --steps {steps}.")
        try:
            if done:
                say(f"Resuming after step {done}.")
            else:
                await self._evaluate("before", held_out, 0)
            await self._train(done, steps)
            await on_torch_thread(save_model, self._model.policy, self._folder.path)
            await self._evaluate("after", held_out, steps)
        finally:
            await self._runner(0.0).close()

    async def _step(self, step: int, tasks: list[Task]) -> Row:
        started, engine = time.perf_counter(), self._model.engine
        computed = engine.computed
        groups = await self._sample(step, tasks)
        # Only at the start: later, a step may draw long tasks by chance.
        if step == 1 and all(_never_began(rollout) for group in groups for rollout in group):
            raise RunError(
                "No prompt of the first step fits the model's context of "
                f"{self._model.policy.context:,} tokens, so there is nothing to learn from."
            )
        sampled = time.perf_counter()
        update = await on_torch_thread(self._learner.update, groups, self._settings.temperature)
        row = measure(step, groups, update, engine.computed - computed)
        return row | {
            "seconds": time.perf_counter() - started,
            "sampling_seconds": sampled - started,
        }

    async def _train(self, done: int, steps: int) -> None:
        plan = schedule(self._env.tasks, self._settings.tasks_per_step, self._settings.seed)
        metrics = MetricsLog(self._folder.path, done)
        with closing(metrics), Progress("Training", steps, done=done) as progress:
            for step, tasks in islice(enumerate(plan, 1), done, steps):
                row = await self._step(step, tasks)
                row |= warning([*metrics.rows, row])
                # The line goes first: a spare line is dropped on resuming, a missing one is lost.
                metrics.append(row)
                if step == steps:
                    self._watch.check()
                if step == steps or self._checkpoints.due():
                    await on_torch_thread(self._checkpoints.save, step)
                progress.advance(format_row(row, steps))
                if "warning" in row:
                    say(row["warning"])

    async def _sample(self, step: int, tasks: list[Task]) -> list[list[Rollout]]:
        groups = [
            [Rollout(task, i, phase="train", step=step) for i in range(self._settings.samples)]
            for task in tasks
        ]
        if self._watch.started >= _WATCHED_ROLLOUTS:
            self._watch = FailureWatch(self._limits.max_failures)
        runner = self._runner(self._settings.temperature)
        workers = workers_for(runner, self._concurrency, len(groups), self._settings.samples)
        await collect(groups, runner, self._folder, workers, self._watch)
        await self._model.close()  # which frees the cache for the training pass
        return groups

    async def _evaluate(self, name: str, tasks: list[Task], step: int) -> None:
        if not tasks:
            return
        job = Evaluation(tasks, len(tasks), 1, self._concurrency, step=step)
        summary = await job.run(self._runner(0.0), self._folder, self._limits)
        self._folder.save(**{name: asdict(summary)})
        if name == "before" and summary.mean_reward is not None:
            counts = f"{summary.rollouts} scored, {summary.failed} failed"
            say(f"Held-out reward before training: {summary.mean_reward:.3f} ({counts})")

    def _runner(self, temperature: float) -> Runner:
        sampling = Sampling(self._settings.max_tokens, temperature, self._settings.seed)
        return Runner(self._env.harness, self._env.reward, self._model, sampling, self._limits)


def _never_began(rollout: Rollout) -> bool:
    return rollout.status is Status.OUT_OF_CONTEXT and not rollout.turns
