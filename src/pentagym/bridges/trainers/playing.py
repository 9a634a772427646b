"""Play rollouts for a trainer, each with a model of its own, and say what went wrong."""

import logging
from collections.abc import Callable, Iterator

from pentagym.bridges.crashes import Crashes
from pentagym.core import defaults, secrets, threads
from pentagym.core.limits import Limits, check_count
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.environment import Environment
from pentagym.harness import shared_gateway
from pentagym.models.protocols import ChatModel, Sampling
from pentagym.reward.group import needs_group, run_group
from pentagym.rollout.collect import FailureWatch, run_apart
from pentagym.rollout.event_loop import run_workers
from pentagym.rollout.runner import Runner

log = logging.getLogger("pentagym")

# The failure share starts afresh after this many rollouts, so a long healthy past hides no outage.
_WATCHED_ROLLOUTS = 200


class Player:
    def __init__(self, env: Environment, limits: Limits | None, concurrency: int | None) -> None:
        check_count(concurrency=concurrency)
        self.concurrency = concurrency or defaults.TRAIN_CONCURRENCY
        self._env, self._limits = env, limits or Limits()
        self._watch = FailureWatch(self._limits.max_failures)
        self.crashes = Crashes(self._limits.max_failures)
        self._warned_of_length = False

    async def play(self, rollout: Rollout, model: ChatModel) -> None:
        env = self._env
        sampling = Sampling(env.max_tokens)
        await run_apart(Runner(env.harness, env.reward, model, sampling, self._limits), [rollout])
        if not rollout.turns and not rollout.status.failed:
            rollout.error = f"It ended ({rollout.status}) before the model had replied."
            rollout.status, rollout.score = Status.HARNESS_FAILED, None
        self.crashes.note(rollout)
        if rollout.status.failed:
            rollout.error = secrets.redact_text(rollout.error or "")
            fate = "crashed, and gets the lowest reward" if rollout.crashed else "has no reward"
            log.warning("Task %s %s. %s", rollout.task.id, fate, cause(rollout))
        elif rollout.status is Status.OUT_OF_CONTEXT and not self._warned_of_length:
            self._warned_of_length = True
            log.warning(
                "A rollout of task %s filled the trainer's response length, so it ended there and "
                "was scored. That length covers all turns and tool output. This is said once.",
                rollout.task.id,
            )

    async def play_groups(
        self, groups: list[list[Rollout]], model_for: Callable[[Rollout], ChatModel]
    ) -> None:
        """Raises RunError once too many rollouts have failed."""
        if self._watch.started >= _WATCHED_ROLLOUTS:
            self._watch = FailureWatch(self._limits.max_failures)
        self._watch.started += sum(map(len, groups))

        async def one(rollout: Rollout) -> None:
            await self.play(rollout, model_for(rollout))
            self._watch.note(rollout)

        async def work(queue: Iterator[list[Rollout]]) -> None:
            for unit in queue:
                await run_group(unit, one)

        units = groups if needs_group(self._env.reward) else [[r] for g in groups for r in g]
        workers = min(len(units), max(1, self.concurrency // len(units[0])))
        await run_workers(work, iter(units), workers)

    async def close(self) -> None:
        try:
            await threads.close_or_warn(self._env.harness, self._env.reward)
        finally:
            await shared_gateway.close_if_idle()


def cause(rollout: Rollout) -> str:
    return f"{rollout.status}: {rollout.error}"


def cut_short(rollout: Rollout) -> bool:
    """Whether it was scored after a limit, and not the model, had ended it."""
    return not rollout.status.failed and rollout.status is not Status.FINISHED
