"""Play scripted policies through the runner that evaluation and training use."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from pentagym.analysis.checking.policies import Policy, answer_text, saying
from pentagym.core import threads
from pentagym.core.errors import LimitReached
from pentagym.core.limits import Limits
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.episode import Harness
from pentagym.models.protocols import Sampling
from pentagym.models.scripted import ScriptedModel
from pentagym.reward.group import needs_group, run_group
from pentagym.reward.scoring import Reward
from pentagym.rollout.event_loop import run_workers
from pentagym.rollout.progress import Progress
from pentagym.rollout.runner import Runner

_AT_ONCE = 8
# A harness may ask again until it likes the reply, and a script never changes its mind.
_MAX_TURNS = 200


class Probe(NamedTuple):
    name: str
    task: Task
    policy: Policy


class Played(NamedTuple):
    probe: Probe
    rollout: Rollout


@dataclass(frozen=True)
class Player:
    harness: Harness
    reward: Reward
    reference: Policy | None
    limits: Limits
    log: list[Played] = field(default_factory=list)
    """Everything played, apart from trials."""

    def solver(self, task: Task) -> Policy:
        return self.reference or saying(answer_text(task))

    async def play(self, probes: Iterable[Probe], at_once: int = _AT_ONCE) -> list[Played]:
        played = await self.trial(probes, at_once)
        self.log.extend(played)
        return played

    async def trial(self, probes: Iterable[Probe], at_once: int = _AT_ONCE) -> list[Played]:
        played = [Played(probe, Rollout(probe.task)) for probe in probes]
        # A caller that plays one at a time counts its own work.
        many = len(played) > 1
        progress = Progress("Probing", len(played), lambda: "scripted rollouts")

        async def work(queue: Iterator[Played]) -> None:
            for probe, rollout in queue:
                await self._run(probe.policy, rollout)
                if many:
                    progress.advance()

        with progress if many else nullcontext():
            await run_workers(work, iter(played), at_once)
        return played

    async def close(self) -> None:
        await threads.close_or_warn(self.harness, self.reward)

    async def _run(self, policy: Policy, rollout: Rollout) -> None:
        if not needs_group(self.reward):
            return await self._run_alone(policy, rollout)
        # Such scores compare only within a group, so every policy meets the same two rivals.
        policies = [policy, self.solver(rollout.task), saying("")]
        group = [rollout, Rollout(rollout.task, 1), Rollout(rollout.task, 2)]
        return await run_group(group, lambda r: self._run_alone(policies[r.sample], r))

    async def _run_alone(self, policy: Policy, rollout: Rollout) -> None:
        turns = count(1)

        async def script(messages: list[Message]) -> Any:
            if next(turns) > _MAX_TURNS:
                raise LimitReached(Status.OUT_OF_TURNS)
            await asyncio.sleep(0)  # as with a real model, other rollouts run in the meantime
            return await threads.call(policy, rollout.task, messages)

        runner = Runner(self.harness, self.reward, ScriptedModel(script), Sampling(), self.limits)
        await runner.run([rollout])
